/* A hash table from runs of bytes to fixed-size values, inside an arena. */
#ifndef AP_BASE_MAP_H
#define AP_BASE_MAP_H

#include "base/arena.h"

/* Starts as {0}. Values never move. A struct that serves as a key must have no padding. */
typedef struct ap_map {
  struct ap_map_slot *slots;
  int64_t count, capacity;
} ap_map;

/* The key's value, or NULL. */
void *ap_map_find(const ap_map *map, const void *key, size_t key_size);

/* The key's value, zeroed if the key is new. NULL if memory ran out. Copies the key.
 * `out_added` may be NULL. */
void *ap_map_insert(ap_map *map, ap_arena *arena, const void *key, size_t key_size,
                    size_t value_size, bool *out_added);

#endif
