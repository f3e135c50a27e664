/* What transports share about waiting for other ranks: counting the time, and naming the place. */
#ifndef AP_RUNTIME_TRANSPORT_WAITS_H
#define AP_RUNTIME_TRANSPORT_WAITS_H

#include <pthread.h>

#include "base/layout.h"

struct ap_message;

/* A collective has a grouping, an exchange a direction, and a wait of all ranks neither. */
typedef struct ap_wait_place {
  const char *call;
  const struct ap_grouping *grouping;
  enum { AP_NO_DIRECTION, AP_SENDING, AP_RECEIVING } direction;
  int64_t rank; /* a member of the group, or the peer */
} ap_wait_place;

ap_wait_place ap_place_of_message(const struct ap_message *message);
/* As "all_reduce over dp, in the group of ranks 1, 3". */
ap_phrase ap_wait_phrase(const ap_wait_place *place);
AP_NODISCARD ap_status ap_fail_as_late(const ap_wait_place *place, double timeout_seconds,
                                       ap_error *err);

/* Where a transport shows another thread what it waits in, since a library under it may never
 * return. Starts as AP_WAIT_BOARD_INIT. */
typedef struct ap_wait_board {
  pthread_mutex_t lock;
  ap_wait_place place;
  int64_t postings;
} ap_wait_board;

#define AP_WAIT_BOARD_INIT {.lock = PTHREAD_MUTEX_INITIALIZER}
/* Each posting is a sign of progress. A place with no `call` says that there is no wait. */
void ap_wait_board_post(ap_wait_board *board, const ap_wait_place *place);
/* Returns the number of postings so far. */
int64_t ap_wait_board_read(ap_wait_board *board, ap_wait_place *out_place);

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
