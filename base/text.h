/* A growing run of text or bytes. */
#ifndef AP_BASE_TEXT_H
#define AP_BASE_TEXT_H

#include <stdbool.h>
#include <stddef.h>

#include "base/arena.h"

/* Starts as {0}. Once an append fails the rest do nothing, so a writer checks once, at the end. */
typedef struct ap_text {
  char *data; /* terminated, or NULL while empty */
  size_t length, capacity;
  bool failed;
} ap_text;

void ap_text_append(ap_text *text, const void *bytes, size_t length);
void ap_text_puts(ap_text *text, const char *string);
AP_PRINTF(2, 3) void ap_text_printf(ap_text *text, const char *format, ...);
void ap_text_release(ap_text *text);

/* Moves the text into `arena` and releases it. NULL if memory ran out, now or earlier. */
char *ap_text_finish(ap_text *text, ap_arena *arena);

/* Finds the known name nearest to a misspelt one. Starts as {.wanted = name}. */
typedef struct ap_nearest {
  const char *wanted;
  bool is_glob;     /* `wanted` may have * and ? */
  const char *best; /* NULL until a name is near enough to suggest */
  size_t distance;
} ap_nearest;

void ap_nearest_offer(ap_nearest *nearest, const char *name);
/* Adds "; did you mean ...?" to the message, if there is a suggestion. */
void ap_nearest_suggest(const ap_nearest *nearest, ap_error *err);

#endif
