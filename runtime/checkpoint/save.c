/* Saving. Each rank writes a shard of the blocks that fall to it. Once all are on the disk, rank 0
 * replaces the index, and only then removes the shards of the previous one. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/hash.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/ownership.h"
#include "runtime/io/safetensors.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"

enum { CHUNK_BYTES = 1 << 20 };

/* What falls to one rank. */
typedef struct duty {
  AP_VEC(int64_t) bindings;
  int64_t bytes;
} duty;

typedef struct save {
  const char *folder;
  ap_save_options options; /* a rehearsal writes drafts with no tensors, and no index */
  ap_arena arena;
  ap_checkpoint_index index;
  duty *duties; /* by rank */
  int lock;
  bool may_sweep;
} save;

/* Of the ranks that hold copies of the block at `position`, the one with the least to write. */
static int64_t choose_writer(const save *s, const ap_layout *layout, int64_t position) {
  const ap_mesh *mesh = layout->mesh;
  ap_axes copies = ap_axes_of(ap_layout_copy_axes(layout));
  int64_t writer = ap_mesh_rank(mesh, position);
  for (int64_t i = 1, count = ap_mesh_parts(mesh, copies); i < count; i++) {
    int64_t holder = ap_mesh_rank(mesh, ap_mesh_move(mesh, position, copies, i));
    if (s->duties[holder].bytes < s->duties[writer].bytes)
      writer = holder;
  }
  return writer;
}

static ap_status assign_tensor(save *s, const ap_plan *plan, int64_t tensor, ap_error *err) {
  const ap_binding *binding = ap_tensor_binding(plan, tensor);
  const ap_type *type = ap_tensor_type(plan, tensor);
  const ap_mesh *mesh = type->layout.mesh;
  ap_axes pending = ap_axes_of(type->layout.pending);
  ap_axes copies = ap_axes_of(ap_layout_copy_axes(&type->layout));
  ap_saved_tensor *saved = &s->index.tensors[s->index.num_tensors++];
  *saved =
      (ap_saved_tensor){.name = binding->name,
                        .role = binding->role,
                        .type = ap_type_in(type, &(ap_layout){.reduction = type->layout.reduction}),
                        .addends = ap_mesh_parts(mesh, pending)};
  saved->num_pieces = saved->addends;
  for (int dim = 0; dim < type->rank; dim++) {
    saved->block[dim] = ap_max(ap_type_block_extent(type, dim), 1);
    saved->num_pieces *= ap_saved_blocks(saved, dim);
  }
  AP_TRY_NEW(&s->arena, saved->shards, saved->num_pieces, err);
  for (int64_t position = 0; position < mesh->size; position++) {
    ap_box box;
    ap_type_block(type, ap_mesh_rank(mesh, position), &box);
    if (ap_box_elements(&box) == 0 || ap_mesh_index(mesh, position, copies) > 0)
      continue;
    int64_t writer = choose_writer(s, &type->layout, position);
    saved->shards[ap_saved_piece_at(saved, &box) + ap_mesh_index(mesh, position, pending)] = writer;
    s->duties[writer].bytes += ap_box_elements(&box) * ap_dtype_bytes(type->dtype);
    AP_TRY_PUSH(&s->arena, &s->duties[writer].bindings, err, plan->first_copies[tensor]);
  }
  return AP_OK;
}

static ap_status list_frozen(save *s, const ap_session *session, ap_error *err) {
  AP_TRY_NEW(&s->arena, s->index.frozen, session->plan->num_tensors, err);
  ap_tensor_info info;
  for (int64_t i = 0; ap_plan_tensor(session->plan, i, &info); i++) {
    const ap_held_tensor *held = session->hosted->held[i];
    if (held && held->is_frozen)
      s->index.frozen[s->index.num_frozen++] =
          (ap_frozen_tensor){info.name, info.bytes, held->fingerprint};
  }
  return AP_OK;
}

/* Every process comes to the same answer. */
static ap_status assign(save *s, const ap_session *session, ap_error *err) {
  const ap_plan *plan = session->plan;
  s->index.steps_done = ap_session_steps_done(session);
  s->index.seed = session->config.seed;
  s->index.optimizer = ap_plan_optimizer(plan);
  s->index.num_notes = session->notes.count;
  s->index.notes = session->notes.items;
  s->index.num_shards = plan->world_size;
  AP_TRY_NEW(&s->arena, s->index.shards, plan->world_size, err);
  AP_TRY_NEW(&s->arena, s->index.tensors, plan->num_tensors, err);
  AP_TRY_NEW(&s->arena, s->duties, plan->world_size, err);
  /* Wider elements come first, so that every tensor is aligned in its shard. */
  for (int64_t width = 8; width > 0; width /= 2)
    for (int64_t i = 0; i < plan->num_tensors; i++) {
      const ap_binding *binding = ap_tensor_binding(plan, i);
      bool needs_feeding = binding->role == AP_BINDING_PARAM || binding->role == AP_BINDING_BUFFER;
      if (needs_feeding && !ap_session_is_fed(session, i) && !s->options.is_rehearsal)
        return ap_fail(err, AP_INVALID, "'%s' has not been fed", binding->name);
      if ((needs_feeding || binding->role == AP_BINDING_STATE) &&
          ap_dtype_bytes(ap_tensor_type(plan, i)->dtype) == width)
        AP_TRY(assign_tensor(s, plan, i, err));
    }
  return list_frozen(s, session, err);
}

