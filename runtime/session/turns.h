/* Threads take turns on a session. A forked child gets none: it has neither the ranks' threads nor
 * their GPUs and connections, and the lock may be held by a thread that it lacks. */
#ifndef AP_RUNTIME_SESSION_TURNS_H
#define AP_RUNTIME_SESSION_TURNS_H

#include <pthread.h>
#include <stdbool.h>
#include <sys/types.h>

#include "base/error.h"

typedef struct ap_turns {
  pthread_mutex_t lock; /* recursive, since public functions call each other */
  pid_t process;
} ap_turns;

void ap_turns_init(ap_turns *turns);
void ap_turns_release(ap_turns *turns);

/* Waits for other threads' calls. NULL, at once, in a forked child. */
ap_turns *ap_turn_begin(const ap_turns *turns);
/* Accepts a pointer to NULL. */
void ap_turn_end(ap_turns *const *turn);
AP_NODISCARD ap_status ap_refuse_child(ap_error *err);

/* Each public function starts with one of these, so a rank's task must call none. The turn lasts
 * until the function returns. The first is for those that only read and cannot fail. */
#define AP_AWAIT_TURN(session)                                                                     \
  __attribute__((cleanup(ap_turn_end), unused)) ap_turns *const turn =                             \
      ap_turn_begin(&(session)->turns)
#define AP_TAKE_TURN(session, err)                                                                 \
  AP_AWAIT_TURN(session);                                                                          \
  AP_TRY(turn ? AP_OK : ap_refuse_child(err))

#endif
