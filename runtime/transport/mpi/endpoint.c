/* Collectives and exchanges as MPI's non-blocking calls, cut into pieces that an int can count.
 *
 * MPI's own reductions serve integers only. For floats MPI may add in any order, knows no bf16, and
 * may drop a NaN from a max. So the addends travel by MPI's all-to-all, each member reduces its
 * share in the group's order, and an all-reduce ends with MPI's all-gather. That moves no more
 * bytes than a ring, and gives the bits of the thread transport on any network. */
#include "runtime/transport/mpi/endpoint.h"

#include "base/checked.h"
#include "runtime/host/elements.h"

enum {
  MOST_STAGED = 32,
  /* Below this much traffic a rank, one gather of all addends beats two rounds. */
  SMALL_BYTES = 32 << 10,
};

/* Addends on their way to the staging space, and what becomes of them. */
typedef struct staged {
  const ap_collective *call;
  const char *slots, *own; /* the other members' addends, by member; and the rank's */
  int64_t bytes;           /* of each */
  char *target;
  int64_t gather_stride; /* not 0 if the members' results are then gathered, this far apart */
} staged;

/* The segments of one collective. Their calls are in flight together, as far as staging allows. */
typedef struct batch {
  ap_mpi_endpoint *self;
  const ap_mpi *mpi;
  const ap_mpi_group *group;
  staged waiting[MOST_STAGED];
  int num_waiting;
  int64_t staged_bytes;
  ap_error *err;
} batch;

/* Keeps the request of a call that returned `result`. */
static ap_status track(ap_mpi_endpoint *self, int result, const ap_mpi_call *call, ap_error *err) {
  AP_TRY(ap_mpi_world_check(self->world, result, err));
  return AP_PUSH(&self->world->arena, &self->in_flight, *call)
             ? AP_OK
             : ap_mpi_world_check(self->world, self->world->mpi.mpi_err_no_mem, err);
}

/* A wait for one call moves them all on. Each that ends renews the timeout. */
static ap_status finish_calls(ap_mpi_endpoint *self, ap_error *err) {
  for (int64_t i = 0; i < self->in_flight.count; i++) {
    ap_mpi_call *call = &self->in_flight.items[i];
    ap_wait_place place = call->message ? ap_place_of_message(call->message) : self->world->place;
    AP_TRY(ap_mpi_world_enter(self->world, place, err));
    AP_TRY(ap_mpi_world_wait(self->world, &call->request, err));
  }
  self->in_flight.count = 0;
  return AP_OK;
}

/* One piece of each member's run, where the runs lie `stride` bytes apart. The stride is part of
 * the type since only there may it exceed an int. MPI keeps a type for the calls that use it. */
static ap_status make_piece_type(const batch *b, int64_t bytes, int64_t stride,
                                 MPI_Datatype *out_type) {
  MPI_Datatype dense = *out_type = NULL;
  int result = b->mpi->MPI_Type_contiguous((int)bytes, b->mpi->mpi_byte, &dense);
  if (result == MPI_SUCCESS) {
    result = b->mpi->MPI_Type_create_resized(dense, 0, stride, out_type);
    b->mpi->MPI_Type_free(&dense);
  }
  if (result == MPI_SUCCESS)
    result = b->mpi->MPI_Type_commit(out_type);
  return ap_mpi_world_check(b->self->world, result, b->err);
}

/* `source` may be MPI_IN_PLACE for an all-gather. */
static ap_status start_spreading(const batch *b, ap_step_kind kind, const void *source,
                                 char *target, int64_t bytes, int64_t stride) {
  MPI_Datatype piece;
  ap_mpi_call call = {0};
  AP_TRY(make_piece_type(b, bytes, stride, &piece));
  int result = (kind == AP_STEP_ALL_GATHER ? b->mpi->MPI_Iallgather : b->mpi->MPI_Ialltoall)(
      source, 1, piece, target, 1, piece, b->group->comm, &call.request);
  b->mpi->MPI_Type_free(&piece);
  return track(b->self, result, &call, b->err);
}

static ap_status reduce_staged(batch *b) {
  const ap_mpi_group *group = b->group;
  AP_TRY(finish_calls(b->self, b->err));
  for (const staged *s = b->waiting; s < b->waiting + b->num_waiting; s++) {
    for (int i = 0; i < group->size; i++)
      b->self->addends[i] = i == group->own ? s->own : s->slots + i * s->bytes;
    ap_reduce_runs(&(ap_run_reduction){.dtype = s->call->dtype,
                                       .reduction = s->call->reduction,
                                       .count = s->bytes / ap_dtype_bytes(s->call->dtype),
                                       .num_sources = group->size,
                                       .sources = b->self->addends,
                                       .num_targets = 1,
                                       .targets = (void *[]){s->target}});
    if (s->gather_stride)
      AP_TRY(start_spreading(b, AP_STEP_ALL_GATHER, b->mpi->mpi_in_place,
                             s->target - group->own * s->gather_stride, s->bytes,
                             s->gather_stride));
  }
  b->num_waiting = 0;
  b->staged_bytes = 0;
  return AP_OK;
}

