/* The envelope of a plan file, which every version keeps: magic, version, size, fields, checksum.
 */
#include "runtime/plan/format.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "autopar/runtime.h"
#include "base/hash.h"
#include "runtime/io/file.h"
#include "runtime/plan/check.h"
#include "runtime/plan/fields.h"

enum {
  VERSION = 4,
  VERSION_AT = AP_WORD_BYTES,
  SIZE_AT = 2 * AP_WORD_BYTES,
  HEADER_BYTES = 3 * AP_WORD_BYTES,
  CHECKSUM_BYTES = 2 * AP_WORD_BYTES,
};

/* No text starts so, and a transfer that rewrites line ends shows at once. */
static const unsigned char magic[AP_WORD_BYTES] = {0x89, 'A', 'P', 'L', 'A', 'N', '\r', '\n'};

bool ap_plan_recognize(const void *bytes, size_t size) {
  size_t compared = size < sizeof magic ? size : sizeof magic, wrong = 0;
  for (size_t i = 0; i < compared; i++)
    wrong += ((const unsigned char *)bytes)[i] != magic[i];
  return size > 0 && wrong <= compared / 4;
}

static void compute_checksum(const char *bytes, size_t size, char checksum[CHECKSUM_BYTES]) {
  ap_digest digest = ap_digest_of(bytes, size);
  ap_word_store(checksum, digest.low);
  ap_word_store(checksum + AP_WORD_BYTES, digest.high);
}

ap_status ap_plan_encode(const ap_plan *plan, ap_text *bytes, ap_error *err) {
  char header[HEADER_BYTES] = {0}, checksum[CHECKSUM_BYTES];
  memcpy(header, magic, sizeof magic);
  ap_word_store(header + VERSION_AT, VERSION);
  ap_text_append(bytes, header, sizeof header);
  ap_code_plan(&(ap_codec){.output = bytes, .plan = (ap_plan *)plan, .version = VERSION});
  if (bytes->failed)
    return ap_out_of_memory(err);
  if ((int64_t)bytes->length + CHECKSUM_BYTES > AP_MAX_PLAN_BYTES)
    return ap_fail(err, AP_INVALID, "the plan is over the limit of %" PRId64 " bytes",
                   AP_MAX_PLAN_BYTES);
  ap_word_store(bytes->data + SIZE_AT, bytes->length + CHECKSUM_BYTES);
  compute_checksum(bytes->data, bytes->length, checksum);
  ap_text_append(bytes, checksum, sizeof checksum);
  return bytes->failed ? ap_out_of_memory(err) : AP_OK;
}

static ap_status check_envelope(const char *bytes, size_t size, ap_error *err) {
  if (size > 0 && !ap_plan_recognize(bytes, size))
    return ap_fail(err, AP_INVALID, "the file is not a plan, or is damaged");
  if (size < HEADER_BYTES + CHECKSUM_BYTES)
    return ap_fail(err, AP_INVALID, "the plan is cut short: it has only %zu bytes", size);
  uint64_t stated = ap_word_load(bytes + SIZE_AT), version = ap_word_load(bytes + VERSION_AT);
  if (stated != size)
    return ap_fail(err, AP_INVALID,
                   "the plan is cut short or damaged: it has %zu bytes, but should have %" PRIu64,
                   size, stated);
  char checksum[CHECKSUM_BYTES];
  compute_checksum(bytes, size - CHECKSUM_BYTES, checksum);
  if (memcmp(checksum, bytes + size - CHECKSUM_BYTES, CHECKSUM_BYTES) != 0 ||
      memcmp(bytes, magic, sizeof magic) != 0 || version == 0)
    return ap_fail(err, AP_INVALID, "the plan is damaged; compile it again");
  if (version > VERSION)
    return ap_fail(err, AP_INVALID,
                   "the plan has format version %" PRIu64 ", but this autopar reads up to version "
                   "%d; use a newer autopar, or compile the plan again",
                   version, VERSION);
  return AP_OK;
}

static ap_status decode_into(const char *bytes, size_t size, ap_plan *plan, ap_error *err) {
  AP_TRY(check_envelope(bytes, size, err));
  ap_codec c = {.next = bytes + HEADER_BYTES,
                .end = bytes + size - CHECKSUM_BYTES,
                .plan = plan,
                .version = (int64_t)ap_word_load(bytes + VERSION_AT),
                .err = err};
  (c.version == 1 ? ap_read_version_1 : ap_code_plan)(&c);
  if (c.next != c.end)
    ap_codec_refuse(&c, "the length of the contents");
  ap_status status = c.status == AP_OK ? ap_plan_check(plan, err) : c.status;
  if (status == AP_INVALID)
    ap_error_prefix(err, "the plan is not valid");
  return status;
}

ap_status ap_plan_decode(const void *bytes, size_t size, const char *name, ap_error *err,
                         ap_plan **out_plan) {
  *out_plan = calloc(1, sizeof **out_plan);
  ap_status status = *out_plan ? decode_into(bytes, size, *out_plan, err) : ap_out_of_memory(err);
  if (status != AP_OK) {
    ap_error_prefix(err, "%s", name);
    ap_plan_destroy(*out_plan);
    *out_plan = NULL;
  }
  return status;
}

ap_status ap_plan_load(const char *path, ap_error *err, ap_plan **out_plan) {
  *out_plan = NULL;
  ap_text bytes;
  AP_TRY(ap_file_read(path, AP_MAX_PLAN_BYTES, err, &bytes));
  ap_status status = ap_plan_decode(bytes.data, bytes.length, path, err, out_plan);
  ap_text_release(&bytes);
  return status;
}

ap_status ap_plan_save(const ap_plan *plan, const char *path, ap_error *err) {
  ap_text bytes = {0};
  ap_status status = ap_plan_encode(plan, &bytes, err);
  if (status == AP_OK)
    status = ap_file_write(path, bytes.data, bytes.length, err);
  ap_text_release(&bytes);
  return status;
}
