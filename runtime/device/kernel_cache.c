#include "runtime/device/kernel_cache.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "runtime/io/file.h"

static const int64_t largest_entry_bytes = INT64_C(1) << 31;

static const char *variable(const char *name) {
  const char *value = getenv(name);
  return value && *value ? value : NULL;
}

static void make_folders(char *path) {
  for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = '\0';
    mkdir(path, 0700);
    *slash = '/';
  }
  mkdir(path, 0700);
}

/* Why the folder cannot be the cache, or NULL once it is. */
static const char *adopt(ap_kernel_cache *cache, const char *parent, const char *child) {
  if (snprintf(cache->folder, sizeof cache->folder, "%s%s", parent, child) >=
      (int)sizeof cache->folder)
    return "its name is too long";
  make_folders(cache->folder);
  struct stat info;
  struct statvfs volume;
  if (stat(cache->folder, &info) != 0 || !S_ISDIR(info.st_mode))
    return "it is not a folder and cannot be made one";
  if (info.st_uid != geteuid() || info.st_mode & (S_IWGRP | S_IWOTH))
    return "it holds code, so it must be yours and writable by no one else";
  if (access(cache->folder, W_OK | X_OK) != 0)
    return "it is not writable";
  if (statvfs(cache->folder, &volume) == 0 && volume.f_flag & ST_NOEXEC)
    return "its file system does not allow code to run";
  return NULL;
}

ap_status ap_kernel_cache_open(ap_error *err, ap_kernel_cache *out_cache) {
  out_cache->is_temporary = false;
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

void ap_kernel_cache_close(ap_kernel_cache *cache) {
  if (cache->is_temporary)
    ap_kernel_cache_remove_workspace(cache->folder);
  cache->is_temporary = false;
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
      return true;
    }
  }
  ap_text_release(out_bytes);
  return false;
}

ap_status ap_kernel_cache_write(const ap_kernel_cache *cache, ap_digest key, const char *suffix,
                                const void *bytes, size_t size, ap_error *err) {
  ap_path path = ap_kernel_cache_path(cache, key, suffix);
  ap_digest checksum = ap_digest_of(bytes, size);
  ap_file_writer writer;
  AP_TRY(ap_file_begin(path.text, err, &writer));
  fchmod(fileno(writer.stream), 0600);
  ap_file_append(&writer, bytes, size);
  ap_file_append(&writer, &checksum, sizeof checksum);
  return ap_file_commit(&writer, false, err);
}

ap_status ap_kernel_cache_make_workspace(const ap_kernel_cache *cache, ap_error *err,
                                         ap_path *out_folder) {
  snprintf(out_folder->text, sizeof out_folder->text, "%s/build-XXXXXX", cache->folder);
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
