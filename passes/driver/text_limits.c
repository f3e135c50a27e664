#include "passes/driver/text_limits.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/map.h"
#include "base/unicode.h"
#include "ir/op.h"

enum {
  MAX_NESTING = 256,
  MAX_WORD_BYTES = 4096,
  MAX_AFFINE_TOKENS = 1024,
  MAX_INTEGER_BITS = 128,
  MAX_RESULT_NUMBER = 4095,
  MAX_ALIAS_MIB = 16,
  MAX_EXPANDED_MIB = 1024,
};

/* What an alias stands for once the aliases in it are written out. */
typedef struct alias {
  int64_t depth, bytes;
} alias;

/* A bracket whose items are counted. */
typedef struct budget {
  int depth; /* inside it; 0 if there is none */
  int64_t used;
} budget;

typedef struct scanner {
  char *text;
  size_t size, start, next; /* of the text, of the token in hand, and of what follows it */
  const char *previous;     /* token */
  bool starts_line;
  char closers[MAX_NESTING];
  int depth;
  budget constant, affine;
  ap_arena arena;
  ap_map aliases;
  alias *defining; /* NULL outside a definition */
  int64_t added_to_alias, added_to_text;
  ap_error *err;
} scanner;

static bool is_digit(char c) { return c >= '0' && c <= '9'; }
static bool is_letter(char c) { return (c | 0x20) >= 'a' && (c | 0x20) <= 'z'; }
static bool is_in_word(char c) {
  return is_letter(c) || is_digit(c) || c == '_' || c == '.' || c == '$';
}

static bool follows(const scanner *s, const char *word) {
  return strncmp(s->previous, word, strlen(word)) == 0 && !is_in_word(s->previous[strlen(word)]);
}

static ap_status refuse_nesting(scanner *s) {
  return ap_fail(s->err, AP_INVALID, "brackets nest deeper than the limit of %d", MAX_NESTING);
}

static ap_status open_bracket(scanner *s, char closer) {
  if (s->depth == MAX_NESTING)
    return refuse_nesting(s);
  s->closers[s->depth++] = closer;
  if (s->defining)
    s->defining->depth = ap_max(s->defining->depth, s->depth);
  if (closer != '>')
    return AP_OK;
  if (!s->constant.depth && (follows(s, "dense") || follows(s, "sparse")))
    s->constant = (budget){.depth = s->depth};
  if (!s->affine.depth && (follows(s, "affine_map") || follows(s, "affine_set")))
    s->affine = (budget){.depth = s->depth};
  return AP_OK;
}

/* '<' and '>' also compare, so a '>' closes only a '<', and any other bracket drops those. */
static void close_bracket(scanner *s, char closer) {
  while (closer != '>' && s->depth > 0 && s->closers[s->depth - 1] == '>')
    s->depth--;
  s->depth -= s->depth > 0 && s->closers[s->depth - 1] == closer;
  if (s->depth < s->constant.depth)
    s->constant.depth = 0;
  if (s->depth < s->affine.depth)
    s->affine.depth = 0;
}

static ap_status use_alias(scanner *s, const alias *used) {
  if (s->depth + used->depth > MAX_NESTING)
    return refuse_nesting(s);
  if (s->defining) {
    s->defining->depth = ap_max(s->defining->depth, s->depth + used->depth);
    s->defining->bytes += used->bytes;
  }
  int64_t *added = s->defining ? &s->added_to_alias : &s->added_to_text;
  int most_mib = s->defining ? MAX_ALIAS_MIB : MAX_EXPANDED_MIB;
  *added += used->bytes;
  if (*added > (int64_t)most_mib << 20)
    return ap_fail(s->err, AP_INVALID,
                   "written out, the aliases in %s are over the limit of %d MiB",
                   s->defining ? "this alias" : "the program", most_mib);
  return AP_OK;
}

static ap_status take_alias(scanner *s) {
  const char *name = s->text + s->start, *after = s->text + s->next;
  size_t length = s->next - s->start;
  if (s->depth == 0 && after[strspn(after, " \t\r\n")] == '=') {
    s->defining = ap_map_insert(&s->aliases, &s->arena, name, length, sizeof(alias), NULL);
    if (!s->defining)
      return ap_out_of_memory(s->err);
    *s->defining = (alias){0};
    s->added_to_alias = 0;
    return AP_OK;
  }
  if (*s->previous == '%' && strtoll(name + 1, NULL, 10) > MAX_RESULT_NUMBER)
    return ap_fail(s->err, AP_INVALID, "a result's number is over the limit of %d",
                   MAX_RESULT_NUMBER);
  const alias *used = ap_map_find(&s->aliases, name, length);
  return used ? use_alias(s, used) : AP_OK;
}

/* An integer type may end a shape, as in 4x8xui64. */
static ap_status check_integer_type(scanner *s) {
  const char *word = s->text + s->start, *digits = s->text + s->next;
  while (digits > word && is_digit(digits[-1]))
    digits--;
  if (digits == word || digits[-1] != 'i' || strspn(word, "0123456789xsui") < s->next - s->start ||
      strtoll(digits, NULL, 10) <= MAX_INTEGER_BITS)
    return AP_OK;
  return ap_fail(s->err, AP_INVALID, "an integer type is over the limit of %d bits",
                 MAX_INTEGER_BITS);
}

