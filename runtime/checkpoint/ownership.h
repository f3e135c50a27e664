/* Which checkpoints a session may replace: those that it loaded or wrote. Any other holds training
 * that the session knows nothing of. Rank 0 keeps the list. */
#ifndef AP_RUNTIME_CHECKPOINT_OWNERSHIP_H
#define AP_RUNTIME_CHECKPOINT_OWNERSHIP_H

#include "runtime/checkpoint/checkpoint.h"

/* `left_out` names a tensor of the checkpoint that the session did not take, or is NULL. */
AP_NODISCARD ap_status ap_checkpoint_adopt(ap_session *session, const char *folder,
                                           uint64_t checksum, const char *left_out, ap_error *err);

/* Fails if a save to the folder would lose anything. The message advises `way_out`. A NULL
 * `session` owns nothing. */
AP_NODISCARD ap_status ap_checkpoint_check_ownership(const ap_session *session, const char *folder,
                                                     const char *way_out, ap_error *err);

#endif
