#include "runtime/plan/codec.h"

#include <string.h>

void ap_word_store(void *bytes, uint64_t word) {
  for (int i = 0; i < AP_WORD_BYTES; i++)
    ((unsigned char *)bytes)[i] = (unsigned char)(word >> 8 * i);
}

uint64_t ap_word_load(const void *bytes) {
  uint64_t word = 0;
  for (int i = 0; i < AP_WORD_BYTES; i++)
    word |= (uint64_t)((const unsigned char *)bytes)[i] << 8 * i;
  return word;
}

void ap_codec_refuse(ap_codec *c, const char *what) {
  if (c->status == AP_OK)
    c->status = ap_fail(c->err, AP_INVALID, "%s is out of range", what);
}

void *ap_codec_allocated(ap_codec *c, void *memory) {
  if (!memory && c->status == AP_OK)
    c->status = ap_out_of_memory(c->err);
  return memory;
}

int64_t ap_code_word(ap_codec *c, int64_t value) {
  if (c->output) {
    char bytes[AP_WORD_BYTES];
    ap_word_store(bytes, (uint64_t)value);
    ap_text_append(c->output, bytes, sizeof bytes);
    return value;
  }
  if (c->end - c->next < AP_WORD_BYTES)
    ap_codec_refuse(c, "the length of the contents");
  if (c->status != AP_OK)
    return 0;
  c->next += AP_WORD_BYTES;
  return (int64_t)ap_word_load(c->next - AP_WORD_BYTES);
}

int64_t ap_code_bounded(ap_codec *c, int64_t value, int64_t most, const char *what) {
  value = ap_code_word(c, value);
  if (c->output || (value >= 0 && value <= most))
    return value;
  ap_codec_refuse(c, what);
  return 0;
}

void ap_code_real(ap_codec *c, double *field) {
  int64_t bits;
  memcpy(&bits, field, sizeof bits);
  bits = ap_code_word(c, bits);
  if (!c->output)
    memcpy(field, &bits, sizeof bits);
}

const void *ap_code_bytes(ap_codec *c, const void *bytes, int64_t *size) {
  AP_CODE_SMALL(c, *size, c->output ? 0 : c->end - c->next - AP_WORD_BYTES);
  if (c->output) {
    ap_text_append(c->output, bytes, (size_t)*size);
    return bytes;
  }
  c->next += *size;
  return ap_codec_allocated(c, ap_arena_string(&c->plan->arena, c->next - *size, (size_t)*size));
}

void ap_code_string(ap_codec *c, const char **field) {
  int64_t size = *field ? (int64_t)strlen(*field) : 0;
  AP_KEEP(*field, ap_code_bytes(c, *field, &size));
}

/* Every item takes a word or more, so the file's size bounds the allocation. */
const void *ap_code_list(ap_codec *c, const void *items, int64_t *count, size_t item_size) {
  AP_CODE_SMALL(c, *count, c->output ? 0 : (c->end - c->next) / AP_WORD_BYTES);
  if (c->output)
    return items;
  items = ap_codec_allocated(c, ap_arena_array(&c->plan->arena, *count, item_size));
  if (!items)
    *count = 0;
  return items;
}

void ap_code_number(ap_codec *c, int64_t *field) { AP_CODE_NUMBER(c, *field); }
