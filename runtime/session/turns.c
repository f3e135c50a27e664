#include "runtime/session/turns.h"

#include <unistd.h>

void ap_turns_init(ap_turns *turns) {
  *turns = (ap_turns){PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP, getpid()};
}

void ap_turns_release(ap_turns *turns) { pthread_mutex_destroy(&turns->lock); }

ap_turns *ap_turn_begin(const ap_turns *turns) {
  if (turns->process != getpid())
    return NULL;
  ap_turns *turn = (ap_turns *)turns;
  pthread_mutex_lock(&turn->lock);
  return turn;
}

void ap_turn_end(ap_turns *const *turn) {
  if (*turn)
    pthread_mutex_unlock(&(*turn)->lock);
}

ap_status ap_refuse_child(ap_error *err) {
  return ap_fail(err, AP_INVALID,
                 "the session belongs to the process that opened it; a forked child cannot use it");
}
