/* Built kernels, kept between runs in files that are named by a digest of all that went into them.
 *
 * The folder is $AUTOPAR_CACHE_DIR, else $XDG_CACHE_HOME/autopar, else ~/.cache/autopar, else a
 * temporary one. It holds code, so only its owner may write to it. Entries appear atomically and
 * end with a checksum, so runs can share the folder and a damaged entry is only a miss. A run
 * holds a shared lock on the folder while the cache is open, and pruning needs it alone. */
#ifndef AP_RUNTIME_DEVICE_KERNEL_CACHE_H
#define AP_RUNTIME_DEVICE_KERNEL_CACHE_H

#include <limits.h>
#include <stdatomic.h>

#include "base/hash.h"
#include "base/text.h"
#include "runtime/io/file.h"

typedef struct ap_kernel_cache {
  char folder[PATH_MAX - 128];
  bool is_temporary;
  int descriptor; /* of the folder */
  int64_t most_bytes;
  atomic_bool has_grown;
} ap_kernel_cache;

AP_NODISCARD ap_status ap_kernel_cache_open(ap_error *err, ap_kernel_cache *out_cache);
/* Prunes the folder, or removes it if it is a temporary one. Until then, no entry goes away. */
void ap_kernel_cache_close(ap_kernel_cache *cache);

/* `suffix` is short, such as "so" or "cubin". */
ap_path ap_kernel_cache_path(const ap_kernel_cache *cache, ap_digest key, const char *suffix);

/* False on a miss. On a hit the caller frees `*out_bytes` with ap_text_release(). */
bool ap_kernel_cache_read(const ap_kernel_cache *cache, ap_digest key, const char *suffix,
                          ap_text *out_bytes);
AP_NODISCARD ap_status ap_kernel_cache_write(ap_kernel_cache *cache, ap_digest key,
                                             const char *suffix, const void *bytes, size_t size,
                                             ap_error *err);

/* Runs that start together share their builds: whoever builds an entry claims it first. False if
 * another has it. With `waits` it is always true, in the end, since that other may have stopped.
 * After true, the caller looks for the entry once more, and ends with ap_kernel_cache_unclaim(). */
bool ap_kernel_cache_claim(const ap_kernel_cache *cache, ap_digest key, bool waits, int *out_claim);
void ap_kernel_cache_unclaim(const ap_kernel_cache *cache, ap_digest key, int claim);

/* A new private folder inside the cache, for a compiler's files, and its removal with them. */
AP_NODISCARD ap_status ap_kernel_cache_make_workspace(const ap_kernel_cache *cache, ap_error *err,
                                                      ap_path *out_folder);
void ap_kernel_cache_remove_workspace(const char *folder);

#endif
