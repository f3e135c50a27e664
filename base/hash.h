/* xxHash, compiled once. It finds damage and tells contents apart; it does not resist forgery. */
#ifndef AP_BASE_HASH_H
#define AP_BASE_HASH_H

#include <stddef.h>
#include <stdint.h>

typedef struct ap_digest {
  uint64_t low, high;
} ap_digest;

uint64_t ap_hash(const void *bytes, size_t size);
ap_digest ap_digest_of(const void *bytes, size_t size);

#endif
