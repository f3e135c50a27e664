/* Calls are prepared for one micro-batch. These move their addresses to another's slots. */
#ifndef AP_RUNTIME_EXECUTOR_SLOTS_H
#define AP_RUNTIME_EXECUTOR_SLOTS_H

#include "runtime/executor/call.h"

typedef struct ap_slotted_address {
  void *field; /* a pointer in a call */
  char *base;  /* its value if the slot began the arena */
  const ap_ring *ring;
} ap_slotted_address;

typedef AP_VEC(ap_slotted_address) ap_slotted_addresses;

/* Appends those of the calls from `first_call` on, which are the preparation's. */
AP_NODISCARD ap_status ap_find_slotted_addresses(const ap_preparation *p, int64_t first_call,
                                                 ap_slotted_addresses *found);

void ap_move_to_slot(const ap_slotted_address *address, int64_t micro_batch);

#endif
