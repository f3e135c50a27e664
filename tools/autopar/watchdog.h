/* Speaks for a session whose call cannot return.
 *
 * A rank that is a thread may stop answering, and MPI may never return once a peer is gone. Neither
 * can be ended from outside, so the watchdog prints the failure and ends the process. It also says
 * where a process waits when that is told to stop, since its launcher is about to kill it. */
#ifndef AP_TOOLS_AUTOPAR_WATCHDOG_H
#define AP_TOOLS_AUTOPAR_WATCHDOG_H

#include <pthread.h>

#include "autopar/runtime.h"
#include "runtime/host/bell.h"

typedef struct watchdog {
  ap_session *session;
  bool has_thread;
  pthread_t thread;
  ap_bell dismissal;
} watchdog;

/* The caller ends with watchdog_stop() before the session closes, and does not move `out_dog`. */
void watchdog_start(ap_session *session, watchdog *out_dog);
void watchdog_stop(watchdog *dog);

#endif
