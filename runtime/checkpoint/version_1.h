/* What it takes to load a checkpoint of version 1 whole. */
#ifndef AP_RUNTIME_CHECKPOINT_VERSION_1_H
#define AP_RUNTIME_CHECKPOINT_VERSION_1_H

#include "runtime/checkpoint/checkpoint.h"

/* Fills `sources->noted`, in `arena`, for the plan's buffers that only the index's notes hold. */
AP_NODISCARD ap_status ap_read_noted_buffers(const ap_checkpoint_index *index, const ap_plan *plan,
                                             ap_arena *arena, ap_error *err,
                                             ap_checkpoint_sources *sources);

#endif