/* Some file systems report no size at all. */
static ap_status check_room(const save *s, ap_error *err) {
  double needed = 0;
  for (int64_t rank = 0; rank < s->index.num_shards; rank++)
    needed += (double)s->duties[rank].bytes;
  struct statvfs volume;
  if (statvfs(s->folder, &volume) != 0 || volume.f_blocks == 0)
    return AP_OK;
  double room =
      (double)(geteuid() == 0 ? volume.f_bfree : volume.f_bavail) * (double)volume.f_frsize;
  if (room < needed)
    return ap_fail(err, AP_IO,
                   "%s: no space for a checkpoint: it needs %.3g MB, and %.3g MB are free",
                   s->folder, needed / 1e6, room / 1e6);
  return AP_OK;
}

/* The other ranks wait for rank 0 meanwhile, so it gives up before they do. */
static ap_status claim_folder(ap_session *session, ap_executor *executor, void *context,
                              ap_error *err) {
  save *s = context;
  if (executor->rank > 0)
    return AP_OK;
  AP_TRY(ap_folder_make(s->folder, 0777, err));
  AP_TRY(ap_folder_lock(s->folder, true, session->config.timeout_seconds / 2, err, &s->lock));
  if (s->options.way_out)
    AP_TRY(ap_checkpoint_check_ownership(session, s->folder, s->options.way_out, err));
  s->may_sweep = true;
  ap_folder_sweep(s->folder);
  return s->options.is_rehearsal ? check_room(s, err) : AP_OK;
}

typedef struct shard_writer {
  ap_executor *executor;
  const duty *duty;
  ap_arena arena;
  ap_text header;
  ap_hasher *hasher;
  ap_file_writer file;
} shard_writer;

static ap_status make_header(shard_writer *w, ap_error *err) {
  const ap_plan *plan = w->executor->plan;
  ap_tensor_entry *entries;
  AP_TRY_NEW(&w->arena, entries, w->duty->bindings.count, err);
  for (int64_t i = 0; i < w->duty->bindings.count; i++) {
    const ap_binding *binding = &plan->bindings[w->duty->bindings.items[i]];
    ap_box box = ap_bound_region(w->executor, w->duty->bindings.items[i]).box;
    int64_t *shape;
    AP_TRY_NEW(&w->arena, shape, box.rank, err);
    for (int dim = 0; dim < box.rank; dim++)
      shape[dim] = box.dims[dim].extent;
    entries[i] =
        (ap_tensor_entry){binding->name, plan->types[binding->type].dtype, box.rank, shape};
  }
  return ap_tensor_file_header(entries, w->duty->bindings.count, err, &w->header);
}

static void append(shard_writer *w, const void *bytes, size_t size) {
  ap_hasher_add(w->hasher, bytes, size);
  ap_file_append(&w->file, bytes, size);
}

static ap_status append_blocks(shard_writer *w, const save *s, ap_error *err) {
  bool needs_finite = s->options.needs_finite || !ap_folder_lacks_index(s->folder);
  const ap_plan *plan = w->executor->plan;
  ap_device *device = w->executor->device;
  char *chunk;
  AP_TRY_NEW(&w->arena, chunk, ap_min(w->duty->bytes, CHUNK_BYTES), err);
  for (int64_t i = 0; i < w->duty->bindings.count; i++) {
    int64_t binding = w->duty->bindings.items[i];
    ap_region block = ap_bound_region(w->executor, binding);
    const ap_binding *bound = &plan->bindings[binding];
    ap_dtype dtype = plan->types[bound->type].dtype;
    int64_t bytes = ap_box_elements(&block.box) * ap_dtype_bytes(dtype);
    for (int64_t at = 0; at < bytes && !w->file.error; at += CHUNK_BYTES) {
      int64_t size = ap_min(bytes - at, CHUNK_BYTES);
      AP_TRY(device->table->read(device, chunk, block.data + at, size, err));
      if (needs_finite)
        AP_TRY(ap_check_elements_finite(bound, dtype, chunk, size, err));
      append(w, chunk, (size_t)size);
    }
  }
  return AP_OK;
}

