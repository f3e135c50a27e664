#include "passes/driver/source.h"

#include <iconv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "passes/driver/text_limits.h"
#include "runtime/io/file_kind.h"
#include "runtime/io/reader.h"
#include "runtime/plan/format.h"

enum { MAX_PROGRAM_BYTES = 1 << 28 };

static ap_status check_kind(const char *bytes, size_t size, const char *name, ap_error *err) {
  const char *kind = ap_file_kind(bytes, size);
  return kind ? ap_fail(err, AP_INVALID, "%s: expected an MLIR program, but this is %s", name, kind)
              : AP_OK;
}

static ap_status read_with(ap_reader *reader, ap_error *err, ap_text *out_bytes) {
  const ap_text *start = &reader->bytes;
  AP_TRY(ap_reader_fill(reader, AP_FILE_KIND_BYTES, err));
  if (ap_plan_recognize(start->data, start->length))
    return ap_reader_finish(reader, AP_MAX_PLAN_BYTES, err, out_bytes);
  AP_TRY(check_kind(start->data, start->length, reader->name, err));
  return ap_reader_finish(reader, MAX_PROGRAM_BYTES, err, out_bytes);
}

ap_status ap_read_source(const char *path, ap_error *err, ap_text *out_bytes) {
  ap_reader reader;
  *out_bytes = (ap_text){0};
  ap_status status = ap_reader_open(path, err, &reader);
  if (status == AP_OK)
    status = read_with(&reader, err, out_bytes);
  ap_reader_close(&reader);
  return status;
}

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

static void tidy(ap_text *text) {
  static const char mark[] = "\xEF\xBB\xBF";
  if (strncmp(text->data, mark, strlen(mark)) == 0) {
    text->length -= strlen(mark);
    memmove(text->data, text->data + strlen(mark), text->length + 1);
  }
  /* MLIR counts lines by their line feeds. */
  if (!memchr(text->data, '\n', text->length))
    for (char *at = text->data; (at = strchr(at, '\r'));)
      *at = '\n';
}

static ap_status check_text(ap_text *text, const char *name, ap_error *err) {
  size_t offset, line_start = 0;
  ap_status status = ap_check_text_limits(text->data, text->length, err, &offset);
  if (status == AP_OK)
    return AP_OK;
  int64_t line = 1;
  for (size_t i = 0; i < offset; i++)
    if (text->data[i] == '\n') {
      line++;
      line_start = i + 1;
    }
  ap_error_prefix(err, "%s:%" PRId64 ":%zu", name, line, offset - line_start + 1);
  return status;
}

static ap_status prepare(const char *bytes, size_t size, const char *name, ap_error *err,
                         ap_text *text) {
  AP_TRY(check_kind(bytes, size, name, err));
  if (size > MAX_PROGRAM_BYTES)
    return ap_fail(err, AP_INVALID, "%s: the program is over the limit of %d bytes", name,
                   MAX_PROGRAM_BYTES);
  const char *encoding = wide_encoding(bytes, size);
  ap_text_append(text, bytes, encoding ? 0 : size);
  ap_status status = encoding ? decode(bytes, size, encoding, err, text) : AP_OK;
  if (status == AP_OK && text->failed)
    status = ap_out_of_memory(err);
  if (status != AP_OK) {
    ap_error_prefix(err, "%s", name);
    return status;
  }
  if (ap_is_bytecode(bytes, size))
    return AP_OK;
  tidy(text);
  return check_text(text, name, err);
}

char *ap_prepare_source(const void *bytes, size_t size, const char *name, ap_error *err,
                        size_t *out_size) {
  ap_text text = {0};
  if (prepare(bytes, size, name, err, &text) != AP_OK)
    ap_text_release(&text);
  *out_size = text.length;
  return text.data;
}
