/* Ranks that are threads of one process read each other's buffers directly.
 *
 * In a collective the members post their calls and meet; each then does its own share, and they
 * meet again before any buffer may change. An all-reduce's share is one slice, reduced once and
 * stored to every member, so all get the same bits; a broadcast is shared likewise. In an exchange
 * a sender offers its messages, and waits until their receivers have copied them. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "runtime/host/bell.h"
#include "runtime/host/elements.h"
#include "runtime/host/machine.h"
#include "runtime/transport/transport.h"

enum {
  MOST_THREADS = 4096,
  CACHE_LINE_BYTES = 64,
  TILE_BYTES = 16 << 10,
  MOST_CACHED_BYTES = 6 << 20
};

typedef struct group {
  _Atomic int64_t arrived, meetings;
  ap_bell bell;
} group;

/* A rank is in one exchange at a time, so a pair needs one offer each way. */
typedef struct offer {
  _Atomic int64_t num_left; /* the receiver owns the offer while this is not 0 */
  const ap_message *next;   /* in the sender's list, at or before the next one for this receiver */
} offer;

typedef struct thread_endpoint {
  ap_endpoint base;
  struct thread_fabric *fabric;
  int64_t rank;
  ap_bell bell;
  group *_Atomic awaited_group; /* for naming the member that is absent */
  int64_t num_posted;
  const ap_collective *posted;
  offer *inbox;         /* by sender */
  int64_t *num_sends;   /* by receiver, while an exchange is being offered */
  int64_t *awaited;     /* by sender, during an exchange: the index of its first open message */
  const void **sources; /* by member, during a collective; as is `targets` */
  void **targets;
} thread_endpoint;

typedef struct thread_fabric {
  ap_fabric base;
  ap_arena arena;
  ap_fabric_config config;
  bool spin;
  atomic_bool aborted;
  thread_endpoint *endpoints;
  AP_VEC(group *) groups; /* by grouping, then by the position of the group's first member */
} thread_fabric;

/* A rank's place in one of the groupings. */
typedef struct seat {
  thread_endpoint *self;
  const ap_grouping *grouping;
  group *group;
  int64_t position, index, size;
} seat;

static thread_endpoint *member_of(const seat *s, int64_t index) {
  const ap_mesh *mesh = s->grouping->mesh;
  int64_t position = ap_mesh_move(mesh, s->position, s->grouping->axes, index);
  return &s->self->fabric->endpoints[ap_mesh_rank(mesh, position)];
}

static ap_status fail_as_aborted(ap_error *err) {
  return ap_fail(err, AP_FAILED, "stopped, because another rank failed");
}

/* Waits for the bell or a tick. False once the wait has lasted longer than the timeout. */
static bool await_ring(const thread_fabric *fabric, ap_bell *bell, uint32_t peeked,
                       ap_patience *patience) {
  double timeout = fabric->config.timeout_seconds;
  double tick = fmin(AP_PATIENCE_TICK_SECONDS, timeout - patience->spent);
  return ap_bell_wait(bell, peeked, fabric->spin, patience->last_look + tick) ||
         ap_patience_spent(patience) < timeout;
}

static ap_status fail_for_absence(const seat *s, ap_error *err) {
  ap_wait_place place = {
      .call = ap_step_name(s->self->posted->kind), .grouping = s->grouping, .rank = s->self->rank};
  ap_status status = ap_fail_as_late(&place, s->self->fabric->config.timeout_seconds, err);
  int64_t absent = 0;
  while (absent < s->size && member_of(s, absent)->awaited_group == s->group)
    absent++;
  ap_error late = *err;
  return absent == s->size ? status
                           : ap_fail(err, status, "%s, waiting for rank %" PRId64, late.message,
                                     member_of(s, absent)->rank);
}

static ap_status meet(const seat *s, ap_error *err) {
  thread_fabric *fabric = s->self->fabric;
  group *g = s->group;
  int64_t meeting = g->meetings;
  if (++g->arrived == s->size) {
    g->arrived = 0;
    g->meetings++;
    ap_bell_ring(&g->bell);
    return AP_OK;
  }
  atomic_store_explicit(&s->self->awaited_group, g, memory_order_relaxed);
  for (ap_patience patience = ap_patience_start();;) {
    uint32_t peeked = ap_bell_peek(&g->bell);
    if (g->meetings != meeting)
      break;
    if (fabric->aborted)
      return fail_as_aborted(err);
    if (!await_ring(fabric, &g->bell, peeked, &patience))
      return fail_for_absence(s, err);
  }
  atomic_store_explicit(&s->self->awaited_group, NULL, memory_order_relaxed);
  return AP_OK;
}

