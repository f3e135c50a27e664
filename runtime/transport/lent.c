/* Collectives made of the transfers of a framework's ap_transport. As under MPI, each member
 * reduces its share of the addends in the group's order, so the bits are those of threads. */
#include <stdlib.h>

#include "base/checked.h"
#include "runtime/host/elements.h"
#include "runtime/host/machine.h"
#include "runtime/host/team.h"
#include "runtime/transport/transport.h"

enum {
  STAGING_BYTES = 8 << 20,
  LEAST_SLOT_BYTES = 32 << 10,
  SMALL_BYTES = 32 << 10, /* below this, one gather of all addends beats two rounds */
};

/* Addends on their way to the staging space, and what becomes of them. */
typedef struct staged {
  const ap_collective *call;
  const char *slots, *own;
  int64_t bytes;
  char *target;
  int64_t gather_stride; /* not 0 if the members' results are then gathered, this far apart */
} staged;

typedef struct lent {
  ap_fabric fabric;
  ap_endpoint endpoint;
  ap_fabric_config config;
  const ap_transport *transport;
  ap_arena arena;
  /* Its second member makes the calls. On the caller's thread, an interpreter would run its signal
   * handlers inside them, and Ctrl-C would end the session in the middle of a step. */
  ap_team *team;
  ap_wait_place place;
  ap_status status;
  ap_error *err;

  int64_t *members, size, own; /* of the group in use */
  const void **addends;
  char *staging;
  int64_t staging_bytes, staged_bytes;
  AP_VEC(staged) waiting;
  AP_VEC(ap_transfer) transfers;
} lent;

static lent *lent_of(ap_endpoint *endpoint) {
  return (lent *)((char *)endpoint - offsetof(lent, endpoint));
}

static ap_status add(lent *l, int64_t peer, bool is_send, const void *data, int64_t bytes) {
  AP_TRY_PUSH(&l->arena, &l->transfers, l->err,
              ((ap_transfer){peer, is_send, (void *)data, bytes}));
  return AP_OK;
}

static void call_exchange(void *context, int64_t member, int64_t members) {
  (void)members;
  lent *l = context;
  if (member == 1)
    l->status = l->transport->exchange(l->transport->context, l->transfers.count,
                                       l->transfers.items, l->config.timeout_seconds, l->err);
}

static ap_status flush(lent *l) {
  if (l->transfers.count == 0)
    return AP_OK;
  ap_error_set(l->err, "the transport failed");
  ap_team_run(l->team, 2, call_exchange, l);
  l->transfers.count = 0;
  if (l->status != AP_OK)
    ap_error_prefix(l->err, "%s", ap_wait_phrase(&l->place).text);
  return l->status;
}

/* Member i gets the bytes at `source + i * source_stride`, and its own arrive likewise. */
static ap_status swap(lent *l, const char *source, int64_t source_stride, char *target,
                      int64_t target_stride, int64_t bytes) {
  for (int64_t i = 0; i < l->size; i++)
    if (i != l->own) {
      AP_TRY(add(l, l->members[i], false, target + i * target_stride, bytes));
      AP_TRY(add(l, l->members[i], true, source + i * source_stride, bytes));
    }
  return AP_OK;
}

static ap_status reduce_staged(lent *l) {
  AP_TRY(flush(l));
  for (int64_t k = 0; k < l->waiting.count; k++) {
    const staged *s = &l->waiting.items[k];
    for (int64_t i = 0; i < l->size; i++)
      l->addends[i] = i == l->own ? s->own : s->slots + i * s->bytes;
    ap_reduce_runs(&(ap_run_reduction){.dtype = s->call->dtype,
                                       .reduction = s->call->reduction,
                                       .count = s->bytes / ap_dtype_bytes(s->call->dtype),
                                       .num_sources = l->size,
                                       .sources = l->addends,
                                       .num_targets = 1,
                                       .targets = (void *[]){s->target}});
    if (s->gather_stride)
      AP_TRY(
          swap(l, s->target, 0, s->target - l->own * s->gather_stride, s->gather_stride, s->bytes));
  }
  l->waiting.count = l->staged_bytes = 0;
  return AP_OK;
}