static ap_status stage(batch *b, staged next, char **out_slots) {
  int64_t bytes = ap_round_up(b->group->size * next.bytes, (int64_t)sizeof(int64_t));
  if (b->num_waiting == MOST_STAGED || b->staged_bytes + bytes > b->self->staging_bytes)
    AP_TRY(reduce_staged(b));
  next.slots = *out_slots = b->self->staging + b->staged_bytes;
  b->waiting[b->num_waiting++] = next;
  b->staged_bytes += bytes;
  return AP_OK;
}

static int64_t staged_piece_bytes(const batch *b) {
  int64_t bytes = ap_min(b->self->piece_bytes, b->self->staging_bytes / b->group->size);
  return bytes - bytes % (int64_t)sizeof(int64_t);
}

/* Member i reduces run i of everyone's source, into `target`. */
static ap_status reduce_shares(batch *b, const ap_collective *call, int64_t share_bytes,
                               char *target, bool gathers) {
  const ap_mpi_group *g = b->group;
  for (int64_t at = 0, most = staged_piece_bytes(b); at < share_bytes; at += most) {
    const char *source = (const char *)call->source + at;
    int64_t bytes = ap_min(most, share_bytes - at);
    char *slots;
    AP_TRY(stage(b,
                 (staged){.call = call,
                          .own = source + g->own * share_bytes,
                          .bytes = bytes,
                          .target = target + at,
                          .gather_stride = gathers ? share_bytes : 0},
                 &slots));
    MPI_Datatype leaving, arriving;
    ap_mpi_call started = {0};
    AP_TRY(make_piece_type(b, bytes, share_bytes, &leaving));
    AP_TRY(make_piece_type(b, bytes, bytes, &arriving));
    int result = b->mpi->MPI_Ialltoallv(source, g->others, g->slots, leaving, slots, g->others,
                                        g->slots, arriving, g->comm, &started.request);
    b->mpi->MPI_Type_free(&leaving);
    b->mpi->MPI_Type_free(&arriving);
    AP_TRY(track(b->self, result, &started, b->err));
  }
  return AP_OK;
}

/* What is too small to share, or is left over from equal shares, every member reduces whole. */
static ap_status all_reduce_floats(batch *b, const ap_collective *call) {
  int64_t item = ap_dtype_bytes(call->dtype), total = call->count * item, size = b->group->size;
  int64_t share = total <= SMALL_BYTES / size ? 0 : call->count / size * item;
  AP_TRY(reduce_shares(b, call, share, (char *)call->target + b->group->own * share, true));
  for (int64_t at = size * share, most = staged_piece_bytes(b); at < total; at += most) {
    const char *own = (const char *)call->source + at;
    int64_t bytes = ap_min(most, total - at);
    char *slots;
    AP_TRY(stage(
        b, (staged){.call = call, .own = own, .bytes = bytes, .target = (char *)call->target + at},
        &slots));
    AP_TRY(start_spreading(b, AP_STEP_ALL_GATHER, own, slots, bytes, bytes));
  }
  return AP_OK;
}

static int start_integer_all_reduce(const batch *b, const ap_collective *call, int64_t at,
                                    int64_t bytes, MPI_Request *out_request) {
  const ap_mpi *mpi = b->mpi;
  bool is_truth = call->dtype == AP_I1;
  MPI_Op ops[] = {[AP_SUM] = is_truth ? mpi->mpi_op_bor : mpi->mpi_op_sum,
                  [AP_MAX] = is_truth ? mpi->mpi_op_bor : mpi->mpi_op_max,
                  [AP_MIN] = is_truth ? mpi->mpi_op_band : mpi->mpi_op_min};
  return mpi->MPI_Iallreduce(call->source == call->target ? mpi->mpi_in_place
                                                          : (const char *)call->source + at,
                             (char *)call->target + at, (int)(bytes / ap_dtype_bytes(call->dtype)),
                             is_truth ? mpi->mpi_uint8_t : mpi->mpi_int64_t, ops[call->reduction],
                             b->group->comm, out_request);
}