static ap_status collect_buffers(const seat *s, int64_t segment, ap_error *err) {
  const ap_collective *call = &s->self->posted[segment];
  for (int64_t i = 0; i < s->size; i++) {
    const thread_endpoint *member = member_of(s, i);
    if (member->num_posted != s->self->num_posted)
      return ap_fail(err, AP_FAILED,
                     "the %s of %" PRId64 " segments meets rank %" PRId64 "'s call of %" PRId64,
                     ap_step_name(call->kind), s->self->num_posted, member->rank,
                     member->num_posted);
    const ap_collective *theirs = &member->posted[segment];
    if (theirs->kind != call->kind || theirs->count != call->count || theirs->dtype != call->dtype)
      return ap_fail(err, AP_FAILED,
                     "the %s of %" PRId64 " elements meets rank %" PRId64 "'s %s of %" PRId64,
                     ap_step_name(call->kind), call->count, member->rank,
                     ap_step_name(theirs->kind), theirs->count);
    s->self->sources[i] = theirs->source;
    s->self->targets[i] = theirs->target;
  }
  return AP_OK;
}

/* `total_bytes` is all that the rank writes in this call. */
static void copy_bytes(void *target, const void *source, int64_t bytes, int64_t total_bytes) {
  if (total_bytes > MOST_CACHED_BYTES)
    ap_copy_past_cache(target, source, bytes);
  else
    ap_copy_from_afar(target, source, bytes);
}

/* The rank reads one slice of the root's source once, and stores it to every member. */
static void broadcast_share(const seat *s, const char *source, int64_t bytes) {
  ap_range tiles = ap_cut_range(ap_ceil_div(bytes, TILE_BYTES), s->size, s->index);
  for (int64_t tile = tiles.offset; tile < tiles.offset + tiles.extent; tile++) {
    int64_t at = tile * TILE_BYTES;
    for (int64_t i = 0; i < s->size; i++)
      copy_bytes((char *)s->self->targets[i] + at, source + at, ap_min(TILE_BYTES, bytes - at),
                 bytes);
  }
}

static void do_share(const seat *s, const ap_collective *call) {
  const thread_endpoint *self = s->self;
  int64_t item = ap_dtype_bytes(call->dtype), bytes = call->count * item;
  ap_run_reduction job = {.dtype = call->dtype,
                          .reduction = call->reduction,
                          .count = call->count,
                          .num_sources = s->size,
                          .source_offset = s->index * call->count,
                          .sources = self->sources,
                          .num_targets = 1,
                          .targets = &call->target};
  switch (call->kind) {
  case AP_STEP_ALL_REDUCE: {
    int64_t line = CACHE_LINE_BYTES / item;
    ap_range lines = ap_cut_range(ap_ceil_div(call->count, line), s->size, s->index);
    job.source_offset = job.target_offset = lines.offset * line;
    job.count = ap_min(lines.extent * line, call->count - job.source_offset);
    job.num_targets = s->size;
    job.targets = self->targets;
    ap_reduce_runs(&job);
    break;
  }
  case AP_STEP_REDUCE_SCATTER:
    ap_reduce_runs(&job);
    break;
  case AP_STEP_BROADCAST:
    broadcast_share(s, self->sources[call->root], bytes);
    break;
  default: {
    int64_t offset = call->kind == AP_STEP_ALL_TO_ALL ? s->index * bytes : 0;
    /* The rank's own run goes first, while it is still in the cache. */
    for (int64_t turn = 0; turn < s->size; turn++) {
      int64_t i = (s->index + turn) % s->size;
      copy_bytes((char *)call->target + i * bytes, (const char *)self->sources[i] + offset, bytes,
                 s->size * bytes);
    }
  }
  }
}

