#include "passes/driver/source.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "passes/driver/text_limits.h"
#include "runtime/io/encoding.h"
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

/* MLIR counts lines by their line feeds. */
static void end_lines_with_feeds(ap_text *text) {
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
  ap_status status = ap_decode_text(bytes, size, err, text);
  if (status != AP_OK) {
    ap_error_prefix(err, "%s", name);
    return status;
  }
  if (ap_is_bytecode(bytes, size))
    return AP_OK;
  end_lines_with_feeds(text);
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
