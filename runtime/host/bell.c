#include "runtime/host/bell.h"

#include <limits.h>
#include <linux/futex.h>
#include <math.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "runtime/host/machine.h"

/* A few times what it takes to sleep and be woken. */
static const double spin_seconds = 100e-6;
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
  double spin_end = spin ? ap_seconds_now() + spin_seconds : 0;
  while (ap_bell_peek(bell) == peeked) {
    double now = ap_seconds_now();
    if (now >= deadline)
      return false;
    if (now < spin_end) {
      relax();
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
