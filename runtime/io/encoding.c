#include "runtime/io/encoding.h"

#include <iconv.h>
#include <string.h>

void ap_error_in_text(ap_error *err, const char *name, const char *text, size_t offset) {
  size_t line = 1, line_start = 0;
  for (size_t i = 0; i < offset; i++)
    if (text[i] == '\n') {
      line++;
      line_start = i + 1;
    }
  ap_error_prefix(err, "%s:%zu:%zu", name, line, offset - line_start + 1);
}

ap_status ap_decode_text(const char *bytes, size_t size, const char *name, ap_error *err,
                         ap_text *text) {
  bool is_wide = size >= 2 && (!memcmp(bytes, "\xFF\xFE", 2) || !memcmp(bytes, "\xFE\xFF", 2));
  /* iconv() drops the mark of UTF-16 only. */
  size_t skipped = size >= 3 && !memcmp(bytes, "\xEF\xBB\xBF", 3) ? 3 : 0, left = size - skipped;
  iconv_t converter = iconv_open("UTF-8", is_wide ? "UTF-16" : "UTF-8");
  if ((intptr_t)converter == -1)
    return ap_fail(err, AP_UNAVAILABLE, "%s: this system cannot decode it; save it as UTF-8", name);
  char *in = (char *)bytes + skipped;
  ap_text_puts(text, "");
  for (size_t before = 0; left > 0 && left != before;) {
    char chunk[1 << 16], *out = chunk;
    size_t room = sizeof chunk;
    before = left;
    iconv(converter, &in, &left, &out, &room);
    ap_text_append(text, chunk, sizeof chunk - room);
  }
  iconv_close(converter);
  if (text->failed)
    return ap_out_of_memory(err);
  /* Other wide encodings, and most binary files, decode up to a zero. */
  size_t good = strlen(text->data);
  if (left == 0 && good == text->length)
    return AP_OK;
  ap_error_set(err, "this is not text in UTF-8, or in UTF-16 with a byte-order mark: it has %s",
               good < text->length ? "a zero byte" : "bytes that are no character");
  ap_error_in_text(err, name, text->data, good);
  return AP_INVALID;
}
