/* Text as people save it: UTF-8, or UTF-16 with a byte-order mark. */
#ifndef AP_RUNTIME_IO_ENCODING_H
#define AP_RUNTIME_IO_ENCODING_H

#include "base/text.h"

/* Appends the bytes of the file `name` to an empty `text`, as UTF-8 without a mark. */
AP_NODISCARD ap_status ap_decode_text(const char *bytes, size_t size, const char *name,
                                      ap_error *err, ap_text *text);

/* Puts NAME:LINE:COLUMN before the message. */
void ap_error_in_text(ap_error *err, const char *name, const char *text, size_t offset);

#endif
