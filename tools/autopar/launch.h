/* What the command's processes settle among themselves under a launcher. Without one, each function
 * does what is left to do for a single process. */
#ifndef AP_TOOLS_AUTOPAR_LAUNCH_H
#define AP_TOOLS_AUTOPAR_LAUNCH_H

#include "tools/autopar/command.h"

/* Refuses processes whose flags would lead them to different calls or numbers. */
AP_NODISCARD ap_status launch_compare_flags(ap_session *session, const command *c, ap_error *err);

/* Gives every process the number of rank 0. */
AP_NODISCARD ap_status launch_follow(ap_session *session, int64_t *number, ap_error *err);

/* Gives every process the message of rank 0, so that it is printed once, and ends the session. */
AP_NODISCARD ap_status launch_fail_together(ap_session *session, ap_status status, ap_error *err);

/* Passes a run's status on. A success waits for all processes, and a failure ends their waits.
 * Accepts a NULL session. */
AP_NODISCARD ap_status launch_conclude(ap_session *session, ap_status status, ap_error *err);

/* A line on what the launcher may have to do with a failure, or "". */
const char *launch_advice(const command *c);
/* Prints the failure of a run, unless rank 0 prints the same. `advice` follows it. */
void launch_print_failure(const ap_error *err, const char *advice);

#endif
