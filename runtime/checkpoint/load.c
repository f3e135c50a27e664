/* Loading. The ranks share the work of checking the shards, and each then cuts its blocks out of
 * the pieces that overlap them. Nothing in the session changes until all is known to be there. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/hash.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/ownership.h"
#include "runtime/host/elements.h"
#include "runtime/io/safetensors.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"

enum { SLAB_BYTES = 2 << 20 };

typedef struct open_shard {
  char *path;
  ap_tensor_file *file;
} open_shard;

struct ap_checkpoint {
  const char *folder;
  bool stays_open;
  int lock;
  ap_arena arena;
  ap_checkpoint_index index;
  open_shard *shards;            /* by the rank that wrote it */
  ap_checkpoint_sources sources; /* of the plan being loaded */
};

/* Ranks that are threads have opened every shard, each its own, before any needs another's. */
static ap_status open_once(ap_checkpoint *c, int64_t shard, ap_error *err) {
  open_shard *s = &c->shards[shard];
  return s->file || c->index.shards[shard].bytes == 0 ? AP_OK
                                                      : ap_tensor_file_open(s->path, err, &s->file);
}

static ap_status check_bytes(int file, const ap_shard *shard, ap_hasher *hasher, ap_error *err) {
  struct stat info;
  if (file < 0 || fstat(file, &info) != 0)
    return ap_fail(err, AP_IO, "cannot open this shard of the checkpoint: %s", strerror(errno));
  if (info.st_size != shard->bytes)
    return ap_fail(err, AP_INVALID,
                   "the checkpoint is damaged: this shard has %" PRId64
                   " bytes, and was saved with %" PRId64,
                   (int64_t)info.st_size, shard->bytes);
  char chunk[1 << 16];
  for (ssize_t got; (got = read(file, chunk, sizeof chunk)) != 0;) {
    if (got > 0)
      ap_hasher_add(hasher, chunk, (size_t)got);
    else if (errno != EINTR)
      return ap_fail(err, AP_IO, "cannot read it: %s", strerror(errno));
  }
  if (ap_hasher_result(hasher) != shard->checksum)
    return ap_fail(err, AP_INVALID,
                   "the checkpoint is damaged: this shard's checksum does not match");
  return AP_OK;
}

/* By reading, not through the mapping, where a bad disk would be a signal. */
static ap_status check_shard(const char *path, const ap_shard *shard, ap_error *err) {
  ap_hasher *hasher = ap_hasher_create();
  if (!hasher)
    return ap_out_of_memory(err);
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  ap_status status = check_bytes(file, shard, hasher, err);
  if (status != AP_OK)
    ap_error_prefix(err, "%s", path);
  if (file >= 0)
    close(file);
  ap_hasher_destroy(hasher);
  return status;
}

static ap_status check_shards(ap_session *session, ap_executor *executor, void *context,
                              ap_error *err) {
  ap_checkpoint *c = context;
  for (int64_t i = executor->rank; i < c->index.num_shards; i += session->plan->world_size) {
    if (c->index.shards[i].bytes > 0)
      AP_TRY(check_shard(c->shards[i].path, &c->index.shards[i], err));
    AP_TRY(open_once(c, i, err));
  }
  return AP_OK;
}

static ap_status find_piece(ap_checkpoint *c, const ap_saved_tensor *saved, int64_t piece,
                            ap_error *err, ap_stored_tensor *out_piece) {
  const open_shard *shard = &c->shards[saved->shards[piece]];
  ap_stored_tensor stored;
  AP_TRY(open_once(c, saved->shards[piece], err));
  AP_TRY(ap_tensor_file_find(shard->file, saved->name, err, &stored));
  *out_piece = stored;
  ap_box box = ap_saved_piece_box(saved, piece);
  bool fits = stored.rank == saved->type.rank &&
              strcmp(stored.dtype, ap_stored_dtype_name(saved->type.dtype)) == 0 &&
              (uintptr_t)stored.data % (uintptr_t)ap_dtype_bytes(saved->type.dtype) == 0;
  for (int dim = 0; fits && dim < stored.rank; dim++)
    fits = stored.shape[dim] == box.dims[dim].extent;
  if (!fits)
    return ap_fail(err, AP_INVALID,
                   "%s: the checkpoint is damaged: '%.200s' is not what the index says",
                   shard->path, saved->name);
  return AP_OK;
}

/* Which of a block's saved addends a rank takes. Under another layout one rank takes them all; the
 * others hold zeros of a sum, and the same value of a max or a min. */
