/* Feeds and fetches a whole, dense tensor in the caller's GPU memory.
 *
 * The rank on that GPU copies the blocks, its peers' too. With one rank, nothing waits on the host:
 * the caller's default stream is ordered before and after the copies. What needs the host in any
 * case, such as a pending sum, another process's block or rank 0's weights, passes through it. */
#include <stdlib.h>

#include "base/hash.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"

typedef struct transfer {
  const ap_gpu_tensor *caller;
  int64_t tensor;
  bool feeds;
  char *host; /* NULL unless the tensor passes through it */
  int64_t bytes;
  uint64_t fingerprint;
} transfer;

static ap_status drain(ap_session *session, ap_executor *executor, void *context, ap_error *err) {
  (void)session, (void)context;
  return executor->endpoint->table->drain(executor->endpoint, err);
}

static ap_status copy_block(const transfer *t, ap_device *own, const ap_executor *holder,
                            int64_t binding, ap_error *err) {
  const ap_type *type = &holder->plan->types[holder->plan->bindings[binding].type];
  ap_region block = ap_bound_region(holder, binding), whole = {t->caller->data, ap_whole_box(type)};
  if (!block.data || (!t->feeds && ap_fetched_bytes(type, holder->rank) == 0))
    return AP_OK;
  ap_copy copy = ap_copy_between(type->dtype, &block.box, t->feeds ? &whole : &block,
                                 t->feeds ? &block : &whole);
  return own->table->gpu->copy_between(own, t->feeds ? own : holder->device,
                                       t->feeds ? holder->device : own, &copy, err);
}

static ap_status copy_blocks(const ap_session *session, const transfer *t, ap_device *own,
                             ap_error *err) {
  const ap_plan *plan = session->plan;
  for (int64_t binding = plan->first_copies[t->tensor]; binding >= 0;
       binding = t->feeds ? plan->next_copies[binding] : -1)
    for (int64_t i = 0; i < session->num_ranks; i++)
      AP_TRY(copy_block(t, own, &session->ranks[i], binding, err));
  return AP_OK;
}

static ap_status take_fingerprint(transfer *t, ap_device *device, ap_error *err) {
  enum { PIECE_BYTES = 4 << 20 };
  char *piece = malloc((size_t)ap_min(t->bytes, PIECE_BYTES) + 1);
  ap_hasher *hasher = ap_hasher_create();
  ap_status status = piece && hasher ? AP_OK : ap_out_of_memory(err);
  for (int64_t at = 0; status == AP_OK && at < t->bytes; at += PIECE_BYTES) {
    int64_t bytes = ap_min(t->bytes - at, PIECE_BYTES);
    status = device->table->read(device, piece, t->caller->data + at, bytes, err);
    ap_hasher_add(hasher, piece, status == AP_OK ? (size_t)bytes : 0);
  }
  t->fingerprint = status == AP_OK ? ap_hasher_result(hasher) : 0;
  ap_hasher_destroy(hasher);
  free(piece);
  return status;
}

static ap_status move(ap_session *session, ap_executor *executor, void *context, ap_error *err) {
  transfer *t = context;
  ap_device *device = executor->device;
  if (device != t->caller->device)
    return AP_OK;
  AP_TRY(device->table->gpu->await_caller(device, err));
  if (session->launcher && t->feeds && !t->host)
    AP_TRY(take_fingerprint(t, device, err));
  AP_TRY(!t->host   ? copy_blocks(session, t, device, err)
         : t->feeds ? device->table->read(device, t->host, t->caller->data, t->bytes, err)
                    : device->table->write(device, t->caller->data, t->host, t->bytes, err));
  AP_TRY(device->table->gpu->release_caller(device, err));
  /* The peers' streams know nothing of these copies. */
  return session->num_ranks > 1 ? drain(session, executor, NULL, err) : AP_OK;
}

static bool needs_host(const ap_session *session, const transfer *t) {
  const ap_plan *plan = session->plan;
  const ap_type *first = ap_tensor_type(plan, t->tensor);
  bool needs = t->feeds ? t->caller->may_exceed_one ||
                              (session->launcher &&
                               ap_role_is_state(ap_tensor_binding(plan, t->tensor)->role))
                        : session->launcher &&
                              (session->first_rank > 0 || ap_fetched_bytes(first, 0) != t->bytes);
  for (int64_t copy = plan->first_copies[t->tensor]; copy >= 0; copy = plan->next_copies[copy])
    needs |= plan->types[plan->bindings[copy].type].layout.pending != 0;
  return needs;
}

static ap_status move_through_host(ap_session *session, transfer *t, ap_error *err) {
  if (!t->feeds)
    AP_TRY(ap_session_fetch(session, t->tensor, t->host, t->bytes, err));
  if (t->feeds || session->first_rank == 0)
    AP_TRY(ap_session_each_rank(session, move, t, err));
  return t->feeds ? ap_session_feed(session, t->tensor, t->host, t->bytes, err) : AP_OK;
}

ap_status ap_session_move_gpu_tensor(ap_session *session, int64_t tensor,
                                     const ap_gpu_tensor *caller, bool feeds, ap_error *err) {
  const ap_type *type = ap_tensor_type(session->plan, tensor);
  transfer t = {caller, tensor, feeds, NULL, ap_type_elements(type) * ap_dtype_bytes(type->dtype),
                0};
  AP_TRY(feeds ? ap_session_check_feedable(session, tensor, err)
               : ap_session_check_fetchable(session, tensor, err));
  if (needs_host(session, &t)) {
    t.host = malloc((size_t)t.bytes + 1);
    ap_status status = t.host ? move_through_host(session, &t, err) : ap_out_of_memory(err);
    free(t.host);
    return status;
  }
  if (session->num_ranks > 1)
    AP_TRY(ap_session_each_rank(session, drain, NULL, err));
  AP_TRY(ap_session_each_rank(session, move, &t, err));
  if (!feeds)
    return AP_OK;
  ap_session_mark_fed(session, tensor);
  session->hosted->held[tensor]->fingerprint = t.fingerprint;
  return AP_OK;
}
