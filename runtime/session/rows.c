/* Batches of which each process has only its own rows. Where those are the rows that its rank
 * needs, as they are when all give equally many, nothing travels. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"

static const ap_type *batch_type(const ap_plan *plan) {
  for (int64_t i = 0; i < plan->num_bindings; i++)
    if (plan->bindings[i].is_batch && plan->types[plan->bindings[i].type].rank > 0)
      return &plan->types[plan->bindings[i].type];
  return NULL;
}

/* The same axes on another mesh, such as a later stage's, or none. */
static ap_axes axes_on(const ap_mesh *mesh, const ap_mesh *own, ap_axes axes) {
  ap_axes same = 0;
  for (int i = 0; i < ap_axes_count(axes); i++) {
    const char *name = own->axis_names[ap_axes_at(axes, i)];
    int axis = ap_mesh_axis(mesh, name, strlen(name));
    if (axis < 0 || mesh->shape[axis] != own->shape[ap_axes_at(axes, i)])
      return 0;
    same = ap_axes_join(same, ap_axes_one(axis));
  }
  return same;
}

static int64_t data_rank_of(const ap_plan *plan, const ap_type *batch, int64_t rank) {
  for (int64_t i = -1; batch && i < plan->num_meshes; i++) {
    const ap_mesh *mesh = i < 0 ? batch->layout.mesh : &plan->meshes[i];
    ap_axes axes = axes_on(mesh, batch->layout.mesh, batch->layout.dims[0]);
    if (axes && ap_mesh_position(mesh, rank) >= 0)
      return ap_mesh_index(mesh, ap_mesh_position(mesh, rank), axes);
  }
  return 0;
}

int64_t ap_session_data_rank(const ap_session *session) {
  AP_AWAIT_TURN(session);
  return session->launcher
             ? data_rank_of(session->plan, batch_type(session->plan), session->first_rank)
             : 0;
}

int64_t ap_session_data_ranks(const ap_session *session) {
  AP_AWAIT_TURN(session);
  const ap_type *batch = session->launcher ? batch_type(session->plan) : NULL;
  return batch ? ap_mesh_parts(batch->layout.mesh, batch->layout.dims[0]) : 1;
}

/* What a process says of its rows. */
typedef struct claim {
  int64_t first, count;
  uint64_t fingerprint;
  int64_t giver; /* the lowest rank that has the same data rank */
} claim;

typedef struct rows {
  ap_session *session;
  int64_t tensor, row_elements, item;
  const ap_type *type;
  claim *claims; /* by rank */
  const char *data;
  int64_t first; /* the row at which `data` starts */
} rows;

static ap_status describe(ap_session *session, int64_t tensor, const void *data, int64_t count,
                          ap_error *err, rows *r) {
  AP_TRY(ap_session_check_tensor(session, tensor, NULL, err));
  const ap_type *type = ap_tensor_type(session->plan, tensor);
  *r = (rows){.session = session,
              .tensor = tensor,
              .type = type,
              .item = ap_dtype_bytes(type->dtype),
              .data = data,
              .row_elements = 1};
  for (int dim = 1; dim < type->rank; dim++)
    r->row_elements *= type->shape[dim];
  if (type->rank == 0 || count < 0 || count > type->shape[0] ||
      (!data && count * r->row_elements > 0))
    return ap_fail(err, AP_INVALID, "'%s' is %s, and cannot have these %" PRId64 " rows",
                   ap_tensor_binding(session->plan, tensor)->name, ap_shape_phrase(type).text,
                   count);
  r->claims = calloc((size_t)ap_session_processes(session), sizeof *r->claims);
  return r->claims ? AP_OK : ap_out_of_memory(err);
}

static ap_status place_claims(rows *r, int64_t *givers, ap_error *err) {
  const ap_plan *plan = r->session->plan;
  const ap_type *batch = r->session->launcher ? batch_type(plan) : NULL;
  const char *name = ap_tensor_binding(plan, r->tensor)->name;
  int64_t processes = ap_session_processes(r->session), total = 0;
  for (int64_t rank = processes - 1; rank >= 0; rank--)
    givers[data_rank_of(plan, batch, rank)] = rank;
  for (int64_t i = 0; i < ap_session_data_ranks(r->session); i++) {
    r->claims[givers[i]].first = total;
    total += r->claims[givers[i]].count;
  }
  for (int64_t rank = 0; rank < processes; rank++) {
    claim *own = &r->claims[rank];
    own->giver = givers[data_rank_of(plan, batch, rank)];
    const claim *first = &r->claims[own->giver];
    own->first = first->first;
    if (own->count != first->count || own->fingerprint != first->fingerprint)
      return ap_fail(err, AP_INVALID,
                     "'%.200s' differs between rank %" PRId64 " and rank %" PRId64
                     ", which have one data rank, and so must give the same rows",
                     name, rank, own->giver);
  }
  if (total != r->type->shape[0])
    return ap_fail(err, AP_INVALID, "the processes have %" PRId64 " rows of '%.200s', not %" PRId64,
                   total, name, r->type->shape[0]);
  return AP_OK;
}

static ap_status share_claims(rows *r, claim own, ap_error *err) {
  r->claims[r->session->first_rank] = own;
  AP_TRY(ap_session_share(r->session, r->claims, sizeof *r->claims, err));
  int64_t *givers = calloc((size_t)ap_session_processes(r->session), sizeof *givers);
  ap_status status = givers ? place_claims(r, givers, err) : ap_out_of_memory(err);
  free(givers);
  r->first = r->claims[r->session->first_rank].first;
  return status;
}

