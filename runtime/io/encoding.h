/* Text as people save it. */
#ifndef AP_RUNTIME_IO_ENCODING_H
#define AP_RUNTIME_IO_ENCODING_H

#include "base/text.h"

/* Appends the bytes to an empty `text`, as UTF-8 without a byte-order mark. */
AP_NODISCARD ap_status ap_decode_text(const char *bytes, size_t size, ap_error *err, ap_text *text);

#endif
