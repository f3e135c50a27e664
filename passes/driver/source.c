#include "passes/driver/source.h"

#include <string.h>

#include "passes/driver/text_limits.h"
#include "runtime/io/encoding.h"
#include "runtime/io/reader.h"
#include "runtime/plan/format.h"

enum { MAX_PROGRAM_BYTES = 1 << 28 };

bool ap_is_bytecode(const void *bytes, size_t size) {
  return size >= 4 && memcmp(bytes, "ML\357R", 4) == 0;
}

static ap_status read_with(ap_reader *reader, ap_error *err, ap_text *out_bytes) {
  AP_TRY(ap_reader_fill(reader, sizeof(uint64_t), err));
  if (ap_plan_recognize(reader->bytes.data, reader->bytes.length))
    return ap_reader_finish(reader, AP_MAX_PLAN_BYTES, err, out_bytes);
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

static ap_status prepare(const char *bytes, size_t size, const char *name, ap_error *err,
                         ap_text *text) {
  if (size > MAX_PROGRAM_BYTES)
    return ap_fail(err, AP_INVALID, "%s: the program is over the limit of %d bytes", name,
                   MAX_PROGRAM_BYTES);
  if (ap_is_bytecode(bytes, size)) {
    ap_text_append(text, bytes, size);
    return text->failed ? ap_out_of_memory(err) : AP_OK;
  }
  AP_TRY(ap_decode_text(bytes, size, name, err, text));
  /* MLIR counts lines by their line feeds. */
  if (!strchr(text->data, '\n'))
    for (char *at = text->data; (at = strchr(at, '\r'));)
      *at = '\n';
  size_t offset;
  ap_status status = ap_check_text_limits(text->data, err, &offset);
  if (status != AP_OK)
    ap_error_in_text(err, name, text->data, offset);
  return status;
}

char *ap_prepare_source(const void *bytes, size_t size, const char *name, ap_error *err,
                        size_t *out_size) {
  ap_text text = {0};
  if (prepare(size > 0 ? bytes : "", size, name, err, &text) != AP_OK)
    ap_text_release(&text);
  *out_size = text.length;
  return text.data;
}