static bool contains(ap_range outer, ap_range inner) {
  return inner.extent == 0 || (inner.offset >= outer.offset &&
                               inner.offset + inner.extent <= outer.offset + outer.extent);
}

static bool all_have_their_blocks(const rows *r) {
  const ap_plan *plan = r->session->plan;
  for (int64_t copy = plan->first_copies[r->tensor]; copy >= 0; copy = plan->next_copies[copy])
    for (int64_t rank = 0; rank < ap_session_processes(r->session); rank++) {
      ap_box box;
      if (ap_type_block(&plan->types[plan->bindings[copy].type], rank, &box) &&
          !contains((ap_range){r->claims[rank].first, r->claims[rank].count}, box.dims[0]))
        return false;
    }
  return true;
}

static ap_status read_rows(void *context, int64_t first, int64_t count, void *target,
                           ap_error *err) {
  (void)err;
  const rows *r = context;
  memcpy(target, r->data + (first - r->first * r->row_elements) * r->item,
         (size_t)(count * r->item));
  return AP_OK;
}

static ap_status feed(rows *r, ap_error *err) {
  return ap_session_feed_runs(r->session, r->tensor,
                              &(ap_element_source){read_rows, r, .is_common = true}, err);
}

static ap_status feed_from_all(rows *r, char *whole, ap_error *err) {
  int64_t row_bytes = r->row_elements * r->item;
  for (int64_t rank = 0; rank < ap_session_processes(r->session); rank++) {
    const claim *c = &r->claims[rank];
    if (c->giver != rank || c->count == 0)
      continue;
    if (rank == r->session->first_rank)
      memcpy(whole + c->first * row_bytes, r->data, (size_t)(c->count * row_bytes));
    AP_TRY(ap_session_broadcast_from(r->session, rank, whole + c->first * row_bytes,
                                     c->count * row_bytes, err));
  }
  r->data = whole;
  r->first = 0;
  return feed(r, err);
}

static char *room_for_whole(const rows *r) {
  return malloc((size_t)(ap_type_elements(r->type) * r->item) + 1);
}

static ap_status feed_rows(rows *r, int64_t count, ap_error *err) {
  bool has_twins = ap_session_data_ranks(r->session) < ap_session_processes(r->session);
  size_t bytes = (size_t)(count * r->row_elements * r->item);
  AP_TRY(share_claims(
      r, (claim){.count = count, .fingerprint = has_twins && bytes ? ap_hash(r->data, bytes) : 0},
      err));
  if (all_have_their_blocks(r))
    return feed(r, err);
  char *whole = room_for_whole(r);
  ap_status status = whole ? feed_from_all(r, whole, err) : ap_out_of_memory(err);
  free(whole);
  return status;
}

ap_status ap_session_feed_rows(ap_session *session, int64_t tensor, const void *data,
                               int64_t num_rows, ap_error *err) {
  AP_TAKE_TURN(session, err);
  rows r;
  AP_TRY(describe(session, tensor, data, num_rows, err, &r));
  ap_status status = feed_rows(&r, num_rows, err);
  free(r.claims);
  return status;
}

static bool all_have_their_rows(const rows *r) {
  for (int64_t rank = 0; rank < ap_session_processes(r->session); rank++) {
    ap_box box;
    const claim *c = &r->claims[rank];
    if (c->count > 0 && !(ap_type_block(r->type, rank, &box) &&
                          ap_box_elements(&box) == box.dims[0].extent * r->row_elements &&
                          contains(box.dims[0], (ap_range){c->first, c->count})))
      return false;
  }
  return r->session->launcher && !r->type->layout.pending;
}

static ap_status read_own(ap_session *session, ap_executor *executor, void *context,
                          ap_error *err) {
  const rows *r = context;
  ap_region block = ap_bound_region(executor, session->plan->first_copies[r->tensor]);
  int64_t row_bytes = r->row_elements * r->item,
          bytes = r->claims[executor->rank].count * row_bytes;
  if (bytes == 0)
    return AP_OK;
  return executor->device->table->read(
      executor->device, (void *)r->data,
      block.data + (r->first - block.box.dims[0].offset) * row_bytes, bytes, err);
}

static ap_status fetch_rows(rows *r, void *data, int64_t count, ap_error *err) {
  AP_TRY(ap_session_check_fetchable(r->session, r->tensor, err));
  AP_TRY(share_claims(r, (claim){.count = count}, err));
  if (all_have_their_rows(r))
    return ap_session_each_rank(r->session, read_own, r, err);
  int64_t row_bytes = r->row_elements * r->item;
  char *whole = room_for_whole(r);
  if (!whole)
    return ap_out_of_memory(err);
  ap_status status =
      ap_session_fetch_everywhere(r->session, r->tensor, whole, r->type->shape[0] * row_bytes, err);
  if (status == AP_OK && count * row_bytes > 0)
    memcpy(data, whole + r->first * row_bytes, (size_t)(count * row_bytes));
  free(whole);
  return status;
}

ap_status ap_session_fetch_rows(ap_session *session, int64_t tensor, void *data, int64_t num_rows,
                                ap_error *err) {
  AP_TAKE_TURN(session, err);
  rows r;
  AP_TRY(describe(session, tensor, data, num_rows, err, &r));
  ap_status status = fetch_rows(&r, data, num_rows, err);
  free(r.claims);
  return status;
}
