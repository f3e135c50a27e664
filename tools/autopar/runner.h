/* One plan run for the command's steps on the command's inputs. */
#ifndef AP_TOOLS_AUTOPAR_RUNNER_H
#define AP_TOOLS_AUTOPAR_RUNNER_H

#include "tools/autopar/inputs.h"

typedef struct runner {
  const ap_plan *plan;
  bool shows_progress;
  bool is_reference;  /* runs in this process alone, even under a launcher */
  uint64_t nudge;     /* if not 0, the seed of small changes to the last bits of the float inputs */
  ap_dtype precision; /* whose last bits those are */
  ap_session *waiting; /* of a reference: the run whose other processes wait for it */
  ap_session *session; /* set by runner_open(); the caller closes it, even on failure */
  bool has_warned;     /* that it is too slow to stop for its launcher */
  int64_t steps_taken, steps_saved, steps_skipped;
  bool can_interrupt;  /* a step in flight */
  double save_seconds; /* of the last save */
  input_flaw flaw;
  int64_t doubted_step;   /* counted from 0: the last that got a save for its batch's sake, or 0 */
  int64_t signal;         /* one that asked some process to stop, or 0 */
  int64_t warnings_shown; /* of the session */
} runner;

/* What rank 0 tells the processes that wait for its check, besides tensors to fetch. */
enum { CHECK_GOES_ON = -1, CHECK_HAS_PASSED = -2, CHECK_HAS_FAILED = -3 };

AP_NODISCARD ap_status runner_open(runner *t, const command *c, ap_error *err);
/* Unless it is a reference, it saves as the command says, and stops once a signal has come. */
AP_NODISCARD ap_status runner_take_steps(runner *t, const command *c, const inputs *in,
                                         ap_error *err);
/* Both, from the inputs' checkpoint if they have one. */
AP_NODISCARD ap_status runner_run(runner *t, const command *c, const inputs *in, ap_error *err);

#endif
