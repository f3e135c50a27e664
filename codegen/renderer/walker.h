/* Prints the nodes and sinks of fused loops, inside the skeletons that share out the work.
 *
 * In the text, node n is vn, the index in row dim n is rn, and accumulator n is the array an. A
 * member's lanes are the `count` columns from `at` on. */
#ifndef AP_CODEGEN_RENDERER_WALKER_H
#define AP_CODEGEN_RENDERER_WALKER_H

#include "codegen/renderer/writer.h"

typedef struct ap_walker {
  ap_writer *w;
  const ap_loops *loops;
  const bool *is_live; /* by node */
  ap_workload load;    /* the skeleton fills in `rows`, `terms` and `can_split` */
} ap_walker;

/* How an accumulator is held. */
typedef struct ap_state {
  const char *type, *scratch_type, *identity, *combine;
} ap_state;

enum { AP_SCRATCH_SLOT_BYTES = 8 };

ap_state ap_state_of(ap_accumulator accumulator);
void ap_write_state(ap_walker *k, int accumulator, int64_t slots);
/* Takes `term` into one slot of an accumulator. */
void ap_write_combine(ap_walker *k, int accumulator, const char *slot, const char *term);

/* Defines the row dims in `dims`, given the expression that counts through them. */
void ap_write_row_indices(ap_walker *k, uint32_t dims, const char *row);
/* A node that is not varying. */
void ap_write_node(ap_walker *k, int node);
/* The sinks of a pass that is not a loop. */
void ap_write_row_sinks(ap_walker *k, const ap_kernel_pass *pass);
/* Defines `count` if the pass's last lanes may be fewer than `lanes`; returns its expression. */
const char *ap_write_count(ap_walker *k, const ap_kernel_pass *pass, int64_t lanes);
/* The varying nodes and the sinks of a loop pass, for one member's lanes. */
void ap_write_lanes(ap_walker *k, const ap_kernel_pass *pass, int64_t lanes, const char *count,
                    const char *slot);
/* `value`, of `dtype`, as an element of `buffer`. */
const char *ap_say_element(ap_walker *k, int buffer, ap_dtype dtype, const char *value);

/* The two skeletons. */
void ap_write_along_rows(ap_walker *k);
void ap_write_across_rows(ap_walker *k);

AP_NODISCARD ap_status ap_render_loops(const ap_idiom *idiom, const ap_loops *loops,
                                       ap_arena *arena, ap_error *err, ap_launches *out);

#endif
