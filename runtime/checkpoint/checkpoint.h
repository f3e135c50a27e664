/* What the command needs of checkpoints, beyond ap_session_save() and ap_session_load(). */
#ifndef AP_RUNTIME_CHECKPOINT_CHECKPOINT_H
#define AP_RUNTIME_CHECKPOINT_CHECKPOINT_H

#include "autopar/runtime.h"
#include "runtime/checkpoint/index.h"

/* The one state that comes with --amp, not with the optimizer. */
#define AP_SKIPPED_STEPS_NAME "optimizer.skipped_steps"

/* "none" for a plan that updates nothing. */
const char *ap_plan_optimizer(const ap_plan *plan);

/* Where a checkpoint has each of a plan's tensors. Both are NULL for one that it does not give. */
typedef struct ap_checkpoint_sources {
  const ap_saved_tensor **saved; /* its entry in the index */
  const void **noted;            /* the whole of a buffer that version 1 kept in a note */
} ap_checkpoint_sources;

/* Finds the plan's tensors in the index, or refuses another model or optimizer. Either side may
 * have buffers that the other lacks. What `*out_sources` points to is in `arena`. */
AP_NODISCARD ap_status ap_checkpoint_match(const ap_checkpoint_index *index, const ap_plan *plan,
                                           ap_arena *arena, ap_error *err,
                                           ap_checkpoint_sources *out_sources);

/* Finds what would stop a save, and leaves the checkpoint as it is. */
AP_NODISCARD ap_status ap_checkpoint_rehearse(ap_session *session, const char *folder,
                                              ap_error *err);

/* A loaded checkpoint. */
typedef struct ap_checkpoint ap_checkpoint;

/* As ap_session_load(). If `stays_open`, this process opens every shard, so that
 * ap_checkpoint_reload() works even after a save has replaced them. Borrows `folder`. Whether or
 * not it fails, the caller ends with ap_checkpoint_close(). */
AP_NODISCARD ap_status ap_checkpoint_load(ap_session *session, const char *folder, bool stays_open,
                                          ap_error *err, ap_checkpoint **out_checkpoint);
/* Into another session, whose ranks are all in this process. */
AP_NODISCARD ap_status ap_checkpoint_reload(ap_checkpoint *checkpoint, ap_session *session,
                                            ap_error *err);
const ap_checkpoint_index *ap_checkpoint_index_of(const ap_checkpoint *checkpoint);
/* Accepts NULL. */
void ap_checkpoint_close(ap_checkpoint *checkpoint);

#endif
