#include "passes/driver/source.h"

#include <iconv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

enum { MAX_NESTING = 256 };

static bool starts_with(const char *bytes, size_t size, const char *prefix) {
  return size >= strlen(prefix) && memcmp(bytes, prefix, strlen(prefix)) == 0;
}

/* By its mark, or by the zero byte that goes with a first character in ASCII. NULL if not UTF-16.
 */
static const char *utf16_encoding(const char *bytes, size_t size) {
  if (starts_with(bytes, size, "\xFF\xFE") || (size >= 2 && bytes[0] && !bytes[1]))
    return "UTF-16LE";
  if (starts_with(bytes, size, "\xFE\xFF") || (size >= 2 && !bytes[0] && bytes[1]))
    return "UTF-16BE";
  return NULL;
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

/* Strings and comments are skipped. Neither can span a line. */
static ap_status check_nesting(const char *text, size_t size, const char *name, ap_error *err) {
  int64_t depth = 0, line = 1;
  size_t line_start = 0;
  bool in_string = false, in_comment = false;
  for (size_t i = 0; i < size; i++) {
    char c = text[i];
    if (c == '\n' || c == '\r') {
      line += c == '\n';
      line_start = i + 1;
      in_string = in_comment = false;
    } else if (in_string) {
      in_string = c != '"';
      i += c == '\\' && text[i + 1] != '\n';
    } else if (!in_comment && c) {
      in_string = c == '"';
      in_comment = c == '/' && text[i + 1] == '/';
      depth += strchr("([{<", c) != NULL;
      depth -= depth > 0 && strchr(")]}>", c) && !(c == '>' && text[i - 1] == '-');
    }
    if (depth > MAX_NESTING)
      return ap_fail(err, AP_INVALID,
                     "%s:%" PRId64 ":%zu: brackets nest deeper than the limit of %d", name, line,
                     i - line_start + 1, MAX_NESTING);
  }
  return AP_OK;
}

static ap_status prepare(const char *bytes, size_t size, const char *name, ap_error *err,
                         ap_text *text) {
  static const char mark[] = "\xEF\xBB\xBF";
  const char *encoding = utf16_encoding(bytes, size);
  ap_text_append(text, bytes, encoding ? 0 : size);
  ap_status status = encoding ? decode(bytes, size, encoding, err, text) : AP_OK;
  if (status == AP_OK && text->failed)
    status = ap_out_of_memory(err);
  if (status != AP_OK) {
    ap_error_prefix(err, "%s", name);
    return status;
  }
  if (starts_with(bytes, size, "ML\xEFR"))
    return AP_OK;
  if (starts_with(text->data, text->length, mark)) {
    text->length -= strlen(mark);
    memmove(text->data, text->data + strlen(mark), text->length + 1);
  }
  return check_nesting(text->data, text->length, name, err);
}

char *ap_prepare_source(const void *bytes, size_t size, const char *name, ap_error *err,
                        size_t *out_size) {
  ap_text text = {0};
  if (prepare(bytes, size, name, err, &text) != AP_OK)
    ap_text_release(&text);
  *out_size = text.length;
  return text.data;
}