static ap_status write_shard_with(shard_writer *w, save *s, ap_error *err) {
  int64_t rank = w->executor->rank;
  ap_phrase draft = ap_shard_draft_name(rank);
  ap_path path = ap_path_in(s->folder, draft.text);
  AP_TRY(make_header(w, err));
  /* Rank 0 has done both, unless the ranks do not share the folder, which it finds out next. */
  AP_TRY(ap_folder_make(s->folder, 0777, err));
  unlink(path.text);
  AP_TRY(ap_file_create(path.text, err, &w->file));
  append(w, w->header.data, w->header.length);
  ap_status status = s->options.is_rehearsal ? AP_OK : append_blocks(w, s, err);
  if (status != AP_OK) {
    ap_file_abandon(&w->file);
    return status;
  }
  AP_TRY(ap_file_commit(&w->file, !s->options.is_rehearsal, err));
  ap_shard *shard = &s->index.shards[rank];
  *shard = (ap_shard){(int64_t)w->header.length + w->duty->bytes, ap_hasher_result(w->hasher)};
  return s->options.is_rehearsal ? AP_OK
                                 : ap_folder_rename(s->folder, draft.text,
                                                    ap_shard_name(rank, shard->checksum).text, err);
}

static ap_status write_shard(ap_session *session, ap_executor *executor, void *context,
                             ap_error *err) {
  (void)session;
  save *s = context;
  if (s->duties[executor->rank].bytes == 0)
    return AP_OK;
  shard_writer w = {
      .executor = executor, .duty = &s->duties[executor->rank], .hasher = ap_hasher_create()};
  ap_status status = w.hasher ? write_shard_with(&w, s, err) : ap_out_of_memory(err);
  ap_hasher_destroy(w.hasher);
  ap_text_release(&w.header);
  ap_arena_release(&w.arena);
  return status;
}

/* Each machine may have a folder of its own by this name. */
static ap_status find_shards(const save *s, ap_error *err) {
  for (int64_t rank = 0; rank < s->index.num_shards; rank++) {
    const ap_shard *shard = &s->index.shards[rank];
    ap_phrase name =
        s->options.is_rehearsal ? ap_shard_draft_name(rank) : ap_shard_name(rank, shard->checksum);
    struct stat info;
    if (shard->bytes > 0 && stat(ap_path_in(s->folder, name.text).text, &info) != 0)
      return ap_fail(err, AP_IO,
                     "%s: rank 0 cannot find the file that rank %" PRId64
                     " wrote (%s); " AP_SHARING_ADVICE,
                     s->folder, rank, strerror(errno));
  }
  return AP_OK;
}

/* An index that could not be loaded must not replace one that can. */
static ap_status write_index(save *s, ap_text *text, ap_error *err) {
  ap_checkpoint_index decoded;
  AP_TRY(ap_checkpoint_index_encode(&s->index, err, text));
  AP_TRY(ap_checkpoint_index_decode(text->data, text->length, &s->arena, err, &decoded));
  s->index.checksum = decoded.checksum;
  ap_path path = ap_path_in(s->folder, AP_INDEX_DRAFT_NAME);
  ap_file_writer file;
  AP_TRY(ap_file_create(path.text, err, &file));
  ap_file_append(&file, text->data, text->length);
  return ap_file_commit(&file, !s->options.is_rehearsal, err);
}

static ap_status commit(ap_session *session, ap_executor *executor, void *context, ap_error *err) {
  save *s = context;
  if (executor->rank > 0)
    return AP_OK;
  AP_TRY(ap_folder_sync(s->folder, err));
  AP_TRY(find_shards(s, err));
  ap_text text = {0};
  ap_status status = write_index(s, &text, err);
  ap_text_release(&text);
  if (status != AP_OK || s->options.is_rehearsal)
    return status;
  AP_TRY(ap_folder_rename(s->folder, AP_INDEX_DRAFT_NAME, AP_INDEX_NAME, err));
  AP_TRY(ap_checkpoint_adopt(session, s->folder, s->index.checksum, NULL, err));
  return ap_folder_sync(s->folder, err);
}

static ap_status save_in(save *s, ap_session *session, ap_error *err) {
  if (!s->folder || !*s->folder)
    return ap_fail(err, AP_INVALID, "the checkpoint folder has no name");
  AP_TRY(assign(s, session, err));
  AP_TRY(ap_session_attempt(session, claim_folder, s, err));
  AP_TRY(ap_session_attempt(session, write_shard, s, err));
  AP_TRY(ap_session_share(session, s->index.shards, sizeof(ap_shard), err));
  return ap_session_attempt(session, commit, s, err);
}

ap_status ap_checkpoint_save(ap_session *session, const char *folder, ap_save_options options,
                             ap_error *err) {
  AP_TAKE_TURN(session, err);
  save s = {.folder = folder, .options = options, .lock = -1};
  ap_hosted_plan *in_use = session->hosted;
  AP_TRY(ap_session_use_whole_state(session, err));
  ap_status status = save_in(&s, session, err);
  ap_session_switch(session, in_use);
  if (s.may_sweep)
    ap_folder_sweep(s.folder);
  if (s.lock >= 0)
    close(s.lock);
  ap_arena_release(&s.arena);
  return status;
}

ap_status ap_session_save(ap_session *session, const char *folder, ap_error *err) {
  ap_save_options options = {.way_out = "overwrite=True (in C, ap_session_overwrite())"};
  return ap_checkpoint_save(session, folder, options, err);
}

ap_status ap_session_overwrite(ap_session *session, const char *folder, ap_error *err) {
  return ap_checkpoint_save(session, folder, (ap_save_options){0}, err);
}
