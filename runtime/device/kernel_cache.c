#include "runtime/device/kernel_cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/checked.h"
#include "runtime/device/cache_pruning.h"
#include "runtime/io/file.h"

static const int64_t largest_entry_bytes = INT64_C(1) << 31;
enum { DEFAULT_MEGABYTES = 1000, LOCK_PATIENCE_SECONDS = 20 };

static const char *variable(const char *name) {
  const char *value = getenv(name);
  return value && *value ? value : NULL;
}

/* Why the folder cannot be the cache, or NULL once it is. */
static const char *adopt(ap_kernel_cache *cache, const char *parent, const char *child) {
  if (snprintf(cache->folder, sizeof cache->folder, "%s%s", parent, child) >=
      (int)sizeof cache->folder)
    return "its name is too long";
  if (ap_folder_make(cache->folder, 0700, &(ap_error){""}) != AP_OK)
    return "it is not a folder and cannot be made one";
  /* The real path stays this folder if a link changes, and no compiler takes it for a flag. */
  char real[PATH_MAX];
  struct stat info;
  struct statvfs volume;
  if (!realpath(cache->folder, real) || stat(real, &info) != 0 || !S_ISDIR(info.st_mode))
    return "it is not a folder and cannot be made one";
  if (strlen(real) >= sizeof cache->folder)
    return "its name is too long";
  memcpy(cache->folder, real, strlen(real) + 1);
  if (info.st_uid != geteuid() || info.st_mode & (S_IWGRP | S_IWOTH))
    return "it holds code, so it must be yours and writable by no one else";
  if (access(cache->folder, W_OK | X_OK) != 0)
    return "it is not writable";
  if (statvfs(cache->folder, &volume) == 0 && volume.f_flag & ST_NOEXEC)
    return "its file system does not allow code to run";
  return NULL;
}

static ap_status choose_folder(ap_error *err, ap_kernel_cache *out_cache) {
  const char *chosen = variable("AUTOPAR_CACHE_DIR");
  if (chosen) {
    const char *fault = adopt(out_cache, chosen, "");
    return fault ? ap_fail(err, AP_IO, "AUTOPAR_CACHE_DIR=%s: %s", chosen, fault) : AP_OK;
  }
  const char *caches = variable("XDG_CACHE_HOME"), *home = variable("HOME");
  if ((caches && !adopt(out_cache, caches, "/autopar")) ||
      (home && !adopt(out_cache, home, "/.cache/autopar")))
    return AP_OK;

  const char *temporaries = variable("TMPDIR");
  snprintf(out_cache->folder, sizeof out_cache->folder, "%s/autopar-XXXXXX",
           temporaries ? temporaries : "/tmp");
  if (!mkdtemp(out_cache->folder))
    return ap_fail(err, AP_IO, "cannot make a folder for kernels (%s); set AUTOPAR_CACHE_DIR",
                   strerror(errno));
  out_cache->is_temporary = true;
  return AP_OK;
}

static ap_status read_size(ap_error *err, int64_t *out_bytes) {
  const char *given = variable("AUTOPAR_CACHE_MB");
  char *end = NULL;
  int64_t megabytes = given ? strtoll(given, &end, 10) : DEFAULT_MEGABYTES;
  if ((end && *end) || megabytes < 0 || !ap_checked_mul(megabytes, 1000000, out_bytes))
    return ap_fail(err, AP_INVALID, "AUTOPAR_CACHE_MB=%.100s: expected a whole number, 0 or more",
                   given);
  return AP_OK;
}

