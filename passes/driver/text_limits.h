/* MLIR's parser and printer trust their input: deep nesting overflows the stack, and a few bytes
 * can ask for hours or gigabytes. This is one pass over the text that refuses those first. */
#ifndef AP_PASSES_DRIVER_TEXT_LIMITS_H
#define AP_PASSES_DRIVER_TEXT_LIMITS_H

#include <stddef.h>

#include "base/error.h"

/* On failure, `*out_offset` is the place. */
AP_NODISCARD ap_status ap_check_text_limits(const char *text, ap_error *err, size_t *out_offset);

#endif
