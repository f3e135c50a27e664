#include "runtime/device/cache_pruning.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* Another machine that shares the folder may not see our lock, so its fresh files are spared. */
enum { KEY_DIGITS = 32, ABANDONED_SECONDS = 24 * 60 * 60 };

typedef struct entry {
  const char *name;
  double last_use;
  int64_t bytes;
} entry;

static int latest_first(const void *left, const void *right) {
  const entry *a = left, *b = right;
  return (a->last_use < b->last_use) - (a->last_use > b->last_use);
}

static bool is_entry(const char *name) {
  const char *suffix = name + strspn(name, "0123456789abcdef");
  return suffix - name == KEY_DIGITS &&
         (strcmp(suffix, ".so") == 0 || strcmp(suffix, ".cubin") == 0);
}

static void remove_if_abandoned(const ap_kernel_cache *cache, const char *name,
                                const struct stat *info) {
  const char *prefix = S_ISDIR(info->st_mode) ? ".autopar-build-" : ".autopar-";
  if (strncmp(name, prefix, strlen(prefix)) != 0 || time(NULL) - info->st_mtime < ABANDONED_SECONDS)
    return;
  ap_path path;
  snprintf(path.text, sizeof path.text, "%s/%.100s", cache->folder, name);
  if (S_ISDIR(info->st_mode))
    ap_kernel_cache_remove_workspace(path.text);
  else
    unlink(path.text);
}

void ap_kernel_cache_prune(const ap_kernel_cache *cache) {
  DIR *listing = opendir(cache->folder);
  if (!listing)
    return;
  ap_arena arena = {0};
  AP_VEC(entry) entries = {0};
  for (const struct dirent *item; (item = readdir(listing));) {
    struct stat info;
    if (fstatat(cache->descriptor, item->d_name, &info, AT_SYMLINK_NOFOLLOW) != 0)
      continue;
    remove_if_abandoned(cache, item->d_name, &info);
    if (!is_entry(item->d_name))
      continue;
    entry found = {ap_arena_string(&arena, item->d_name, strlen(item->d_name)),
                   (double)info.st_mtim.tv_sec + 1e-9 * (double)info.st_mtim.tv_nsec, info.st_size};
    if (!found.name || !AP_PUSH(&arena, &entries, found))
      break;
  }
  closedir(listing);
  if (entries.count > 0)
    qsort(entries.items, (size_t)entries.count, sizeof(entry), latest_first);
  for (int64_t i = 0, total = 0; i < entries.count; i++) {
    total += entries.items[i].bytes;
    if (total > cache->most_bytes)
      unlinkat(cache->descriptor, entries.items[i].name, 0);
  }
  ap_arena_release(&arena);
}
