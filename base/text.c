#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool reserve(ap_text *text, size_t more) {
  if (text->failed)
    return false;
  if (more < text->capacity - text->length)
    return true;
  size_t capacity = 2 * (text->length + more) + 64;
  char *moved = more < SIZE_MAX / 4 - text->length ? realloc(text->data, capacity) : NULL;
  text->failed = !moved;
  if (!moved)
    return false;
  text->data = moved;
  text->capacity = capacity;
  return true;
}

void ap_text_append(ap_text *text, const void *bytes, size_t length) {
  if (!reserve(text, length))
    return;
  if (length > 0)
    memcpy(text->data + text->length, bytes, length);
  text->length += length;
  text->data[text->length] = '\0';
}

void ap_text_puts(ap_text *text, const char *string) {
  ap_text_append(text, string, strlen(string));
}

void ap_text_printf(ap_text *text, const char *format, ...) {
  size_t needed = 64;
  while (reserve(text, needed)) {
    size_t room = text->capacity - text->length;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(text->data + text->length, room, format, arguments);
    va_end(arguments);
    text->failed = length < 0;
    needed = (size_t)length;
    if (needed < room) {
      text->length += needed;
      return;
    }
  }
}

void ap_text_release(ap_text *text) {
  free(text->data);
  *text = (ap_text){0};
}

char *ap_text_finish(ap_text *text, ap_arena *arena) {
  char *copy = text->failed ? NULL : ap_arena_string(arena, text->data, text->length);
  ap_text_release(text);
  return copy;
}
