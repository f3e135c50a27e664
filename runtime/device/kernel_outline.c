#include "runtime/device/kernel_outline.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static bool is_in_word(char c) { return isalnum((unsigned char)c) || c == '_' || c == '.'; }

/* A plain integer, or a float as ap_real_literal() spells it. */
static bool read_literal(const char *source, int64_t start, ap_literal *out_literal) {
  char *end;
  bool is_float = source[start] == '0' && source[start + 1] == 'x';
  *out_literal = (ap_literal){.start = start, .is_float = is_float};
  if (is_float) {
    float number = strtof(source + start, &end);
    uint32_t bits;
    memcpy(&bits, &number, sizeof bits);
    out_literal->value = bits;
    if (*end != 'f' || !memchr(source + start, 'p', (size_t)(end - source - start)))
      return false;
    end++;
  } else {
    out_literal->value = strtoll(source + start, &end, 10);
  }
  out_literal->end = end - source;
  return !is_in_word(*end);
}

/* The lengths of arrays and of their folds decide how a loop is vectorized, so they stay. */
static bool is_structure(const char *source, const ap_literal *literal, const char *line) {
  line += strspn(line, " ");
  return (source[literal->start - 1] == '[' && source[literal->end] == ']') ||
         strncmp(line, "AP_FOLD", strlen("AP_FOLD")) == 0;
}

ap_status ap_outline_of(const char *source, ap_arena *arena, ap_error *err,
                        ap_outline *out_outline) {
  *out_outline = (ap_outline){0};
  /* An embedder's own code has macros, and may need its numbers to be constants. */
  const char *body = strpbrk(source, "#\"") ? NULL : strchr(source, '{'), *line = source;
  ap_text rest = {0};
  int64_t copied = 0;
  for (const char *at = body; at && *at; at++) {
    ap_literal literal;
    line = *at == '\n' ? at + 1 : line;
    if (!isdigit((unsigned char)*at) || is_in_word(at[-1]) ||
        ((at[-1] == '-' || at[-1] == '+') && strchr("pPeE", at[-2])) ||
        !read_literal(source, at - source, &literal) || is_structure(source, &literal, line))
      continue;
    rest.failed |= !AP_PUSH(arena, &out_outline->literals, literal);
    ap_text_printf(&rest, "%.*s%c", (int)(literal.start - copied), source + copied,
                   literal.is_float ? '@' : '#');
    copied = literal.end;
    at = source + copied - 1;
  }
  ap_text_puts(&rest, source + copied);
  bool failed = rest.failed;
  out_outline->digest = ap_digest_of(rest.data, failed ? 0 : rest.length);
  ap_text_release(&rest);
  return failed ? ap_out_of_memory(err) : AP_OK;
}

int64_t ap_outline_distance(const ap_outline *built, const ap_outline *wanted) {
  if (memcmp(&built->digest, &wanted->digest, sizeof built->digest) != 0 ||
      built->literals.count != wanted->literals.count)
    return -1;
  int64_t distance = 0;
  for (int64_t i = 0; i < built->literals.count; i++)
    distance += !built->literals.items[i].is_argument &&
                built->literals.items[i].value != wanted->literals.items[i].value;
  return distance;
}

void ap_outline_widen(const ap_outline *built, ap_outline *wanted) {
  int64_t count = 0;
  for (int64_t i = 0; i < built->literals.count; i++) {
    ap_literal *literal = &wanted->literals.items[i];
    literal->is_argument =
        built->literals.items[i].is_argument || built->literals.items[i].value != literal->value;
    count += literal->is_argument;
  }
  for (int64_t i = 0; count > AP_MAX_KERNEL_ARGUMENTS && i < wanted->literals.count; i++)
    wanted->literals.items[i].is_argument = false;
}

void ap_outline_print(ap_text *text, const ap_outline *outline, const char *source) {
  const ap_literal *literals = outline->literals.items;
  int64_t count = outline->literals.count, copied = count ? strchr(source, '{') + 1 - source : 0;
  ap_text_printf(text, "%.*s", (int)copied, source);
  for (int64_t i = 0, next = AP_FIRST_ARGUMENT; i < count; i++)
    if (literals[i].is_argument)
      ap_text_printf(text,
                     literals[i].is_float ? "\n  const float ap_n%" PRId64
                                            " = ap_from_bits((unsigned)cuts[%" PRId64 "]);"
                                          : "\n  const ap_i64 ap_n%" PRId64 " = cuts[%" PRId64 "];",
                     i, next++);
  for (int64_t i = 0; i < count; i++)
    if (literals[i].is_argument) {
      ap_text_printf(text, "%.*sap_n%" PRId64, (int)(literals[i].start - copied), source + copied,
                     i);
      copied = literals[i].end;
    }
  ap_text_puts(text, source + copied);
}