static ap_status start_piece(const batch *b, const ap_collective *call, int64_t at, int64_t bytes) {
  char *target = (char *)call->target + at;
  ap_mpi_call started = {0};
  if (call->kind == AP_STEP_ALL_REDUCE)
    return track(b->self, start_integer_all_reduce(b, call, at, bytes, &started.request), &started,
                 b->err);
  if (call->kind != AP_STEP_BROADCAST)
    return start_spreading(b, call->kind, (const char *)call->source + at, target, bytes,
                           call->count * ap_dtype_bytes(call->dtype));
  if (call->source)
    memcpy(target, (const char *)call->source + at, (size_t)bytes);
  return track(b->self,
               b->mpi->MPI_Ibcast(target, (int)bytes, b->mpi->mpi_byte, (int)call->root,
                                  b->group->comm, &started.request),
               &started, b->err);
}

static ap_status start_segment(batch *b, const ap_collective *call) {
  int64_t total = call->count * ap_dtype_bytes(call->dtype), most = b->self->piece_bytes;
  if (call->kind == AP_STEP_REDUCE_SCATTER)
    return reduce_shares(b, call, total, call->target, false);
  if (call->kind == AP_STEP_ALL_REDUCE && ap_dtype_is_float(call->dtype))
    return all_reduce_floats(b, call);
  for (int64_t at = 0; at < total; at += most) {
    /* MPI takes memory for each call in flight. */
    if (at > 0 || b->self->in_flight.count >= MOST_STAGED)
      AP_TRY(finish_calls(b->self, b->err));
    AP_TRY(start_piece(b, call, at, ap_min(most, total - at)));
  }
  return AP_OK;
}

static ap_status collective(ap_endpoint *base, ap_stream stream, int64_t num_segments,
                            const ap_collective *segments, ap_error *err) {
  (void)stream;
  ap_mpi_endpoint *self = (ap_mpi_endpoint *)base;
  batch b = {.self = self,
             .mpi = &self->world->mpi,
             .group = &self->groups.items[segments->grouping],
             .err = err};
  if (!b.group->comm)
    return ap_fail(err, AP_INVALID, "the rank is not in the collective's mesh");
  AP_TRY(
      ap_mpi_world_enter(self->world,
                         (ap_wait_place){.call = ap_step_name(segments->kind),
                                         .grouping = &self->config->groupings[segments->grouping],
                                         .rank = self->world->rank},
                         err));
  for (int64_t i = 0; i < num_segments; i++)
    AP_TRY(start_segment(&b, &segments[i]));
  AP_TRY(reduce_staged(&b));
  AP_TRY(finish_calls(self, err));
  ap_mpi_world_leave(self->world);
  return AP_OK;
}

static ap_status start_message(ap_mpi_endpoint *self, const ap_message *message, ap_error *err) {
  const ap_mpi *mpi = &self->world->mpi;
  AP_TRY(ap_mpi_world_enter(self->world, ap_place_of_message(message), err));
  for (int64_t at = 0; at < message->bytes; at += self->piece_bytes) {
    char *data = (char *)message->data + at;
    int bytes = (int)ap_min(self->piece_bytes, message->bytes - at), peer = (int)message->peer;
    ap_mpi_call call = {.message = message};
    int result = message->is_send
                     ? mpi->MPI_Isend(data, bytes, mpi->mpi_byte, peer, AP_MPI_MESSAGE_TAG,
                                      self->world->comm, &call.request)
                     : mpi->MPI_Irecv(data, bytes, mpi->mpi_byte, peer, AP_MPI_MESSAGE_TAG,
                                      self->world->comm, &call.request);
    AP_TRY(track(self, result, &call, err));
  }
  return AP_OK;
}

/* Receives go first, so that MPI need not buffer what arrives. */
static ap_status exchange(ap_endpoint *base, ap_stream stream, int64_t num_messages,
                          const ap_message *messages, ap_error *err) {
  (void)stream;
  ap_mpi_endpoint *self = (ap_mpi_endpoint *)base;
  for (int sending = 0; sending <= 1; sending++)
    for (int64_t i = 0; i < num_messages; i++)
      if (messages[i].is_send == sending)
        AP_TRY(start_message(self, &messages[i], err));
  AP_TRY(finish_calls(self, err));
  ap_mpi_world_leave(self->world);
  return AP_OK;
}

/* The rank's memory is the host's, and its calls are over when they return. */
static ap_status drain(ap_endpoint *endpoint, ap_error *err) {
  (void)endpoint, (void)err;
  return AP_OK;
}

/* The endpoint belongs to the fabric. */
static bool close_endpoint(ap_endpoint *base) {
  return !((ap_mpi_endpoint *)base)->world->is_stranded;
}

const ap_endpoint_table ap_mpi_endpoint_table = {.close = close_endpoint,
                                                 .collective = collective,
                                                 .exchange = exchange,
                                                 .join_groups = ap_mpi_join_groups,
                                                 .drain = drain};