static ap_range addends_for(const ap_saved_tensor *saved, const ap_layout *layout, int64_t rank) {
  ap_axes pending = ap_axes_of(layout->pending);
  int64_t own = ap_mesh_index(layout->mesh, ap_mesh_position(layout->mesh, rank), pending);
  if (ap_mesh_parts(layout->mesh, pending) == saved->addends &&
      layout->reduction == saved->type.layout.reduction)
    return (ap_range){own, 1};
  return (ap_range){0, own > 0 && layout->reduction == AP_SUM ? 0 : saved->addends};
}

/* Moves the start of `part` to that of the next part of `whole`, in row-major order. */
static bool move_past(ap_box *part, const ap_box *whole) {
  for (int dim = part->rank - 1; dim >= 0; dim--) {
    part->dims[dim].offset += part->dims[dim].extent;
    if (part->dims[dim].offset < whole->dims[dim].offset + whole->dims[dim].extent)
      return true;
    part->dims[dim].offset = whole->dims[dim].offset;
  }
  return false;
}

/* Then drops the rows that it read from the process's resident memory. */
static void copy_from_piece(const ap_tensor_file *file, const ap_stored_tensor *stored,
                            const ap_type *type, const ap_box *box, bool reduces,
                            const ap_region *target) {
  ap_box shared = ap_box_intersect(box, &target->box);
  ap_copy copy =
      ap_copy_between(type->dtype, &shared, &(ap_region){(char *)stored->data, *box}, target);
  copy.reduces = reduces;
  copy.reduction = type->layout.reduction;
  ap_host_copy(&copy);
  if (box->rank == 0)
    return;
  int64_t row = ap_box_elements(box) / box->dims[0].extent;
  int64_t first = (shared.dims[0].offset - box->dims[0].offset) * row;
  ap_tensor_file_release(file, stored, first, first + shared.dims[0].extent * row);
}

/* Fills `target`, or with no `target->data` only looks for its pieces. */
static ap_status gather_box(ap_checkpoint *c, const ap_saved_tensor *saved, ap_range addends,
                            const ap_region *target, ap_error *err) {
  ap_box part = target->box;
  do {
    int64_t first = ap_saved_piece_at(saved, &part) + addends.offset;
    ap_box box = ap_saved_piece_box(saved, first);
    part = ap_box_intersect(&box, &target->box);
    for (int64_t piece = first; piece < first + addends.extent; piece++) {
      ap_stored_tensor stored;
      AP_TRY(find_piece(c, saved, piece, err, &stored));
      if (target->data)
        copy_from_piece(c->shards[saved->shards[piece]].file, &stored, &saved->type, &box,
                        piece > first, target);
    }
  } while (move_past(&part, &target->box));
  return AP_OK;
}

/* A few rows at a time pass through the host. State that the checkpoint lacks starts as zeros. */
static ap_status fill_block(ap_checkpoint *c, const ap_saved_tensor *saved, ap_range addends,
                            ap_device *device, const ap_region *block, int64_t bytes,
                            ap_error *err) {
  ap_range rows = block->box.rank > 0 ? block->box.dims[0] : (ap_range){0, 1};
  int64_t row_bytes = bytes / rows.extent;
  int64_t most_rows = ap_min(ap_ceil_div(SLAB_BYTES, row_bytes), rows.extent);
  ap_region slab = {calloc((size_t)most_rows, (size_t)row_bytes), block->box};
  ap_status status = slab.data ? AP_OK : ap_out_of_memory(err);
  for (int64_t row = 0; status == AP_OK && row < rows.extent; row += most_rows) {
    slab.box.dims[0] = (ap_range){rows.offset + row, ap_min(most_rows, rows.extent - row)};
    if (saved)
      status = gather_box(c, saved, addends, &slab, err);
    if (status == AP_OK)
      status = device->table->write(device, block->data + row * row_bytes, slab.data,
                                    slab.box.dims[0].extent * row_bytes, err);
  }
  free(slab.data);
  return status;
}

static ap_status load_binding(ap_checkpoint *c, ap_executor *executor, int64_t binding,
                              const ap_saved_tensor *saved, bool only_looks, ap_error *err) {
  const ap_type *type = &executor->plan->types[executor->plan->bindings[binding].type];
  ap_region block = ap_bound_region(executor, binding);
  if (!block.data)
    return AP_OK;
  ap_range addends = saved ? addends_for(saved, &type->layout, executor->rank) : (ap_range){0};
  if (only_looks)
    return saved ? gather_box(c, saved, addends, &(ap_region){.box = block.box}, err) : AP_OK;
  return fill_block(c, saved, addends, executor->device, &block,
                    ap_box_elements(&block.box) * ap_dtype_bytes(type->dtype), err);
}

