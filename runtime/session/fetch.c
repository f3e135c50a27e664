/* Puts a whole tensor together from the ranks' blocks, and reduces what is pending on the way. */
#include <inttypes.h>
#include <stdlib.h>

#include "runtime/host/elements.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"

static bool is_first_on(const ap_mesh *mesh, int64_t position, ap_axis_set axes) {
  return ap_mesh_index(mesh, position, ap_axes_of(axes)) == 0;
}

void ap_session_assemble(ap_session *session, const ap_type *type, void *whole) {
  const ap_layout *layout = &type->layout;
  const ap_mesh *mesh = layout->mesh;
  ap_axes pending = ap_axes_of(layout->pending);
  int64_t parts = ap_mesh_parts(mesh, pending);
  ap_region target = {whole, ap_whole_box(type)};
  for (int64_t position = 0; position < mesh->size; position++) {
    int64_t rank = ap_mesh_rank(mesh, position);
    ap_region block = {.data = session->blocks[rank]};
    ap_type_block(type, rank, &block.box);
    if (ap_box_elements(&block.box) == 0 ||
        !is_first_on(mesh, position, ap_layout_copy_axes(layout) | layout->pending))
      continue;
    for (int64_t i = 0; i < parts; i++)
      session->addends[i] =
          session->blocks[ap_mesh_rank(mesh, ap_mesh_move(mesh, position, pending, i))];
    if (parts > 1)
      ap_reduce_runs(&(ap_run_reduction){.dtype = type->dtype,
                                         .reduction = layout->reduction,
                                         .count = ap_box_elements(&block.box),
                                         .num_sources = parts,
                                         .sources = session->addends,
                                         .num_targets = 1,
                                         .targets = &session->blocks[rank]});
    ap_copy copy = ap_copy_between(type->dtype, &block.box, &block, &target);
    if (copy.source != copy.target)
      ap_host_copy(&copy);
  }
}

int64_t ap_fetched_bytes(const ap_type *type, int64_t rank) {
  const ap_mesh *mesh = type->layout.mesh;
  ap_box box;
  if (!ap_type_block(type, rank, &box) ||
      !is_first_on(mesh, ap_mesh_position(mesh, rank), ap_layout_copy_axes(&type->layout)))
    return 0;
  return ap_box_elements(&box) * ap_dtype_bytes(type->dtype);
}

typedef struct order {
  int64_t tensor;
  ap_region target; /* the whole tensor, or a slice of its first dim */
} order;

/* What the order takes of a rank's block: a box, and the bytes of the block that hold it. */
static ap_range ordered_part(const ap_type *type, int64_t rank, const order *o, ap_box *box) {
  int64_t bytes = ap_fetched_bytes(type, rank);
  ap_type_block(type, rank, box);
  if (bytes == 0 || type->rank == 0)
    return (ap_range){0, bytes};
  ap_range held = box->dims[0], wanted = o->target.box.dims[0];
  int64_t first = ap_max(held.offset, wanted.offset), row_bytes = bytes / held.extent;
  int64_t end = ap_min(held.offset + held.extent, wanted.offset + wanted.extent);
  box->dims[0] = (ap_range){first, ap_max(end - first, 0)};
  return end > first ? (ap_range){(first - held.offset) * row_bytes, (end - first) * row_bytes}
                     : (ap_range){0, 0};
}

static ap_status read_part(ap_session *session, ap_executor *executor, const order *o,
                           int64_t holder, ap_range part, char *host, ap_error *err) {
  if (holder != executor->rank)
    return ap_processes_receive_block(session, executor, holder, host, part.extent, err);
  char *block = ap_bound_region(executor, session->plan->first_copies[o->tensor]).data;
  return executor->device->table->read(executor->device, host, block + part.offset, part.extent,
                                       err);
}

/* A piece at a time, so that a fetch takes little more memory than its target. */
static ap_status scatter_block(ap_session *session, ap_executor *executor, const order *o,
                               int64_t holder, char *piece, ap_error *err) {
  const ap_type *type = ap_tensor_type(session->plan, o->tensor);
  ap_box box;
  ap_range all = ordered_part(type, holder, o, &box);
  int64_t item = ap_dtype_bytes(type->dtype), run = ap_run_length(type, &box);
  int64_t start = ap_global_index(type, &o->target.box, 0);
  for (int64_t at = 0; at < all.extent; at += AP_PIECE_BYTES) {
    ap_range part = {all.offset + at, ap_min(AP_PIECE_BYTES, all.extent - at)};
    AP_TRY(read_part(session, executor, o, holder, part, piece, err));
    for (int64_t i = at / item, end = (at + part.extent) / item, count; i < end; i += count) {
      count = ap_min(run - i % run, end - i);
      memcpy((char *)o->target.data + (ap_global_index(type, &box, i) - start) * item,
             piece + (i * item - at), (size_t)(count * item));
    }
  }
  return AP_OK;
}