static ap_status take_word(scanner *s) {
  char first = s->text[s->start];
  bool has_sigil = !is_in_word(first);
  while (is_in_word(s->text[s->next]) || (has_sigil && s->text[s->next] == '-'))
    s->next++;
  if (s->next - s->start > MAX_WORD_BYTES)
    return ap_fail(s->err, AP_INVALID, "a word, number or shape is over the limit of %d characters",
                   MAX_WORD_BYTES);
  return first == '#' || first == '!' ? take_alias(s) : has_sigil ? AP_OK : check_integer_type(s);
}

/* A string cannot span a line. */
static void take_string(scanner *s) {
  while (s->next < s->size && s->text[s->next] != '\n') {
    char c = s->text[s->next++];
    if (c == '"')
      return;
    s->next += c == '\\' && s->next < s->size;
  }
}

static ap_status take_token(scanner *s) {
  char c = s->text[s->start];
  if (s->affine.depth && ++s->affine.used > MAX_AFFINE_TOKENS)
    return ap_fail(s->err, AP_INVALID, "an affine expression is over the limit of %d tokens",
                   MAX_AFFINE_TOKENS);
  switch (c) {
  case '(':
    return open_bracket(s, ')');
  case '[':
    return open_bracket(s, ']');
  case '{':
    return open_bracket(s, '}');
  case '<':
    return open_bracket(s, '>');
  case ')':
  case ']':
  case '}':
  case '>':
    close_bracket(s, c);
    return AP_OK;
  case ',':
    if (s->constant.depth && ++s->constant.used >= AP_MAX_CONSTANT_ELEMENTS)
      return ap_fail(s->err, AP_INVALID,
                     "a constant is over the limit of %d distinct elements; make it an argument",
                     AP_MAX_CONSTANT_ELEMENTS);
    return AP_OK;
  case '"':
    take_string(s);
    return AP_OK;
  case '-':
    s->next += s->text[s->next] == '>';
    return AP_OK;
  case '%':
  case '#':
  case '!':
  case '@':
  case '^':
    return take_word(s);
  default:
    return is_in_word(c) ? take_word(s) : AP_OK;
  }
}

static ap_status take_beyond_ascii(scanner *s) {
  enum { NO_BREAK = 0xA0, EN_QUAD = 0x2000, ZERO_WIDTH = 0x200B, WIDE = 0x3000, MARK = 0xFEFF };
  char *at = s->text + s->start;
  uint32_t code;
  size_t length = ap_utf8_next(at, s->size - s->start, &code);
  if (length == 0)
    return ap_fail(s->err, AP_INVALID, "this is not MLIR text: byte 0x%02X is not UTF-8",
                   (unsigned char)*at);
  if (code == NO_BREAK || (code >= EN_QUAD && code <= ZERO_WIDTH) || code == WIDE || code == MARK) {
    memset(at, ' ', length);
    return AP_OK;
  }
  return ap_fail(s->err, AP_INVALID,
                 "'%.*s' (U+%04" PRIX32 ") can only stand between plain quotes or in a comment%s",
                 (int)length, at, code, *s->previous == '@' ? ", as in @\"name\"" : "");
}

/* A definition has no mark at its end, so it is taken to end with its line, if it can. */
static bool ends_definition(const scanner *s) {
  char c = s->text[s->start];
  return s->starts_line && s->depth == 0 && !strchr("=:-", *s->previous) &&
         (is_letter(c) || c == '%' || c == '"');
}

static ap_status scan(scanner *s) {
  for (; s->start < s->size; s->start = s->next) {
    const char *at = s->text + s->start;
    s->next = s->start + 1;
    s->starts_line |= *at == '\n';
    if (*at == '/' && at[1] == '/') {
      while (s->next < s->size && s->text[s->next] != '\n' && s->text[s->next] != '\r')
        s->next++;
    } else if (*at & 0x80) {
      AP_TRY(take_beyond_ascii(s));
    } else if (*at && *at < ' ' && !strchr("\t\n\r", *at)) {
      return ap_fail(s->err, AP_INVALID, "this is not MLIR text: 0x%02X is a control character%s",
                     *at, *at == '\033' ? ", as in a terminal's colours" : "");
    } else if (*at > ' ') {
      if (s->defining && ends_definition(s))
        s->defining = NULL;
      AP_TRY(take_token(s));
      if (s->defining)
        s->defining->bytes += (int64_t)(s->next - s->start);
      s->previous = at;
      s->starts_line = false;
    }
  }
  return AP_OK;
}

ap_status ap_check_text_limits(char *text, size_t size, ap_error *err, size_t *out_offset) {
  scanner s = {.text = text, .size = size, .previous = " ", .err = err};
  ap_status status = scan(&s);
  ap_arena_release(&s.arena);
  *out_offset = s.start;
  return status;
}
