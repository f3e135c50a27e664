#include "passes/driver/text_limits.h"

#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/map.h"
#include "ir/op.h"

enum {
  MAX_NESTING = 256,        /* the parser recurses, */
  MAX_AFFINE_TOKENS = 1024, /* here even without brackets */
  MAX_WORD_BYTES = 4096,    /* numbers and shapes take quadratic time */
  MAX_INTEGER_BITS = 128,   /* it allocates by these two numbers */
  MAX_RESULT_NUMBER = 4095,
  MAX_ALIAS_MIB = 16, /* the printer writes aliases out */
  MAX_EXPANDED_MIB = 1024,
};

/* What an alias stands for once the aliases in it are written out. */
typedef struct alias {
  int64_t depth, bytes, added_bytes;
} alias;

typedef struct scanner {
  const char *token, *end, *previous;
  char closers[MAX_NESTING + 1];
  int depth;
  int counted_depth, count; /* inside an affine expression or a constant; else 0 */
  bool is_affine;
  ap_arena arena;
  ap_map aliases;
  alias program, *current; /* the latter is the former outside a definition */
  ap_error *err;
} scanner;

static bool is_letter(char c) { return (c | 0x20) >= 'a' && (c | 0x20) <= 'z'; }
static bool is_digit(char c) { return c >= '0' && c <= '9'; }
static bool is_in_word(char c) {
  return is_letter(c) || is_digit(c) || c == '_' || c == '.' || c == '$';
}

static const char *end_of_token(const char *token) {
  const char *at = token + 1;
  if (*token == '"') {
    while (*at && *at != '"' && *at != '\n')
      at += *at == '\\' && at[1] ? 2 : 1;
    return at + (*at == '"');
  }
  bool has_sigil = strchr("%#!@^", *token);
  while ((has_sigil || is_in_word(*token)) && (is_in_word(*at) || (has_sigil && *at == '-')))
    at++;
  return at + (*token == '-' && *at == '>');
}

static bool follows(const scanner *s, const char *start) {
  return strncmp(s->previous, start, strlen(start)) == 0;
}

static ap_status limit(scanner *s, int64_t value, int most, const char *what, const char *unit) {
  return value <= most
             ? AP_OK
             : ap_fail(s->err, AP_INVALID, "%s is over the limit of %d%s", what, most, unit);
}

static ap_status reach_depth(scanner *s, int64_t depth) {
  s->current->depth = ap_max(s->current->depth, depth);
  return limit(s, depth, MAX_NESTING, "the nesting of brackets", "");
}

/* '<' and '>' also compare, so a '>' closes only a '<', and any other bracket drops those. */
static ap_status take_bracket(scanner *s, char c) {
  static const char pairs[] = "()[]{}<>";
  const char *opener = strchr("([{<", c) ? strchr(pairs, c) : NULL;
  if (opener) {
    s->closers[s->depth++] = opener[1];
    if (!s->counted_depth && c == '<') {
      s->is_affine = follows(s, "affine_");
      s->counted_depth = s->is_affine || follows(s, "dense") || follows(s, "sparse") ? s->depth : 0;
    }
    return reach_depth(s, s->depth);
  }
  while (c != '>' && s->depth > 0 && s->closers[s->depth - 1] == '>')
    s->depth--;
  s->depth -= s->depth > 0 && s->closers[s->depth - 1] == c;
  if (s->depth < s->counted_depth)
    s->counted_depth = s->count = 0;
  return AP_OK;
}

static ap_status define_alias(scanner *s) {
  size_t length = (size_t)(end_of_token(s->previous) - s->previous);
  s->current = ap_map_insert(&s->aliases, &s->arena, s->previous, length, sizeof(alias), NULL);
  if (!s->current)
    return ap_out_of_memory(s->err);
  *s->current = (alias){0};
  return AP_OK;
}

static ap_status use_alias(scanner *s) {
  if (*s->previous == '%')
    AP_TRY(limit(s, strtoll(s->token + 1, NULL, 10), MAX_RESULT_NUMBER, "a result's number", ""));
  const alias *used = ap_map_find(&s->aliases, s->token, (size_t)(s->end - s->token));
  if (!used)
    return AP_OK;
  AP_TRY(reach_depth(s, s->depth + used->depth));
  s->current->added_bytes += used->bytes + used->added_bytes;
  return limit(s, ap_ceil_div(s->current->added_bytes, 1 << 20),
               s->current == &s->program ? MAX_EXPANDED_MIB : MAX_ALIAS_MIB,
               "what aliases add, once written out,", " MiB");
}

/* An integer type may end a shape, as in 4x8xui64. 0 for another word. */
static int64_t integer_bits(const char *word, const char *end) {
  const char *digits = end;
  while (digits > word && is_digit(digits[-1]))
    digits--;
  bool is_type = digits > word && digits < end && digits[-1] == 'i' &&
                 word + strspn(word, "0123456789xsui") >= end;
  return is_type ? strtoll(digits, NULL, 10) : 0;
}

static ap_status take_token(scanner *s) {
  char c = *s->token;
  if (s->counted_depth && s->is_affine)
    AP_TRY(limit(s, ++s->count, MAX_AFFINE_TOKENS, "an affine expression", " tokens"));
  else if (s->counted_depth && c == ',')
    AP_TRY(limit(s, ++s->count + 1, AP_MAX_CONSTANT_ELEMENTS, "a constant",
                 " distinct elements; make it an argument"));
  if (c == '"')
    return AP_OK;
  if (c & 0x80) /* it may be invisible, and MLIR would not say what it is */
    return ap_fail(s->err, AP_INVALID,
                   "a character beyond ASCII can only stand between plain quotes or in a comment");
  AP_TRY(limit(s, s->end - s->token, MAX_WORD_BYTES, "a word, number or shape", " characters"));
  if (strchr("()[]{}<>", c))
    return take_bracket(s, c);
  if (c == '#' || c == '!')
    return use_alias(s);
  if (c == '=' && s->depth == 0 && strchr("#!", *s->previous))
    return define_alias(s);
  return limit(s, integer_bits(s->token, s->end), MAX_INTEGER_BITS, "an integer type", " bits");
}

static ap_status scan(scanner *s) {
  for (bool starts_line = false; *s->token; s->token = s->end) {
    char c = *s->token;
    bool is_comment = c == '/' && s->token[1] == '/';
    s->end = is_comment ? s->token + strcspn(s->token, "\r\n") : end_of_token(s->token);
    starts_line |= c == '\n';
    if (is_comment || (unsigned char)c <= ' ')
      continue;
    /* A definition has no mark at its end, so it is taken to end with its line, if it can. */
    if (starts_line && s->depth == 0 && !strchr("=:-", *s->previous) &&
        (is_letter(c) || c == '%' || c == '"'))
      s->current = &s->program;
    AP_TRY(take_token(s));
    s->current->bytes += s->end - s->token;
    s->previous = s->token;
    starts_line = false;
  }
  return AP_OK;
}

ap_status ap_check_text_limits(const char *text, ap_error *err, size_t *out_offset) {
  scanner s = {.token = text, .previous = " ", .current = &s.program, .err = err};
  ap_status status = scan(&s);
  ap_arena_release(&s.arena);
  *out_offset = (size_t)(s.token - text);
  return status;
}
