/* A look at a program's bytes before MLIR's parser gets them. */
#ifndef AP_PASSES_DRIVER_SOURCE_H
#define AP_PASSES_DRIVER_SOURCE_H

#include "base/text.h"

bool ap_is_bytecode(const void *bytes, size_t size);

/* Reads a program or a plan from a file, or from standard input for "-", within the limit of its
 * kind. The caller frees `*out_bytes` with ap_text_release(). */
AP_NODISCARD ap_status ap_read_source(const char *path, ap_error *err, ap_text *out_bytes);

/* Gives UTF-8 that is within the limits of text, or bytecode as it is, followed by a zero byte. The
 * caller frees it. NULL on an error. */
char *ap_prepare_source(const void *bytes, size_t size, const char *name, ap_error *err,
                        size_t *out_size);

#endif