static ap_status collective(ap_endpoint *base, ap_stream stream, int64_t num_segments,
                            const ap_collective *segments, ap_error *err) {
  (void)stream;
  thread_endpoint *self = (thread_endpoint *)base;
  thread_fabric *fabric = self->fabric;
  if (fabric->aborted)
    return fail_as_aborted(err);
  const ap_grouping *grouping = &fabric->config.groupings[segments->grouping];
  const ap_mesh *mesh = grouping->mesh;
  int64_t position = ap_mesh_position(mesh, self->rank);
  seat s = {.self = self,
            .grouping = grouping,
            .group = &fabric->groups.items[segments->grouping]
                                          [ap_mesh_move(mesh, position, grouping->axes, 0)],
            .position = position,
            .index = ap_mesh_index(mesh, position, grouping->axes),
            .size = ap_mesh_parts(mesh, grouping->axes)};
  self->num_posted = num_segments;
  self->posted = segments;
  AP_TRY(meet(&s, err));
  for (int64_t i = 0; i < num_segments; i++) {
    AP_TRY(collect_buffers(&s, i, err));
    do_share(&s, &segments[i]);
  }
  return meet(&s, err);
}

static void post_messages(thread_endpoint *self, int64_t num_messages, const ap_message *messages) {
  for (int64_t i = num_messages - 1; i >= 0; i--)
    if (messages[i].is_send)
      self->num_sends[messages[i].peer]++;
    else
      self->awaited[messages[i].peer] = i;
  for (const ap_message *message = messages; message < messages + num_messages; message++) {
    thread_endpoint *peer = &self->fabric->endpoints[message->peer];
    if (!message->is_send || self->num_sends[peer->rank] == 0)
      continue;
    peer->inbox[self->rank].next = message;
    peer->inbox[self->rank].num_left = self->num_sends[peer->rank];
    self->num_sends[peer->rank] = 0;
    ap_bell_ring(&peer->bell);
  }
}

/* Takes the next message of an offer that has one. */
static ap_status take(thread_endpoint *self, const ap_message *message, ap_error *err) {
  offer *offered = &self->inbox[message->peer];
  const ap_message *sent = offered->next;
  while (!sent->is_send || sent->peer != self->rank)
    sent++;
  if (sent->bytes != message->bytes)
    return ap_fail(err, AP_FAILED,
                   "an exchange expects %" PRId64 " bytes from rank %" PRId64
                   ", which sends %" PRId64,
                   message->bytes, message->peer, sent->bytes);
  copy_bytes(message->data, sent->data, sent->bytes, sent->bytes);
  offered->next = sent + 1;
  if (--offered->num_left == 0)
    ap_bell_ring(&self->fabric->endpoints[message->peer].bell);
  return AP_OK;
}

/* Moves a message on if it can, and says whether it is finished. */
static ap_status advance(thread_endpoint *self, int64_t num_messages, const ap_message *messages,
                         int64_t index, ap_error *err, bool *out_finished) {
  int64_t peer = messages[index].peer, *awaited = &self->awaited[peer];
  if (messages[index].is_send) {
    *out_finished = self->fabric->endpoints[peer].inbox[self->rank].num_left == 0;
    return AP_OK;
  }
  if (*awaited == index && self->inbox[peer].num_left > 0) {
    AP_TRY(take(self, &messages[index], err));
    do
      ++*awaited;
    while (*awaited < num_messages &&
           (messages[*awaited].is_send || messages[*awaited].peer != peer));
  }
  *out_finished = *awaited > index;
  return AP_OK;
}

static ap_status exchange(ap_endpoint *base, ap_stream stream, int64_t num_messages,
                          const ap_message *messages, ap_error *err) {
  (void)stream;
  thread_endpoint *self = (thread_endpoint *)base;
  thread_fabric *fabric = self->fabric;
  if (fabric->aborted)
    return fail_as_aborted(err);
  post_messages(self, num_messages, messages);
  for (ap_patience patience = ap_patience_start();;) {
    uint32_t peeked = ap_bell_peek(&self->bell);
    const ap_message *open = NULL;
    for (int64_t i = 0; i < num_messages; i++) {
      bool finished;
      AP_TRY(advance(self, num_messages, messages, i, err, &finished));
      open = finished ? open : &messages[i];
    }
    if (!open)
      return AP_OK;
    if (fabric->aborted)
      return fail_as_aborted(err);
    if (!await_ring(fabric, &self->bell, peeked, &patience)) {
      ap_wait_place place = ap_place_of_message(open);
      return ap_fail_as_late(&place, fabric->config.timeout_seconds, err);
    }
  }
}

