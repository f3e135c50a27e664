/* Keeps the kernel cache within its size. */
#ifndef AP_RUNTIME_DEVICE_CACHE_PRUNING_H
#define AP_RUNTIME_DEVICE_CACHE_PRUNING_H

#include "runtime/device/kernel_cache.h"

/* Removes the entries that were used longest ago, and what killed runs left behind. It touches no
 * file that the cache did not name, and does what it can without reporting. */
void ap_kernel_cache_prune(const ap_kernel_cache *cache);

#endif
