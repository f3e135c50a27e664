/* A look at a program's bytes before MLIR's parser gets them. */
#ifndef AP_PASSES_DRIVER_SOURCE_H
#define AP_PASSES_DRIVER_SOURCE_H

#include <stddef.h>

#include "autopar/status.h"

/* Gives UTF-8 without a byte-order mark, or bytecode as it is, followed by a zero byte. The caller
 * frees it. NULL, and an error, for brackets nested deeply enough to overflow the parser's stack.
 */
char *ap_prepare_source(const void *bytes, size_t size, const char *name, ap_error *err,
                        size_t *out_size);

#endif
