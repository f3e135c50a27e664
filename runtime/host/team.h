/* Threads that stay, and run one task together at a time. The caller is member 0. */
#ifndef AP_RUNTIME_HOST_TEAM_H
#define AP_RUNTIME_HOST_TEAM_H

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

typedef struct ap_team ap_team;
typedef void ap_team_task(void *context, int64_t member, int64_t members);

/* `spin` is as for ap_bell_wait(). The caller frees `*out_team` with ap_team_stop(). */
AP_NODISCARD ap_status ap_team_start(int64_t size, bool spin, ap_error *err, ap_team **out_team);
/* Accepts NULL. */
void ap_team_stop(ap_team *team);

/* Runs the task on the first `members`, each always on its own thread, and waits for them all. */
void ap_team_run(ap_team *team, int64_t members, ap_team_task *task, void *context);

#endif
