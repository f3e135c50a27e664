/* Builds fused loops by hand, and works out in double precision what they should give. */
#ifndef AP_TESTS_UNIT_RENDERER_DRAFT_H
#define AP_TESTS_UNIT_RENDERER_DRAFT_H

#include "tests/unit/renderer/kernel_case.h"

enum { MAX_NODES = 96, MAX_SINKS = 16, MAX_PASSES = 12, MAX_ACCUMULATORS = 8 };

typedef struct draft {
  kernel_case *kernel_case;
  ap_loops loops;
  ap_kernel_buffer buffers[MAX_CASE_BUFFERS];
  ap_node nodes[MAX_NODES];
  ap_sink sinks[MAX_SINKS];
  ap_accumulator accumulators[MAX_ACCUMULATORS];
  ap_kernel_pass passes[MAX_PASSES];
  int num_sinks;
} draft;

/* A dim as a test gives it. With `largest` set it is cut, and `size` is this rank's extent. */
typedef struct dim {
  int64_t size, largest;
} dim;

static inline int64_t room_of(dim d) { return d.largest ? d.largest : d.size; }
/* Adds a cut if the dim needs one. */
ap_extent extent_of(kernel_case *t, dim d);

draft *new_draft(const char *name);
void add_row_dim(draft *d, dim size);
/* All inputs come before any output. A float output may be off by a rounding of its own, and by
 * `absolute`. */
int input(draft *d, ap_dtype dtype, int64_t count, double low, double high);
int output(draft *d, ap_dtype dtype, int64_t count, double absolute);
/* For values that a test plants. */
void plant(draft *d, int buffer, int64_t index, double value);

ap_kernel_pass *begin_loop(draft *d, int64_t begin, ap_extent end);
ap_kernel_pass *begin_once(draft *d);

int leaf(draft *d, ap_node_kind kind, int number);
/* `text` is a number, or one of the formulas that draft.c knows. The arguments end at -1. */
int formula_of(draft *d, ap_dtype dtype, const char *text, const int *args);
#define FORMULA(d, dtype, text, ...) formula_of((d), (dtype), (text), (int[]){__VA_ARGS__, -1})
int integer(draft *d, int64_t value);
/* Row `row` of a dense matrix that has `width` columns. */
ap_access row_of(draft *d, int buffer, int row, ap_extent width);
/* The element at the node `index`. */
ap_access element_of(int buffer, int index);
int load(draft *d, ap_access access);
void store(draft *d, ap_access access, int node);
/* Adds `node` to a new accumulator, and returns its number. */
int accumulate(draft *d, ap_reduction reduction, int node);
void add_to(draft *d, int accumulator, int node);

/* Renders the draft for its case, and fills in what the case expects. */
void finish(draft *d);

/* What ap_uniform() should give. */
double philox_uniform(const ap_control *control, uint64_t id, uint64_t index);

#endif
