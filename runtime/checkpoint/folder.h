/* The folder of a checkpoint. It may hold other files: only those with our names are touched.
 *
 * A file is written as a draft and renamed once it is on the disk. Renaming the index is the one
 * moment at which the checkpoint changes. */
#ifndef AP_RUNTIME_CHECKPOINT_FOLDER_H
#define AP_RUNTIME_CHECKPOINT_FOLDER_H

#include "runtime/checkpoint/index.h"
#include "runtime/io/file.h"

#define AP_INDEX_NAME "autopar-index.json"
#define AP_INDEX_DRAFT_NAME "autopar-index.draft"
ap_phrase ap_shard_draft_name(int64_t rank);

#define AP_SHARING_ADVICE "all ranks must share the folder"

ap_path ap_path_in(const char *folder, const char *name);

/* Keeps other runs from saving, and if `exclusive` from loading too, until the caller closes
 * `*out_lock`, which is -1 on failure. A file system without locks gives no such protection. */
AP_NODISCARD ap_status ap_folder_lock(const char *folder, bool exclusive, double patience_seconds,
                                      ap_error *err, int *out_lock);

AP_NODISCARD ap_status ap_folder_rename(const char *folder, const char *from, const char *to,
                                        ap_error *err);

bool ap_folder_lacks_index(const char *folder);
/* Whether the path ends in a name that checkpoints use. The file need not exist. */
bool ap_is_checkpoint_file(const char *path);

/* What `*out_index` points to is in `arena`. */
AP_NODISCARD ap_status ap_folder_read_index(const char *folder, ap_arena *arena, ap_error *err,
                                            ap_checkpoint_index *out_index);

/* Removes drafts, and the shards that the folder's index does not list. Needs the exclusive lock.
 * What it cannot remove is left for the next save. */
void ap_folder_sweep(const char *folder);

#endif
