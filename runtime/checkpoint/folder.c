#include "runtime/checkpoint/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

ap_phrase ap_shard_draft_name(int64_t rank) {
  ap_phrase name;
  snprintf(name.text, sizeof name.text, "autopar-rank-%" PRId64 ".draft", rank);
  return name;
}

ap_path ap_path_in(const char *folder, const char *name) {
  ap_path path;
  bool has_slash = *folder && folder[strlen(folder) - 1] == '/';
  snprintf(path.text, sizeof path.text, "%s%s%s", folder, has_slash ? "" : "/", name);
  return path;
}

ap_status ap_folder_lock(const char *folder, bool exclusive, double patience_seconds, ap_error *err,
                         int *out_lock) {
  *out_lock = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (*out_lock < 0)
    return ap_fail(err, AP_IO, "%s: cannot open the checkpoint folder: %s", folder,
                   strerror(errno));
  if (ap_file_lock(*out_lock, exclusive ? LOCK_EX : LOCK_SH, patience_seconds))
    return AP_OK;
  close(*out_lock);
  *out_lock = -1;
  return ap_fail(err, AP_IO, "%s: another run has kept the folder locked for %g s", folder,
                 patience_seconds);
}

ap_status ap_folder_rename(const char *folder, const char *from, const char *to, ap_error *err) {
  ap_path target = ap_path_in(folder, to);
  if (rename(ap_path_in(folder, from).text, target.text) != 0)
    return ap_fail(err, AP_IO, "%s: cannot write it: %s", target.text, strerror(errno));
  return AP_OK;
}

bool ap_folder_lacks_index(const char *folder) {
  struct stat info;
  return lstat(ap_path_in(folder, AP_INDEX_NAME).text, &info) != 0 &&
         (errno == ENOENT || errno == ENOTDIR);
}

ap_status ap_folder_read_index(const char *folder, ap_arena *arena, ap_error *err,
                               ap_checkpoint_index *out_index) {
  struct stat info;
  if (ap_folder_lacks_index(folder))
    return ap_fail(err, AP_IO, "%s: there is no checkpoint: %s", folder,
                   stat(folder, &info) != 0 ? "the folder does not exist"
                   : S_ISDIR(info.st_mode)  ? "the folder has no " AP_INDEX_NAME
                                            : "it is a file, and a checkpoint is a folder");
  ap_path path = ap_path_in(folder, AP_INDEX_NAME);
  ap_text text;
  AP_TRY(ap_file_read(path.text, AP_MAX_INDEX_BYTES, err, &text));
  ap_status status = ap_checkpoint_index_decode(text.data, text.length, arena, err, out_index);
  ap_text_release(&text);
  if (status != AP_OK)
    ap_error_prefix(err, "%s", path.text);
  return status;
}

/* A name is ours only if we would spell it just so. With no `index`, every shard may be needed. */
static bool is_leftover(const char *name, const ap_checkpoint_index *index) {
  const char *number = name + strcspn(name, "0123456789");
  char *rest;
  int64_t rank = strtoll(number, &rest, 10);
  uint64_t checksum = strtoull(rest + (*rest != '\0'), NULL, 16);
  if (strcmp(name, ap_shard_name(rank, checksum).text) == 0)
    return index &&
           !(rank >= 0 && rank < index->num_shards && index->shards[rank].checksum == checksum);
  return strcmp(name, ap_shard_draft_name(rank).text) == 0 ||
         strcmp(name, AP_INDEX_DRAFT_NAME) == 0;
}

bool ap_is_checkpoint_file(const char *path) {
  const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
  return strcmp(name, AP_INDEX_NAME) == 0 || fnmatch("autopar-idle-*.safetensors", name, 0) == 0 ||
         is_leftover(name, &(ap_checkpoint_index){0});
}

void ap_folder_sweep(const char *folder) {
  ap_arena arena = {0};
  ap_checkpoint_index index = {0};
  ap_error ignored;
  /* Until the index's name is on the disk, a loss of power could bring the earlier one back. */
  bool is_known = ap_folder_sync(folder, &ignored) == AP_OK &&
                  (ap_folder_lacks_index(folder) ||
                   ap_folder_read_index(folder, &arena, &ignored, &index) == AP_OK);
  DIR *files = opendir(folder);
  if (files) {
    for (const struct dirent *file; (file = readdir(files));)
      if (is_leftover(file->d_name, is_known ? &index : NULL))
        unlink(ap_path_in(folder, file->d_name).text);
    closedir(files);
  }
  ap_arena_release(&arena);
}
