#include "runtime/checkpoint/ownership.h"

#include <inttypes.h>
#include <sys/stat.h>

#include "runtime/checkpoint/folder.h"
#include "runtime/session/session.h"

/* A folder may have several names, and a copy of it is someone's backup. */
typedef struct folder_key {
  uint64_t device, inode;
} folder_key;

typedef struct owned {
  uint64_t checksum;
  ap_phrase left_out;
} owned;

static folder_key key_of(const char *folder) {
  struct stat info;
  return stat(folder, &info) == 0 ? (folder_key){info.st_dev, info.st_ino} : (folder_key){0};
}

ap_status ap_checkpoint_adopt(ap_session *session, const char *folder, uint64_t checksum,
                              const char *left_out, ap_error *err) {
  folder_key key = key_of(folder);
  owned *entry =
      ap_map_insert(&session->checkpoints, &session->arena, &key, sizeof key, sizeof *entry, NULL);
  if (!entry)
    return ap_out_of_memory(err);
  *entry = (owned){checksum, ap_name_phrase(left_out ? left_out : "")};
  return AP_OK;
}

static ap_status check_index(const ap_session *session, const char *folder, const char *way_out,
                             ap_arena *arena, ap_error *err) {
  ap_checkpoint_index index;
  ap_error cause;
  if (ap_folder_read_index(folder, arena, &cause, &index) != AP_OK)
    return ap_fail(err, AP_INVALID, "%.600s; to replace it, use %s", cause.message, way_out);
  folder_key key = key_of(folder);
  const owned *entry = session ? ap_map_find(&session->checkpoints, &key, sizeof key) : NULL;
  if (!entry || entry->checksum != index.checksum)
    return ap_fail(err, AP_INVALID,
                   "%s holds a checkpoint of step %" PRId64 ", which this run neither resumed nor "
                   "wrote. Resume it, save to another folder, or replace it with %s",
                   folder, index.steps_done, way_out);
  if (*entry->left_out.text)
    return ap_fail(err, AP_INVALID,
                   "%s: saving here would lose '%s', which this run does not use. Save to another "
                   "folder, or replace the checkpoint with %s",
                   folder, entry->left_out.text, way_out);
  return AP_OK;
}

ap_status ap_checkpoint_check_ownership(const ap_session *session, const char *folder,
                                        const char *way_out, ap_error *err) {
  if (ap_folder_lacks_index(folder))
    return AP_OK;
  ap_arena arena = {0};
  ap_status status = check_index(session, folder, way_out, &arena, err);
  ap_arena_release(&arena);
  return status;
}
