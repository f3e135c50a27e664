#include "runtime/host/bell.h"

#include <limits.h>
#include <linux/futex.h>
#include <math.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "runtime/host/machine.h"

/* A thread that is woken arrives late, so its peer would sleep at their next meeting, and so on.
 * Watching for well over that delay breaks the chain. For most of it the thread offers its core,
 * since the one that it waits for may be queued there. */
static const double spin_seconds = 50e-6, watch_seconds = 1e-3;
static const double longest_sleep_seconds = 3600;

void ap_bell_ring(ap_bell *bell) {
  atomic_fetch_add(&bell->rings, 1);
  if (atomic_load(&bell->sleepers) > 0)
    syscall(SYS_futex, &bell->rings, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

bool ap_bell_wait(ap_bell *bell, uint32_t peeked, bool spin, double deadline) {
  double start = spin ? ap_seconds_now() : -INFINITY;
  while (ap_bell_peek(bell) == peeked) {
    double now = ap_seconds_now();
    if (now >= deadline)
      return false;
    if (now < start + watch_seconds) {
      if (now < start + spin_seconds)
        relax();
      else
        sched_yield();
      continue;
    }
    double seconds = fmin(deadline - now, longest_sleep_seconds);
    struct timespec limit = {(time_t)seconds, (long)((seconds - floor(seconds)) * 1e9)};
    atomic_fetch_add(&bell->sleepers, 1);
    syscall(SYS_futex, &bell->rings, FUTEX_WAIT_PRIVATE, peeked, &limit, NULL, 0);
    atomic_fetch_sub(&bell->sleepers, 1);
  }
  return true;
}
