#include "base/unicode.h"

#include <string.h>

size_t ap_utf8_next(const char *bytes, size_t size, uint32_t *out_code) {
  static const uint32_t least_code[] = {0, 0, 0x80, 0x800, 0x10000};
  const unsigned char *at = (const unsigned char *)bytes;
  *out_code = size > 0 ? at[0] : 0;
  if (*out_code < 0x80)
    return size > 0;
  size_t length = at[0] >= 0xF8 ? 0 : at[0] >= 0xF0 ? 4 : at[0] >= 0xE0 ? 3 : at[0] >= 0xC0 ? 2 : 0;
  if (length == 0 || length > size)
    return 0;
  uint32_t code = at[0] & 0x7FU >> length;
  for (size_t i = 1; i < length; i++) {
    if (at[i] >> 6 != 2)
      return 0;
    code = code << 6 | (at[i] & 0x3FU);
  }
  *out_code = code;
  bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
  return code >= least_code[length] && code <= 0x10FFFF && !is_surrogate ? length : 0;
}

bool ap_utf8_is_valid(const char *bytes, size_t size) {
  uint32_t code;
  for (size_t length; (length = ap_utf8_next(bytes, size, &code)); size -= length)
    bytes += length;
  return size == 0;
}

bool ap_is_printable(uint32_t code) {
  bool is_control = code < 0x20 || (code >= 0x7F && code < 0xA0);
  bool breaks_or_reorders_lines =
      (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  return !is_control && !breaks_or_reorders_lines;
}

char *ap_make_printable(char *text, size_t length, const char *kept) {
  for (size_t i = 0; i < length;) {
    uint32_t code;
    size_t taken = ap_utf8_next(text + i, length - i, &code);
    if (taken > 0 && (ap_is_printable(code) || (text[i] && strchr(kept, text[i]))))
      i += taken;
    else
      text[i++] = '?';
  }
  return text;
}
