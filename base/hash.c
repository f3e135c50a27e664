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