ap_status ap_kernel_cache_open(ap_error *err, ap_kernel_cache *out_cache) {
  *out_cache = (ap_kernel_cache){.descriptor = -1};
  AP_TRY(read_size(err, &out_cache->most_bytes));
  AP_TRY(choose_folder(err, out_cache));
  out_cache->descriptor = open(out_cache->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (out_cache->descriptor >= 0)
    ap_file_lock(out_cache->descriptor, LOCK_SH, LOCK_PATIENCE_SECONDS);
  return AP_OK;
}

void ap_kernel_cache_close(ap_kernel_cache *cache) {
  if (cache->is_temporary)
    ap_kernel_cache_remove_workspace(cache->folder);
  cache->is_temporary = false;
  if (cache->descriptor < 0)
    return;
  if (cache->has_grown && ap_file_lock(cache->descriptor, LOCK_EX, 0))
    ap_kernel_cache_prune(cache);
  /* A child that another thread has just forked shares the descriptor, so closing is not enough. */
  flock(cache->descriptor, LOCK_UN);
  close(cache->descriptor);
  cache->descriptor = -1;
}

ap_path ap_kernel_cache_path(const ap_kernel_cache *cache, ap_digest key, const char *suffix) {
  ap_path path;
  snprintf(path.text, sizeof path.text, "%s/%016" PRIx64 "%016" PRIx64 ".%.64s", cache->folder,
           key.high, key.low, suffix);
  return path;
}

bool ap_kernel_cache_read(const ap_kernel_cache *cache, ap_digest key, const char *suffix,
                          ap_text *out_bytes) {
  ap_error ignored;
  ap_path path = ap_kernel_cache_path(cache, key, suffix);
  if (ap_file_read(path.text, largest_entry_bytes, &ignored, out_bytes) != AP_OK)
    return false;
  if (out_bytes->length >= sizeof(ap_digest)) {
    out_bytes->length -= sizeof(ap_digest);
    ap_digest checksum = ap_digest_of(out_bytes->data, out_bytes->length);
    if (memcmp(&checksum, out_bytes->data + out_bytes->length, sizeof checksum) == 0) {
      out_bytes->data[out_bytes->length] = '\0';
      utimensat(AT_FDCWD, path.text, NULL, 0);
      return true;
    }
  }
  ap_text_release(out_bytes);
  return false;
}

ap_status ap_kernel_cache_write(ap_kernel_cache *cache, ap_digest key, const char *suffix,
                                const void *bytes, size_t size, ap_error *err) {
  ap_path path = ap_kernel_cache_path(cache, key, suffix);
  ap_digest checksum = ap_digest_of(bytes, size);
  ap_file_writer writer;
  AP_TRY(ap_file_begin(path.text, err, &writer));
  cache->has_grown = true;
  fchmod(fileno(writer.stream), 0600);
  ap_file_append(&writer, bytes, size);
  ap_file_append(&writer, &checksum, sizeof checksum);
  return ap_file_commit(&writer, false, err);
}

static ap_path claim_path(const ap_kernel_cache *cache, ap_digest key) {
  ap_path path;
  snprintf(path.text, sizeof path.text, "%s/.autopar-claim-%016" PRIx64, cache->folder, key.low);
  return path;
}

bool ap_kernel_cache_claim(const ap_kernel_cache *cache, ap_digest key, bool waits,
                           int *out_claim) {
  *out_claim = open(claim_path(cache, key).text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (*out_claim < 0 || ap_file_lock(*out_claim, LOCK_EX, waits ? LOCK_PATIENCE_SECONDS : 0) ||
      waits)
    return true;
  close(*out_claim);
  return false;
}

void ap_kernel_cache_unclaim(const ap_kernel_cache *cache, ap_digest key, int claim) {
  if (claim < 0)
    return;
  unlink(claim_path(cache, key).text);
  flock(claim, LOCK_UN);
  close(claim);
}

ap_status ap_kernel_cache_make_workspace(const ap_kernel_cache *cache, ap_error *err,
                                         ap_path *out_folder) {
  snprintf(out_folder->text, sizeof out_folder->text, "%s/.autopar-build-XXXXXX", cache->folder);
  if (!mkdtemp(out_folder->text))
    return ap_fail(err, AP_IO, "%s: cannot make a folder in it: %s", cache->folder,
                   strerror(errno));
  return AP_OK;
}

void ap_kernel_cache_remove_workspace(const char *folder) {
  DIR *listing = opendir(folder);
  if (!listing)
    return;
  int descriptor = dirfd(listing);
  for (const struct dirent *entry; descriptor >= 0 && (entry = readdir(listing));)
    unlinkat(descriptor, entry->d_name, 0);
  closedir(listing);
  rmdir(folder);
}
