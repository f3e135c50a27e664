/* What transports share about waiting for other ranks: counting the time, and naming the place. */
#ifndef AP_RUNTIME_TRANSPORT_WAITS_H
#define AP_RUNTIME_TRANSPORT_WAITS_H

#include "base/layout.h"

/* A collective has a grouping, an exchange a message, and a wait of all ranks neither. */
typedef struct ap_wait_place {
  const char *call;
  const struct ap_grouping *grouping;
  int64_t rank; /* a member of the group */
  const struct ap_message *message;
} ap_wait_place;

/* As "all_reduce over dp, in the group of ranks 1, 3". */
ap_phrase ap_wait_phrase(const ap_wait_place *place);
AP_NODISCARD ap_status ap_fail_as_late(const ap_wait_place *place, double timeout_seconds,
                                       ap_error *err);

/* Called again and again while a process waits for others, if `notify` is not NULL. */
typedef struct ap_wait_observer {
  void (*notify)(void *context, const ap_wait_place *place, double waited_seconds);
  void *context;
} ap_wait_observer;

/* The length of a wait, less any time for which the process was suspended, as by Ctrl-Z or a
 * scheduler: the other ranks were most likely suspended too. The waiter must look at it at least
 * every AP_PATIENCE_TICK_SECONDS. */
typedef struct ap_patience {
  double last_look, spent;
} ap_patience;

#define AP_PATIENCE_TICK_SECONDS 0.25
ap_patience ap_patience_start(void);
double ap_patience_spent(ap_patience *patience);

#endif
