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

/* ap_hash() of bytes that come in pieces. ap_hasher_create() gives NULL if memory ran out. */
typedef struct ap_hasher ap_hasher;
ap_hasher *ap_hasher_create(void);
void ap_hasher_add(ap_hasher *hasher, const void *bytes, size_t size);
uint64_t ap_hasher_result(const ap_hasher *hasher);
/* Accepts NULL. */
void ap_hasher_destroy(ap_hasher *hasher);

#endif