/* With a `stride`, member i reduces run i of `source`. Without, all reduce the one run. */
static ap_status reduce(lent *l, staged whole, const char *source, int64_t stride) {
  int64_t most = l->staging_bytes / l->size / 8 * 8;
  for (int64_t at = 0; at < whole.bytes; at += most) {
    staged s = whole;
    s.bytes = ap_min(most, whole.bytes - at);
    if (l->staged_bytes + l->size * s.bytes > l->staging_bytes)
      AP_TRY(reduce_staged(l));
    char *slots = l->staging + l->staged_bytes;
    s.slots = slots;
    s.own = source + l->own * stride + at;
    s.target += at;
    l->staged_bytes += ap_round_up(l->size * s.bytes, 8);
    AP_TRY_PUSH(&l->arena, &l->waiting, l->err, s);
    AP_TRY(swap(l, source + at, stride, slots, s.bytes, s.bytes));
  }
  return AP_OK;
}

static ap_status all_reduce(lent *l, const ap_collective *call, int64_t bytes) {
  const char *source = call->source;
  char *target = call->target;
  int64_t share =
      bytes <= SMALL_BYTES / l->size ? 0 : call->count / l->size * ap_dtype_bytes(call->dtype);
  int64_t shared = share * l->size;
  AP_TRY(reduce(
      l, (staged){call, .bytes = share, .target = target + l->own * share, .gather_stride = share},
      source, share));
  return reduce(l, (staged){call, .bytes = bytes - shared, .target = target + shared},
                source + shared, 0);
}

static ap_status broadcast(lent *l, const ap_collective *call, int64_t bytes) {
  if (call->root != l->own)
    return add(l, l->members[call->root], false, call->target, bytes);
  memcpy(call->target, call->source, (size_t)bytes);
  for (int64_t i = 0; i < l->size; i++)
    if (i != l->own)
      AP_TRY(add(l, l->members[i], true, call->source, bytes));
  return AP_OK;
}

static ap_status start_segment(lent *l, const ap_collective *call) {
  int64_t bytes = call->count * ap_dtype_bytes(call->dtype);
  if (call->kind == AP_STEP_ALL_REDUCE)
    return all_reduce(l, call, bytes);
  if (call->kind == AP_STEP_REDUCE_SCATTER)
    return reduce(l, (staged){call, .bytes = bytes, .target = call->target}, call->source, bytes);
  if (call->kind == AP_STEP_BROADCAST)
    return broadcast(l, call, bytes);
  int64_t stride = call->kind == AP_STEP_ALL_TO_ALL ? bytes : 0;
  memcpy((char *)call->target + l->own * bytes, (const char *)call->source + l->own * stride,
         (size_t)bytes);
  return swap(l, call->source, stride, call->target, bytes, bytes);
}

static ap_status collective(ap_endpoint *endpoint, ap_stream stream, int64_t num_segments,
                            const ap_collective *segments, ap_error *err) {
  (void)stream;
  lent *l = lent_of(endpoint);
  const ap_grouping *grouping = &l->config.groupings[segments->grouping];
  const ap_mesh *mesh = grouping->mesh;
  int64_t position = ap_mesh_position(mesh, l->transport->rank);
  if (position < 0)
    return ap_fail(err, AP_INVALID, "the rank is not in the collective's mesh");
  l->err = err;
  l->place = (ap_wait_place){ap_step_name(segments->kind), grouping, .rank = l->transport->rank};
  l->size = ap_mesh_parts(mesh, grouping->axes);
  l->own = ap_mesh_index(mesh, position, grouping->axes);
  for (int64_t i = 0; i < l->size; i++)
    l->members[i] = ap_mesh_rank(mesh, ap_mesh_move(mesh, position, grouping->axes, i));
  for (int64_t i = 0; i < num_segments; i++)
    AP_TRY(start_segment(l, &segments[i]));
  AP_TRY(reduce_staged(l));
  return flush(l);
}

static ap_status exchange(ap_endpoint *endpoint, ap_stream stream, int64_t num_messages,
                          const ap_message *messages, ap_error *err) {
  (void)stream;
  lent *l = lent_of(endpoint);
  l->err = err;
  l->place =
      num_messages == 1 ? ap_place_of_message(messages) : (ap_wait_place){.call = "an exchange"};
  for (const ap_message *m = messages; m < messages + num_messages; m++)
    AP_TRY(add(l, m->peer, m->is_send, m->data, m->bytes));
  return flush(l);
}

