#include "base/map.h"

#include <string.h>

#include "base/hash.h"

/* The value follows the entry, and the key follows the value. */
typedef struct ap_map_entry {
  uint64_t hash;
  size_t key_size;
  const char *key;
  int64_t value[];
} ap_map_entry;

/* Most keys are one address. Both steps can be undone, so unequal words have unequal hashes. */
static inline uint64_t hash_of(const void *key, size_t key_size) {
  uint64_t word;
  if (key_size != sizeof word)
    return ap_hash(key, key_size);
  memcpy(&word, key, sizeof word);
  word *= UINT64_C(0x9E3779B97F4A7C15);
  return word ^ word >> 32;
}

static inline ap_map_entry **slot_of(const ap_map *map, uint64_t hash, const void *key,
                                     size_t key_size) {
  for (uint64_t probe = hash;; probe++) {
    ap_map_entry **slot = &map->slots[probe & (uint64_t)(map->capacity - 1)];
    const ap_map_entry *entry = *slot;
    if (!entry || (entry->hash == hash && entry->key_size == key_size &&
                   (key_size == sizeof hash || memcmp(entry->key, key, key_size) == 0)))
      return slot;
  }
}

static bool grow(ap_map *map, ap_arena *arena) {
  ap_map larger = {.count = map->count, .capacity = map->capacity ? 4 * map->capacity : 16};
  larger.slots = ap_arena_array(arena, larger.capacity, sizeof(ap_map_entry *));
  if (!larger.slots)
    return false;
  for (int64_t i = 0; i < map->capacity; i++) {
    ap_map_entry *entry = map->slots[i];
    if (entry)
      *slot_of(&larger, entry->hash, entry->key, entry->key_size) = entry;
  }
  *map = larger;
  return true;
}

void *ap_map_find(const ap_map *map, const void *key, size_t key_size) {
  ap_map_entry *entry = map->count ? *slot_of(map, hash_of(key, key_size), key, key_size) : NULL;
  return entry ? entry->value : NULL;
}

void *ap_map_insert(ap_map *map, ap_arena *arena, const void *key, size_t key_size,
                    size_t value_size, bool *out_added) {
  if (2 * map->count >= map->capacity && !grow(map, arena))
    return NULL;
  uint64_t hash = hash_of(key, key_size);
  ap_map_entry **slot = slot_of(map, hash, key, key_size);
  if (out_added)
    *out_added = !*slot;
  if (!*slot) {
    ap_map_entry *entry = ap_arena_array(arena, 1, sizeof *entry + value_size + key_size);
    if (!entry)
      return NULL;
    entry->hash = hash;
    entry->key_size = key_size;
    entry->key = memcpy((char *)entry->value + value_size, key, key_size);
    *slot = entry;
    map->count++;
  }
  return (*slot)->value;
}
