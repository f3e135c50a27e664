/* The scratch space of a collective instruction.
 *
 * Transports move dense runs, so a piece of a block that is not one is packed before it leaves and
 * unpacked after it arrives. */
#ifndef AP_RUNTIME_PLAN_COLLECTIVE_H
#define AP_RUNTIME_PLAN_COLLECTIVE_H

#include "base/reshard_step.h"

/* Enough for every rank, for types that ap_step_match() accepts; 0 if nothing is repacked, and
 * INT64_MAX on overflow. At most the larger of the two blocks, except that an exchange that reduces
 * also holds every addend. Source, target and scratch must not overlap, an all-reduce in place
 * aside. */
int64_t ap_collective_scratch_bytes(ap_step_kind kind, const ap_type *from, const ap_type *to);

#endif