/* The memory of these ranks is the host's, and their calls are over when they return. */
static ap_status drain(ap_endpoint *endpoint, ap_error *err) {
  (void)endpoint, (void)err;
  return AP_OK;
}

/* Endpoints belong to the fabric, since peers may ring them until it closes. */
static bool close_endpoint(ap_endpoint *endpoint) {
  (void)endpoint;
  return true;
}

static const ap_endpoint_table endpoint_table = {.close = close_endpoint,
                                                 .collective = collective,
                                                 .exchange = exchange,
                                                 .join_groups = drain,
                                                 .drain = drain};

static void close_fabric(ap_fabric *base) {
  ap_arena_release(&((thread_fabric *)base)->arena);
  free(base);
}

static ap_status connect_rank(ap_fabric *base, int64_t rank, ap_device *device, ap_error *err,
                              ap_endpoint **out_endpoint) {
  (void)device, (void)err;
  *out_endpoint = &((thread_fabric *)base)->endpoints[rank].base;
  return AP_OK;
}

static void abort_fabric(ap_fabric *base, const ap_error *reason) {
  (void)reason;
  thread_fabric *fabric = (thread_fabric *)base;
  if (atomic_exchange(&fabric->aborted, true))
    return;
  for (int64_t rank = 0; rank < fabric->config.world_size; rank++)
    ap_bell_ring(&fabric->endpoints[rank].bell);
  for (int64_t i = 0; i < fabric->config.num_groupings; i++)
    for (int64_t position = 0; position < fabric->config.groupings[i].mesh->size; position++)
      ap_bell_ring(&fabric->groups.items[i][position].bell);
}

static ap_status extend(ap_fabric *base, int64_t num_groupings, const ap_grouping *groupings,
                        ap_error *err) {
  thread_fabric *fabric = (thread_fabric *)base;
  while (fabric->groups.count < num_groupings) {
    group *added;
    AP_TRY_NEW(&fabric->arena, added, groupings[fabric->groups.count].mesh->size, err);
    AP_TRY_PUSH(&fabric->arena, &fabric->groups, err, added);
  }
  fabric->config.num_groupings = num_groupings;
  fabric->config.groupings = groupings;
  return AP_OK;
}

static const ap_fabric_table fabric_table = {
    .close = close_fabric, .connect = connect_rank, .extend = extend, .abort = abort_fabric};

static ap_status furnish(thread_fabric *fabric, ap_error *err) {
  ap_arena *arena = &fabric->arena;
  int64_t world = fabric->config.world_size;
  AP_TRY(extend(&fabric->base, fabric->config.num_groupings, fabric->config.groupings, err));
  AP_TRY_NEW(arena, fabric->endpoints, world, err);
  for (int64_t rank = 0; rank < world; rank++) {
    thread_endpoint *endpoint = &fabric->endpoints[rank];
    endpoint->base.table = &endpoint_table;
    endpoint->fabric = fabric;
    endpoint->rank = rank;
    AP_TRY_NEW(arena, endpoint->inbox, world, err);
    AP_TRY_NEW(arena, endpoint->num_sends, world, err);
    AP_TRY_NEW(arena, endpoint->awaited, world, err);
    AP_TRY_NEW(arena, endpoint->sources, world, err);
    AP_TRY_NEW(arena, endpoint->targets, world, err);
  }
  return AP_OK;
}

ap_status ap_thread_fabric_open(const ap_fabric_config *config, ap_error *err,
                                ap_fabric **out_fabric) {
  *out_fabric = NULL;
  if (config->world_size > MOST_THREADS)
    return ap_fail(err, AP_UNAVAILABLE,
                   "the plan has %" PRId64 " ranks, over the limit of %d in one process",
                   config->world_size, MOST_THREADS);
  thread_fabric *fabric = calloc(1, sizeof *fabric);
  if (!fabric)
    return ap_out_of_memory(err);
  fabric->base.table = &fabric_table;
  fabric->config = *config;
  fabric->spin = config->world_size <= ap_machine_cores();
  ap_status status = furnish(fabric, err);
  if (status == AP_OK)
    *out_fabric = &fabric->base;
  else
    close_fabric(&fabric->base);
  return status;
}
