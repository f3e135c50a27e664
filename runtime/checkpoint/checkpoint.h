/* What the command needs of checkpoints, beyond ap_session_save() and ap_session_load(). */
#ifndef AP_RUNTIME_CHECKPOINT_CHECKPOINT_H
#define AP_RUNTIME_CHECKPOINT_CHECKPOINT_H

#include "autopar/runtime.h"
#include "runtime/checkpoint/index.h"
#include "runtime/plan/plan.h"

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

/* A tensor of the index that is no source, and that a save would lose; NULL if there is none. */
const char *ap_checkpoint_left_out(const ap_checkpoint_index *index, const ap_plan *plan,
                                   const ap_checkpoint_sources *sources);

/* Refuses parameters or optimizer state that are not finite: the session's, or some elements. */
AP_NODISCARD ap_status ap_session_check_finite(ap_session *session, ap_error *err);
AP_NODISCARD ap_status ap_check_elements_finite(const ap_binding *binding, ap_dtype dtype,
                                                const void *data, int64_t bytes, ap_error *err);

typedef struct ap_save_options {
  const char *way_out; /* how the caller asks to overwrite, for messages; NULL if it has asked */
  bool needs_finite;   /* even where there is no checkpoint to replace */
  bool is_rehearsal;   /* finds what would stop a save, and leaves the checkpoint as it is */
} ap_save_options;

AP_NODISCARD ap_status ap_checkpoint_save(ap_session *session, const char *folder,
                                          ap_save_options options, ap_error *err);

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
