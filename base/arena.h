/* Memory that is released all at once, and vectors that grow inside it. */
#ifndef AP_BASE_ARENA_H
#define AP_BASE_ARENA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* Starts as {0}. */
typedef struct ap_arena {
  struct ap_arena_chunk *newest;
} ap_arena;

/* Zeroed memory for `count` items, aligned for any type; valid for a count of 0 too. NULL if memory
 * ran out, or if the count is negative or overflows. */
void *ap_arena_array(ap_arena *arena, int64_t count, size_t item_size);
void *ap_arena_copy(ap_arena *arena, const void *items, int64_t count, size_t item_size);
/* A terminated copy of `length` bytes. */
char *ap_arena_string(ap_arena *arena, const char *text, size_t length);
AP_PRINTF(2, 3) char *ap_arena_printf(ap_arena *arena, const char *format, ...);
AP_PRINTF(2, 0) char *ap_arena_printf_list(ap_arena *arena, const char *format, va_list arguments);
/* Leaves the arena empty and usable. */
void ap_arena_release(ap_arena *arena);

/* Points `pointer` at `count` new items, or returns AP_NO_MEMORY from the calling function. */
#define AP_TRY_NEW(arena, pointer, count, err)                                                     \
  do {                                                                                             \
    (pointer) = ap_arena_array((arena), (count), sizeof(__typeof__(*(pointer))));                  \
    if (!(pointer))                                                                                \
      return ap_out_of_memory(err);                                                                \
  } while (0)

/* Starts as {0}. Growing moves the items. */
#define AP_VEC(type)                                                                               \
  struct {                                                                                         \
    __typeof__(type) *items;                                                                       \
    int64_t count, capacity;                                                                       \
  }

/* Appends an item; false if memory ran out. */
#define AP_PUSH(arena, vec, ...)                                                                   \
  __extension__({                                                                                  \
    __typeof__(*(vec)->items) ap_pushed = (__VA_ARGS__);                                           \
    ap_vec_push((arena), &(vec)->items, &(vec)->count, &(vec)->capacity, &ap_pushed,               \
                sizeof(__typeof__(ap_pushed)));                                                    \
  })

#define AP_TRY_PUSH(arena, vec, err, ...)                                                          \
  do {                                                                                             \
    if (!AP_PUSH((arena), (vec), __VA_ARGS__))                                                     \
      return ap_out_of_memory(err);                                                                \
  } while (0)

bool ap_vec_push(ap_arena *arena, void *items_pointer, int64_t *count, int64_t *capacity,
                 const void *item, size_t item_size);

#endif