static ap_status load_bindings(ap_checkpoint *c, ap_executor *executor, bool only_looks,
                               ap_error *err) {
  const ap_plan *plan = executor->plan;
  for (int64_t i = 0; i < plan->num_tensors; i++)
    if (c->sources.saved[i] || ap_tensor_binding(plan, i)->role == AP_BINDING_STATE)
      for (int64_t copy = plan->first_copies[i]; copy >= 0; copy = plan->next_copies[copy])
        AP_TRY(load_binding(c, executor, copy, c->sources.saved[i], only_looks, err));
  return AP_OK;
}

/* AdamW's bias correction leaves out the skipped steps, which only a plan with --amp counts. */
static ap_status check_skips(ap_checkpoint *c, const ap_plan *plan, ap_error *err) {
  const ap_saved_tensor *skips = NULL;
  for (int64_t i = 0; i < c->index.num_tensors; i++)
    if (strcmp(c->index.tensors[i].name, AP_SKIPPED_STEPS_NAME) == 0)
      skips = &c->index.tensors[i];
  for (int64_t i = 0; i < plan->num_tensors; i++)
    if (c->sources.saved[i] == skips)
      skips = NULL;
  if (!skips || ap_type_elements(&skips->type) != 1 ||
      strcmp(ap_plan_optimizer(plan), "adamw") != 0)
    return AP_OK;
  ap_stored_tensor piece;
  AP_TRY(find_piece(c, skips, 0, err, &piece));
  double count = ap_element_get(skips->type.dtype, piece.data, 0);
  if (count != 0)
    return ap_fail(err, AP_INVALID,
                   "%s: --amp skipped %.0f of the checkpoint's steps, and AdamW can allow for that "
                   "only under --amp",
                   c->folder, count);
  return AP_OK;
}

static ap_status look_for_blocks(ap_session *session, ap_executor *executor, void *context,
                                 ap_error *err) {
  ap_checkpoint *c = context;
  if (executor == session->ranks) {
    AP_TRY(check_skips(c, session->plan, err));
    for (int64_t i = 0; c->stays_open && i < c->index.num_shards; i++)
      AP_TRY(open_once(c, i, err));
  }
  return load_bindings(c, executor, true, err);
}

static ap_status fill_blocks(ap_session *session, ap_executor *executor, void *context,
                             ap_error *err) {
  (void)session;
  return load_bindings(context, executor, false, err);
}

static ap_status feed_noted_buffers(const ap_checkpoint *c, ap_session *session, ap_error *err) {
  ap_tensor_info info;
  for (int64_t i = 0; ap_plan_tensor(session->plan, i, &info); i++)
    if (c->sources.noted[i])
      AP_TRY(ap_session_feed(session, i, c->sources.noted[i], info.bytes, err));
  return AP_OK;
}

static ap_status restore(ap_checkpoint *c, ap_session *session, ap_error *err) {
  AP_TRY(ap_session_attempt(session, look_for_blocks, c, err));
  AP_TRY(ap_session_each_rank(session, fill_blocks, c, err));
  for (int64_t i = 0; i < session->plan->num_tensors; i++)
    if (c->sources.saved[i])
      ap_session_mark_fed(session, i);
  AP_TRY(feed_noted_buffers(c, session, err));
  session->has_results = NULL;
  session->config.seed = c->index.seed;
  session->steps_before = c->index.steps_done;
  session->steps.count = 0;
  ap_session_clear_notes(session);
  for (int64_t i = 0; i < c->index.num_notes; i++)
    AP_TRY(ap_session_add_note(session, c->index.notes[i], err));
  return ap_session_write_bound(session, err);
}

static ap_status match(ap_checkpoint *c, const ap_plan *plan, ap_error *err) {
  ap_status status = ap_checkpoint_match(&c->index, plan, &c->arena, err, &c->sources);
  if (status != AP_OK)
    ap_error_prefix(err, "%s", c->folder);
  return status;
}

/* One of another size is no weight but a table, such as a mask, for another length of the batch. */
static ap_status check_frozen(const ap_checkpoint *c, const ap_session *session, ap_error *err) {
  ap_tensor_info info;
  for (int64_t i = 0; ap_plan_tensor(session->plan, i, &info); i++) {
    const ap_held_tensor *held = session->hosted->held[i];
    for (int64_t j = 0; held && held->is_frozen && j < c->index.num_frozen; j++) {
      const ap_frozen_tensor *saved = &c->index.frozen[j];
      if (strcmp(saved->name, info.name) == 0 && saved->bytes == info.bytes &&
          saved->checksum != held->fingerprint)
        return ap_fail(err, AP_INVALID,
                       "%s: the checkpoint was trained with other values of the frozen '%.200s'; "
                       "give those",
                       c->folder, info.name);
    }
  }
  return AP_OK;
}

