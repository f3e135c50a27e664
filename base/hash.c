#include "base/hash.h"

/* Inlined, so that the commands need no library for it at run time. */
#ifndef __clang_analyzer__
#define XXH_INLINE_ALL
#endif
#include <xxhash.h>

uint64_t ap_hash(const void *bytes, size_t size) { return XXH3_64bits(bytes, size); }

ap_digest ap_digest_of(const void *bytes, size_t size) {
  XXH128_hash_t hash = XXH3_128bits(bytes, size);
  return (ap_digest){hash.low64, hash.high64};
}

ap_hasher *ap_hasher_create(void) {
  XXH3_state_t *state = XXH3_createState();
  if (state)
    XXH3_64bits_reset(state);
  return (ap_hasher *)state;
}

void ap_hasher_add(ap_hasher *hasher, const void *bytes, size_t size) {
  XXH3_64bits_update((XXH3_state_t *)hasher, bytes, size);
}

uint64_t ap_hasher_result(const ap_hasher *hasher) {
  return XXH3_64bits_digest((const XXH3_state_t *)hasher);
}

void ap_hasher_destroy(ap_hasher *hasher) { XXH3_freeState((XXH3_state_t *)hasher); }
