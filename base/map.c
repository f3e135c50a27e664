#include "base/map.h"

#include <stdalign.h>
#include <string.h>

#include "base/checked.h"
#include "base/hash.h"

/* The key lies just before the entry. */
typedef struct entry {
  size_t key_size;
  int64_t value[];
} entry;

/* With the hash at hand, a search or a move touches no entry but the one that it is after. */
typedef struct ap_map_slot {
  uint64_t hash;
  entry *entry;
} ap_map_slot;

/* Most keys are one address. Both steps can be undone, so unequal words have unequal hashes. */
static inline uint64_t hash_of(const void *key, size_t key_size) {
  uint64_t word;
  if (key_size != sizeof word)
    return ap_hash(key, key_size);
  memcpy(&word, key, sizeof word);
  word *= UINT64_C(0x9E3779B97F4A7C15);
  return word ^ word >> 32;
}

static inline ap_map_slot *slot_of(const ap_map *map, uint64_t hash, const void *key,
                                   size_t key_size) {
  for (uint64_t probe = hash;; probe++) {
    ap_map_slot *slot = &map->slots[probe & (uint64_t)(map->capacity - 1)];
    if (!slot->entry ||
        (slot->hash == hash && slot->entry->key_size == key_size &&
         (key_size == sizeof hash || memcmp((char *)slot->entry - key_size, key, key_size) == 0)))
      return slot;
  }
}

static bool grow(ap_map *map, ap_arena *arena) {
  int64_t capacity = map->capacity ? 4 * map->capacity : 16;
  ap_map_slot *slots = ap_arena_array(arena, capacity, sizeof *slots);
  if (!slots)
    return false;
  for (const ap_map_slot *old = map->slots; map->count && old < map->slots + map->capacity; old++) {
    uint64_t probe = old->hash, mask = (uint64_t)capacity - 1;
    if (!old->entry)
      continue;
    while (slots[probe & mask].entry)
      probe++;
    slots[probe & mask] = *old;
  }
  map->slots = slots;
  map->capacity = capacity;
  return true;
}

void *ap_map_find(const ap_map *map, const void *key, size_t key_size) {
  entry *found = map->count ? slot_of(map, hash_of(key, key_size), key, key_size)->entry : NULL;
  return found ? found->value : NULL;
}

void *ap_map_insert(ap_map *map, ap_arena *arena, const void *key, size_t key_size,
                    size_t value_size, bool *out_added) {
  if (4 * map->count >= 3 * map->capacity && !grow(map, arena))
    return NULL;
  uint64_t hash = hash_of(key, key_size);
  ap_map_slot *slot = slot_of(map, hash, key, key_size);
  if (out_added)
    *out_added = !slot->entry;
  if (!slot->entry) {
    size_t key_room = (size_t)ap_round_up((int64_t)key_size, alignof(entry));
    char *bytes = ap_arena_array(arena, 1, key_room + sizeof(entry) + value_size);
    if (!bytes)
      return NULL;
    memcpy(bytes + key_room - key_size, key, key_size);
    *slot = (ap_map_slot){hash, (entry *)(bytes + key_room)};
    slot->entry->key_size = key_size;
    map->count++;
  }
  return slot->entry->value;
}
