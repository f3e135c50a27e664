#include "base/arena.h"

#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"

enum { FIRST_CHUNK_BYTES = 4 << 10, LARGEST_CHUNK_BYTES = 1 << 20 };

typedef struct ap_arena_chunk {
  struct ap_arena_chunk *older;
  int64_t used, capacity;
  alignas(max_align_t) char bytes[];
} ap_arena_chunk;

static ap_arena_chunk *add_chunk(ap_arena *arena, int64_t bytes) {
  int64_t usual = arena->newest ? 2 * ap_min(arena->newest->capacity, LARGEST_CHUNK_BYTES / 2)
                                : FIRST_CHUNK_BYTES;
  int64_t capacity = ap_max(bytes, usual);
  ap_arena_chunk *chunk = calloc(1, sizeof *chunk + (size_t)capacity);
  if (!chunk)
    return NULL;
  chunk->capacity = capacity;
  chunk->older = arena->newest;
  arena->newest = chunk;
  return chunk;
}

void *ap_arena_array(ap_arena *arena, int64_t count, size_t item_size) {
  int64_t bytes;
  if (count < 0 || !ap_checked_mul(count, (int64_t)item_size, &bytes) || bytes > INT64_MAX / 2)
    return NULL;
  bytes = ap_round_up(bytes, alignof(max_align_t));
  ap_arena_chunk *chunk = arena->newest;
  if (!chunk || chunk->capacity - chunk->used < bytes)
    chunk = add_chunk(arena, bytes);
  if (!chunk)
    return NULL;
  chunk->used += bytes;
  return chunk->bytes + chunk->used - bytes;
}

void *ap_arena_copy(ap_arena *arena, const void *items, int64_t count, size_t item_size) {
  void *copy = ap_arena_array(arena, count, item_size);
  if (copy && count > 0)
    memcpy(copy, items, (size_t)count * item_size);
  return copy;
}

char *ap_arena_string(ap_arena *arena, const char *text, size_t length) {
  char *copy = ap_arena_array(arena, (int64_t)length + 1, 1);
  if (copy && length > 0)
    memcpy(copy, text, length);
  return copy;
}

char *ap_arena_printf_list(ap_arena *arena, const char *format, va_list arguments) {
  char brief[128];
  va_list again;
  va_copy(again, arguments);
  int length = vsnprintf(brief, sizeof brief, format, arguments);
  char *text = length < 0 ? NULL : ap_arena_array(arena, (int64_t)length + 1, 1);
  if (text && length < (int)sizeof brief)
    memcpy(text, brief, (size_t)length);
  else if (text)
    vsnprintf(text, (size_t)length + 1, format, again);
  va_end(again);
  return text;
}

char *ap_arena_printf(ap_arena *arena, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  char *text = ap_arena_printf_list(arena, format, arguments);
  va_end(arguments);
  return text;
}

void ap_arena_release(ap_arena *arena) {
  while (arena->newest) {
    ap_arena_chunk *older = arena->newest->older;
    free(arena->newest);
    arena->newest = older;
  }
}

bool ap_vec_push(ap_arena *arena, void *items_pointer, int64_t *count, int64_t *capacity,
                 const void *item, size_t item_size) {
  char *items;
  memcpy(&items, items_pointer, sizeof items);
  if (*count == *capacity) {
    int64_t larger = ap_max(4, 2 * *count);
    char *moved = ap_arena_array(arena, larger, item_size);
    if (!moved)
      return false;
    if (*count > 0)
      memcpy(moved, items, (size_t)*count * item_size);
    items = moved;
    memcpy(items_pointer, &items, sizeof items);
    *capacity = larger;
  }
  memcpy(items + (size_t)(*count)++ * item_size, item, item_size);
  return true;
}
