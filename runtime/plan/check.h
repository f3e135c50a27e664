/* What must hold of a plan before it runs, on any target. The work is by program, not by rank. */
#ifndef AP_RUNTIME_PLAN_CHECK_H
#define AP_RUNTIME_PLAN_CHECK_H

#include "runtime/plan/plan.h"

/* All of the below, after which the plan has its derived fields. It cannot see into kernels. */
AP_NODISCARD ap_status ap_plan_check(ap_plan *plan, ap_error *err);

/* Every index is in range, every rank in a mesh has a program, every instruction's operands fit
 * it, and every buffer is large enough and inside its space. The other checks rely on this one. */
AP_NODISCARD ap_status ap_check_structure(const ap_plan *plan, ap_error *err);

/* Lists the plan's tensors. The copies of each agree in shape and dtype. */
AP_NODISCARD ap_status ap_link_copies(ap_plan *plan, ap_arena *scratch, ap_error *err);

/* Only the jobs of micro-batches use rings, and their other buffers lie clear of them. A fixed ring
 * has a slot for each micro-batch in flight. Derives the leases, which must fit the pool. */
AP_NODISCARD ap_status ap_check_rings(ap_plan *plan, ap_plan_program *program, ap_arena *scratch,
                                      ap_error *err);

/* The members of each bucket can be one call, and none writes bytes that another uses. */
AP_NODISCARD ap_status ap_check_buckets(const ap_plan *plan, const ap_plan_program *program,
                                        ap_arena *scratch, ap_error *err);

/* A program's part in a collective between programs. */
typedef struct ap_attendee {
  int64_t program, job, instruction;
  bool sends, receives; /* it has the source's mesh, and the target's */
} ap_attendee;

typedef ap_status ap_meeting_visitor(void *context, int64_t count, const ap_attendee *attendees,
                                     ap_error *err);

/* All ranks of a collective's meshes issue it, with the same types and in the same buckets, and no
 * ranks can wait for each other in a cycle, even if no message is ever buffered. `visit`, unless it
 * is NULL, sees each collective between programs, in an order that agrees with every program's. */
AP_NODISCARD ap_status ap_check_collectives(const ap_plan *plan, ap_meeting_visitor *visit,
                                            void *context, ap_arena *scratch, ap_error *err);

/* Every wait for an event without slots follows a record, and an event orders any two uses of the
 * same bytes on different streams, unless both only read. */
AP_NODISCARD ap_status ap_check_streams(const ap_plan *plan, const ap_plan_program *program,
                                        ap_arena *scratch, ap_error *err);

/* A part of ap_check_structure(), for a program whose indices are in range. `starts_job` is by
 * instruction. */
AP_NODISCARD ap_status ap_check_rounds(const ap_plan *plan, const ap_plan_program *program,
                                       const bool *starts_job, ap_error *err);

#endif
