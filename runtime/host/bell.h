/* Lets threads sleep until something that they wait for may have changed.
 *
 * A waiter peeks, tests its condition, and waits with what it peeked; whoever changes the condition
 * rings afterwards. No ring between the peek and the wait is missed. */
#ifndef AP_RUNTIME_HOST_BELL_H
#define AP_RUNTIME_HOST_BELL_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Starts as {0}. */
typedef struct ap_bell {
  _Atomic uint32_t rings, sleepers;
} ap_bell;

static inline uint32_t ap_bell_peek(ap_bell *bell) { return atomic_load(&bell->rings); }
void ap_bell_ring(ap_bell *bell);

/* False if ap_seconds_now() reaches `deadline` first, which may be infinite. `spin` watches the
 * bell briefly before sleeping, and suits only threads that each have a core. */
bool ap_bell_wait(ap_bell *bell, uint32_t peeked, bool spin, double deadline);

#endif
