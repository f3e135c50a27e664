/* A tied weight has several names, and a file may hold it under any of them. A plan lists them
 * among its settings: each is the value of one whose name is this prefix and the argument's name.
 */
#ifndef AP_RUNTIME_IO_TIES_H
#define AP_RUNTIME_IO_TIES_H

#include <string.h>

#include "autopar/options.h"

#define AP_TIE_PREFIX "tied:"

/* NULL for a setting that is an option. */
static inline const char *ap_tied_argument(const ap_setting *setting) {
  size_t length = strlen(AP_TIE_PREFIX);
  return strncmp(setting->name, AP_TIE_PREFIX, length) == 0 ? setting->name + length : NULL;
}

#endif
