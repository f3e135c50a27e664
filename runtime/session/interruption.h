/* Abandons the step in flight, so that the last finished one can be saved at once.
 *
 * A collective cannot be cancelled. So a rank that is asked to stop leaves out its kernels but goes
 * on with its collectives, up to the commit point. There the ranks settle whether all have done
 * their work. If one has not, they all return, and the state is as it was.
 *
 * A GPU's queue holds only a few calls, so it soon follows. A CUDA graph would hold the whole step,
 * so capture.c makes none of a long one. */
#ifndef AP_RUNTIME_SESSION_INTERRUPTION_H
#define AP_RUNTIME_SESSION_INTERRUPTION_H

#include <stdatomic.h>

#include "autopar/runtime.h"
#include "runtime/executor/executor.h"

typedef struct ap_interruption {
  ap_step_gate gate; /* first, so that the two convert */
  ap_session *session;
  const atomic_bool *request;
  atomic_int verdict;
} ap_interruption;

/* For the plan in use. Its steps are abandoned while `*request` is set, which a signal handler may
 * do. `*out_allowed` is false if the ranks have no point at which all can stop. */
AP_NODISCARD ap_status ap_session_allow_interruption(ap_session *session,
                                                     const atomic_bool *request, ap_error *err,
                                                     bool *out_allowed);

/* Whether the last ap_session_step() was abandoned. It then succeeded, and counts for nothing. */
bool ap_session_was_interrupted(const ap_session *session);

/* Before each step. */
void ap_interruption_reset(ap_interruption *interruption);

#endif