/* Under a launcher, rank 0 takes every other rank's block too. */
static ap_status read_blocks(ap_session *session, ap_executor *executor, void *context,
                             ap_error *err) {
  const order *o = context;
  int64_t own = executor->rank;
  const ap_type *type = ap_tensor_type(session->plan, o->tensor);
  ap_box box;
  if (session->first_rank > 0) {
    char *block = ap_bound_region(executor, session->plan->first_copies[o->tensor]).data;
    ap_range part = ordered_part(type, own, o, &box);
    return part.extent ? ap_processes_send_block(executor, block + part.offset, part.extent, err)
                       : AP_OK;
  }
  int64_t end = session->launcher ? session->plan->world_size : own + 1;
  for (int64_t holder = own; holder < end; holder++) {
    ap_range part = ordered_part(type, holder, o, &box);
    if (part.extent == 0)
      continue;
    char *host = type->layout.pending ? NULL : ap_region_run(type->dtype, &o->target, &box);
    bool scatters = !host && !type->layout.pending;
    if (!host)
      host = session->blocks[holder] =
          malloc((size_t)(scatters ? ap_min(part.extent, AP_PIECE_BYTES) : part.extent));
    if (!host)
      return ap_out_of_memory(err);
    AP_TRY(scatters ? scatter_block(session, executor, o, holder, host, err)
                    : read_part(session, executor, o, holder, part, host, err));
  }
  return AP_OK;
}

ap_status ap_session_check_fetchable(const ap_session *session, int64_t tensor, ap_error *err) {
  const ap_binding *binding = ap_tensor_binding(session->plan, tensor);
  if (ap_role_is_held(binding->role) || session->has_results == session->hosted)
    return AP_OK;
  return ap_fail(err, AP_INVALID,
                 session->hosted->has_run
                     ? "'%s' has no value: since its step, the session has run, added or dropped "
                       "another plan, or loaded a checkpoint"
                     : "'%s' has no value before the first step",
                 binding->name);
}

static ap_status fetch_order(ap_session *session, order o, ap_error *err) {
  const ap_plan *plan = session->plan;
  AP_TRY(ap_session_check_fetchable(session, o.tensor, err));
  if (!o.target.data && ap_box_elements(&o.target.box) > 0 && session->first_rank == 0)
    return ap_fail(err, AP_INVALID, "there is nowhere to put '%s'",
                   ap_tensor_binding(plan, o.tensor)->name);
  const ap_type *type = ap_tensor_type(plan, o.tensor);
  memset(session->blocks, 0, (size_t)plan->world_size * sizeof *session->blocks);
  ap_status status = ap_session_each_rank(session, read_blocks, &o, err);
  if (status == AP_OK && session->first_rank == 0 && type->layout.pending)
    ap_session_assemble(session, type, o.target.data);
  for (int64_t rank = 0; rank < plan->world_size; rank++)
    free(session->blocks[rank]);
  return status;
}

ap_status ap_session_fetch(ap_session *session, int64_t tensor, void *data, int64_t bytes,
                           ap_error *err) {
  AP_TAKE_TURN(session, err);
  AP_TRY(ap_session_check_tensor(session, tensor, &bytes, err));
  ap_box whole = ap_whole_box(ap_tensor_type(session->plan, tensor));
  return fetch_order(session, (order){tensor, {data, whole}}, err);
}

ap_status ap_session_fetch_slice(ap_session *session, int64_t tensor, int64_t first, int64_t count,
                                 void *data, ap_error *err) {
  AP_TAKE_TURN(session, err);
  AP_TRY(ap_session_check_tensor(session, tensor, NULL, err));
  const ap_type *type = ap_tensor_type(session->plan, tensor);
  const char *name = ap_tensor_binding(session->plan, tensor)->name;
  if (type->layout.pending)
    return ap_fail(err, AP_INVALID, "'%s' is a pending reduction, which is fetched whole", name);
  if (type->rank == 0 || first < 0 || count < 0 || count > type->shape[0] - first)
    return ap_fail(err, AP_INVALID, "'%s' has no %" PRId64 " rows from row %" PRId64, name, count,
                   first);
  ap_box slice = ap_whole_box(type);
  slice.dims[0] = (ap_range){first, count};
  return fetch_order(session, (order){tensor, {data, slice}}, err);
}

ap_status ap_session_fetch_everywhere(ap_session *session, int64_t tensor, void *data,
                                      int64_t bytes, ap_error *err) {
  AP_TAKE_TURN(session, err);
  AP_TRY(ap_session_fetch(session, tensor, data, bytes, err));
  return ap_session_broadcast(session, data, bytes, err);
}
