#include "runtime/io/encoding.h"

#include <iconv.h>
#include <string.h>

/* By its mark, or by the zero bytes that go with a first character in ASCII. NULL for UTF-8. */
static const char *wide_encoding(const char *bytes, size_t size) {
  if (size < 2)
    return NULL;
  bool is_little = memcmp(bytes, "\xFF\xFE", 2) == 0 || (bytes[0] && !bytes[1]);
  bool is_big = memcmp(bytes, "\xFE\xFF", 2) == 0 || (!bytes[0] && bytes[1]);
  if (size >= 4 && is_little && !bytes[2] && !bytes[3])
    return "UTF-32LE";
  if (size >= 4 && !bytes[0] && !bytes[1] && bytes[3])
    return "UTF-32BE";
  return is_little ? "UTF-16LE" : is_big ? "UTF-16BE" : NULL;
}

static ap_status decode(const char *bytes, size_t size, const char *encoding, ap_error *err,
                        ap_text *text) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if ((intptr_t)converter == -1)
    return ap_fail(err, AP_UNAVAILABLE, "this system cannot read %s; save it as UTF-8", encoding);
  char *in = (char *)bytes;
  for (size_t before = 0; size > 0 && size != before;) {
    char chunk[4096], *out = chunk;
    size_t room = sizeof chunk;
    before = size;
    iconv(converter, &in, &size, &out, &room);
    ap_text_append(text, chunk, sizeof chunk - room);
  }
  iconv_close(converter);
  return size == 0 ? AP_OK
                   : ap_fail(err, AP_INVALID, "it starts as %s text, but byte %td is not", encoding,
                             in - bytes);
}

ap_status ap_decode_text(const char *bytes, size_t size, ap_error *err, ap_text *text) {
  static const char mark[] = "\xEF\xBB\xBF";
  const char *encoding = wide_encoding(bytes, size);
  ap_text_append(text, bytes, encoding ? 0 : size);
  AP_TRY(encoding ? decode(bytes, size, encoding, err, text) : AP_OK);
  if (text->failed)
    return ap_out_of_memory(err);
  if (strncmp(text->data, mark, strlen(mark)) == 0) {
    text->length -= strlen(mark);
    memmove(text->data, text->data + strlen(mark), text->length + 1);
  }
  return AP_OK;
}