/* The other ranks wait for rank 0 meanwhile, so it gives up before they do. */
static ap_status lock_folder(ap_session *session, ap_executor *executor, void *context,
                             ap_error *err) {
  ap_checkpoint *c = context;
  if (executor->rank > 0)
    return AP_OK;
  return ap_folder_lock(c->folder, false, session->config.timeout_seconds / 2, err, &c->lock);
}

static ap_status read_index(ap_session *session, ap_executor *executor, void *context,
                            ap_error *err) {
  ap_checkpoint *c = context;
  if (executor != session->ranks)
    return AP_OK;
  AP_TRY(ap_folder_read_index(c->folder, &c->arena, err, &c->index));
  AP_TRY_NEW(&c->arena, c->shards, c->index.num_shards, err);
  for (int64_t i = 0; i < c->index.num_shards; i++) {
    ap_path path = ap_path_in(c->folder, ap_shard_name(i, c->index.shards[i].checksum).text);
    c->shards[i].path = ap_arena_string(&c->arena, path.text, strlen(path.text));
    if (!c->shards[i].path)
      return ap_out_of_memory(err);
  }
  AP_TRY(match(c, session->plan, err));
  return check_frozen(c, session, err);
}

static ap_status compare_indexes(ap_checkpoint *c, ap_session *session, ap_error *err) {
  uint64_t *checksums;
  AP_TRY_NEW(&c->arena, checksums, session->plan->world_size, err);
  for (int64_t i = 0; i < session->num_ranks; i++)
    checksums[session->first_rank + i] = c->index.checksum;
  AP_TRY(ap_session_share(session, checksums, sizeof *checksums, err));
  for (int64_t rank = 1; rank < session->plan->world_size; rank++)
    if (checksums[rank] != checksums[0])
      return ap_fail(err, AP_INVALID,
                     "%s: ranks 0 and %" PRId64 " find different checkpoints; " AP_SHARING_ADVICE,
                     c->folder, rank);
  return AP_OK;
}

static ap_status load_in(ap_checkpoint *c, ap_session *session, ap_error *err) {
  if (!c->folder || !*c->folder)
    return ap_fail(err, AP_INVALID, "the checkpoint folder has no name");
  AP_TRY(ap_session_attempt(session, lock_folder, c, err));
  AP_TRY(ap_session_attempt(session, read_index, c, err));
  AP_TRY(compare_indexes(c, session, err));
  AP_TRY(ap_session_attempt(session, check_shards, c, err));
  AP_TRY(restore(c, session, err));
  return ap_checkpoint_adopt(session, c->folder, c->index.checksum,
                             ap_checkpoint_left_out(&c->index, session->plan, &c->sources), err);
}

ap_status ap_checkpoint_load(ap_session *session, const char *folder, bool stays_open,
                             ap_error *err, ap_checkpoint **out_checkpoint) {
  ap_checkpoint *c = *out_checkpoint = calloc(1, sizeof *c);
  if (!c)
    return ap_out_of_memory(err);
  *c = (ap_checkpoint){.folder = folder, .stays_open = stays_open, .lock = -1};
  ap_hosted_plan *in_use = session->hosted;
  AP_TRY(ap_session_use_whole_state(session, err));
  ap_status status = load_in(c, session, err);
  ap_session_switch(session, in_use);
  if (c->lock >= 0)
    close(c->lock);
  return status;
}

ap_status ap_checkpoint_reload(ap_checkpoint *checkpoint, ap_session *session, ap_error *err) {
  AP_TRY(match(checkpoint, session->plan, err));
  return restore(checkpoint, session, err);
}

const ap_checkpoint_index *ap_checkpoint_index_of(const ap_checkpoint *checkpoint) {
  return &checkpoint->index;
}

void ap_checkpoint_close(ap_checkpoint *checkpoint) {
  if (!checkpoint)
    return;
  for (int64_t i = 0; checkpoint->shards && i < checkpoint->index.num_shards; i++)
    ap_tensor_file_close(checkpoint->shards[i].file);
  ap_arena_release(&checkpoint->arena);
  free(checkpoint);
}

ap_status ap_session_load(ap_session *session, const char *folder, ap_error *err) {
  AP_TAKE_TURN(session, err);
  ap_checkpoint *checkpoint;
  ap_status status = ap_checkpoint_load(session, folder, false, err, &checkpoint);
  ap_checkpoint_close(checkpoint);
  return status;
}