/* Groups need no making, and a call is over when it returns. */
static ap_status do_nothing(ap_endpoint *endpoint, ap_error *err) {
  (void)endpoint, (void)err;
  return AP_OK;
}

static bool close_endpoint(ap_endpoint *endpoint) {
  (void)endpoint;
  return true;
}

static ap_status connect_rank(ap_fabric *fabric, int64_t rank, ap_device *device, ap_error *err,
                              ap_endpoint **out_endpoint) {
  (void)rank, (void)device, (void)err;
  *out_endpoint = &((lent *)fabric)->endpoint;
  return AP_OK;
}

static ap_status extend(ap_fabric *fabric, int64_t num_groupings, const ap_grouping *groupings,
                        ap_error *err) {
  (void)err;
  ((lent *)fabric)->config.num_groupings = num_groupings;
  ((lent *)fabric)->config.groupings = groupings;
  return AP_OK;
}

static void abort_fabric(ap_fabric *fabric, const ap_error *reason) {
  const ap_transport *transport = ((lent *)fabric)->transport;
  if (transport->abort)
    transport->abort(transport->context, reason->message);
}

static void close_fabric(ap_fabric *fabric) {
  lent *l = (lent *)fabric;
  ap_team_stop(l->team);
  ap_arena_release(&l->arena);
  free(l);
}

static ap_status gather_from_world(lent *l, const char *occasion, char *all, int64_t bytes,
                                   ap_error *err) {
  l->err = err;
  l->place = (ap_wait_place){.call = occasion};
  l->size = l->config.world_size;
  l->own = l->transport->rank;
  for (int64_t i = 0; i < l->size; i++)
    l->members[i] = i;
  AP_TRY(swap(l, all + l->own * bytes, 0, all, bytes, bytes));
  return flush(l);
}

static ap_status meet(ap_fabric *fabric, const char *occasion, ap_error *err) {
  lent *l = (lent *)fabric;
  return gather_from_world(l, occasion, l->staging, 1, err);
}

static ap_status join(lent *l, ap_error *err, ap_neighbours *out_neighbours) {
  int64_t world = l->config.world_size;
  ap_roll_entry *all;
  l->staging_bytes = ap_max(STAGING_BYTES, world * LEAST_SLOT_BYTES);
  AP_TRY_NEW(&l->arena, l->staging, l->staging_bytes, err);
  AP_TRY_NEW(&l->arena, l->members, world, err);
  AP_TRY_NEW(&l->arena, l->addends, world, err);
  AP_TRY_NEW(&l->arena, all, world, err);
  AP_TRY(ap_team_start(2, false, err, &l->team));
  all[l->transport->rank] = ap_own_roll_entry(l->config.terms);
  AP_TRY(gather_from_world(l, "the roll call of the processes", (char *)all, sizeof *all, err));
  return ap_read_roll(all, world, l->transport->rank, err, out_neighbours);
}

ap_status ap_lent_fabric_open(const ap_fabric_config *config, ap_error *err,
                              ap_neighbours *out_neighbours, ap_fabric **out_fabric) {
  static const ap_fabric_table fabric_table = {.close = close_fabric,
                                               .connect = connect_rank,
                                               .extend = extend,
                                               .abort = abort_fabric,
                                               .meet = meet};
  static const ap_endpoint_table endpoint_table = {.close = close_endpoint,
                                                   .collective = collective,
                                                   .exchange = exchange,
                                                   .join_groups = do_nothing,
                                                   .drain = do_nothing};
  *out_fabric = NULL;
  lent *l = malloc(sizeof *l);
  if (!l)
    return ap_out_of_memory(err);
  *l = (lent){.fabric = {&fabric_table},
              .endpoint = {&endpoint_table},
              .config = *config,
              .transport = config->launcher->transport};
  ap_status status = join(l, err, out_neighbours);
  if (status == AP_OK)
    *out_fabric = &l->fabric;
  else
    close_fabric(&l->fabric);
  return status;
}
