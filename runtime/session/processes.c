/* A session under a launcher, where the process hosts one rank. What threads would read from each
 * other's memory goes through the transport instead, by way of some staging space on the device.
 * None of it counts as the step's traffic. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/checked.h"
#include "runtime/plan/format.h"
#include "runtime/session/session.h"

enum { LEAST_GATHERED_BYTES = 256 };

ap_status ap_processes_join(ap_session *session, ap_error *err) {
  const ap_plan *plan = session->plan;
  ap_launcher *launcher;
  AP_TRY_NEW(&session->arena, launcher, 1, err);
  AP_TRY(session->transport.name
             ? ap_launcher_from(&session->transport, plan->target, err, launcher)
             : ap_launcher_detect(err, launcher));
  if (!launcher->name)
    return AP_OK;
  if (launcher->world_size != plan->world_size) {
    ap_error_set(
        err, "%s started %" PRId64 " process%s, and the plan needs %" PRId64 ", one for each rank",
        launcher->name, launcher->world_size, launcher->world_size == 1 ? "" : "es",
        plan->world_size);
    ap_launcher_withdraw(launcher, err);
    return AP_INVALID;
  }
  if (plan->world_size == 1)
    return AP_OK;
  if (launcher->is_torchrun && plan->target == AP_TARGET_CPU)
    return ap_fail(err, AP_INVALID,
                   "under torchrun, CPU ranks reach each other through PyTorch, so only the Python "
                   "package can join. Use mpirun or srun, or no launcher");

  ap_mesh *world;
  AP_TRY_NEW(&session->arena, world, 1, err);
  *world = (ap_mesh){
      .name = "world", .num_axes = 1, .axis_names = {"world"}, .shape = {plan->world_size}};
  AP_TRY(ap_mesh_finish(world, 0, &session->arena, err));
  session->world_grouping = session->groupings.list.count;
  AP_TRY_PUSH(&session->groupings.arena, &session->groupings.list, err,
              (ap_grouping){world, ap_axes_one(0)});
  session->launcher = launcher;
  session->first_rank = launcher->rank;
  session->num_ranks = 1;
  return AP_OK;
}

static ap_status state_terms(const ap_session *session, const ap_plan *plan, ap_error *err,
                             ap_terms *out_terms) {
  ap_text bytes = {0};
  ap_status status = ap_plan_encode(plan, &bytes, err);
  if (status == AP_OK)
    *out_terms = (ap_terms){ap_digest_of(bytes.data, bytes.length), session->config.seed};
  ap_text_release(&bytes);
  return status;
}

static ap_status open_cpu(ap_session *session, const ap_fabric_config *config, ap_error *err) {
  ap_neighbours neighbours;
  AP_TRY((session->launcher->transport ? ap_lent_fabric_open : ap_mpi_fabric_open)(
      config, err, &neighbours, &session->fabric));
  ap_status status = ap_session_open_backend(session, neighbours.on_machine, err);
  if (status != AP_OK) {
    ap_session_abandon(session, err);
    return status;
  }
  ap_cpu_backend_share_cores(session->backend, neighbours.on_cores);
  /* No rank takes its memory while a neighbour is still counting what is free. */
  return session->fabric->table->meet(session->fabric, "the wait for each rank's kernels", err);
}

ap_status ap_processes_open_target(ap_session *session, ap_fabric_config config, ap_error *err) {
  bool on_cpu = session->plan->target == AP_TARGET_CPU;
  config.launcher = session->launcher;
  config.board = &session->board;
  ap_status status = state_terms(session, session->plan, err, &config.terms);
  if (status == AP_OK && !on_cpu)
    status = ap_session_open_backend(session, session->launcher->local_size, err);
  if (status != AP_OK) {
    ap_launcher_withdraw(session->launcher, err);
    return status;
  }
  return on_cpu ? open_cpu(session, &config, err)
                : ap_nccl_fabric_open(&config, err, &session->fabric);
}

static ap_status compare_terms(ap_session *session, const ap_plan *plan, ap_terms *all,
                               ap_error *err) {
  AP_TRY(state_terms(session, plan, err, &all[session->first_rank]));
  AP_TRY(ap_session_share(session, all, sizeof *all, err));
  for (int64_t rank = 1; rank < session->plan->world_size; rank++)
    AP_TRY(ap_terms_check(&all[0], &all[rank], rank, err));
  return AP_OK;
}

ap_status ap_processes_compare_plans(ap_session *session, const ap_plan *plan, ap_error *err) {
  if (!session->launcher)
    return AP_OK;
  ap_terms *all = calloc((size_t)session->plan->world_size, sizeof *all);
  ap_status status = all ? compare_terms(session, plan, all, err) : ap_out_of_memory(err);
  free(all);
  return status;
}

int64_t ap_processes_staging_bytes(const ap_session *session) {
  return ap_max(AP_PIECE_BYTES, (session->plan->world_size + 1) * LEAST_GATHERED_BYTES);
}

static ap_status call_on_world(const ap_session *session, ap_endpoint *endpoint, ap_collective call,
                               ap_error *err) {
  call.grouping = session->world_grouping;
  call.dtype = AP_I1;
  AP_TRY(endpoint->table->collective(endpoint, AP_STREAM_COMMUNICATION, 1, &call, err));
  return endpoint->table->drain(endpoint, err);
}

ap_status ap_processes_gather(ap_session *session, ap_executor *executor, const void *own,
                              int64_t bytes, void *all, ap_error *err) {
  ap_device *device = executor->device;
  int64_t world = session->plan->world_size,
          most = ap_processes_staging_bytes(session) / (world + 1) / 8 * 8;
  for (int64_t at = 0; at < bytes; at += most) {
    int64_t count = ap_min(most, bytes - at);
    char *given = session->members->staging, *gathered = given + count;
    AP_TRY(device->table->write(device, given, (const char *)own + at, count, err));
    AP_TRY(call_on_world(
        session, executor->endpoint,
        (ap_collective){
            .kind = AP_STEP_ALL_GATHER, .count = count, .source = given, .target = gathered},
        err));
    if (count == bytes)
      return device->table->read(device, all, gathered, world * bytes, err);
    for (int64_t rank = 0; rank < world; rank++)
      AP_TRY(device->table->read(device, (char *)all + rank * bytes + at, gathered + rank * count,
                                 count, err));
  }
  return AP_OK;
}

typedef struct host_run {
  char *data;
  int64_t bytes, root;
} host_run;

static ap_status broadcast(ap_session *session, ap_executor *executor, void *context,
                           ap_error *err) {
  enum { HALF = AP_PIECE_BYTES / 2 };
  const host_run *run = context;
  ap_device *device = executor->device;
  char *given = executor->rank == run->root ? session->members->staging : NULL;
  char *received = session->members->staging + HALF;
  for (int64_t at = 0; at < run->bytes; at += HALF) {
    int64_t count = ap_min(HALF, run->bytes - at);
    if (given)
      AP_TRY(device->table->write(device, given, run->data + at, count, err));
    AP_TRY(call_on_world(session, executor->endpoint,
                         (ap_collective){.kind = AP_STEP_BROADCAST,
                                         .count = count,
                                         .root = run->root,
                                         .source = given,
                                         .target = received},
                         err));
    if (!given)
      AP_TRY(device->table->read(device, run->data + at, received, count, err));
  }
  return AP_OK;
}

ap_status ap_session_broadcast_from(ap_session *session, int64_t root, void *data, int64_t bytes,
                                    ap_error *err) {
  return session->launcher
             ? ap_session_each_rank(session, broadcast, &(host_run){data, bytes, root}, err)
             : AP_OK;
}

ap_status ap_session_broadcast(ap_session *session, void *data, int64_t bytes, ap_error *err) {
  return ap_session_broadcast_from(session, 0, data, bytes, err);
}

static ap_status pass_piece(ap_executor *executor, ap_message piece, ap_error *err) {
  ap_endpoint *endpoint = executor->endpoint;
  AP_TRY(endpoint->table->exchange(endpoint, AP_STREAM_COMMUNICATION, 1, &piece, err));
  return endpoint->table->drain(endpoint, err);
}

ap_status ap_processes_send_block(ap_executor *executor, char *block, int64_t bytes,
                                  ap_error *err) {
  for (int64_t at = 0; at < bytes; at += AP_PIECE_BYTES)
    AP_TRY(pass_piece(executor,
                      (ap_message){0, true, block + at, ap_min(AP_PIECE_BYTES, bytes - at)}, err));
  return AP_OK;
}

ap_status ap_processes_receive_block(ap_session *session, ap_executor *executor, int64_t sender,
                                     char *host, int64_t bytes, ap_error *err) {
  ap_device *device = executor->device;
  for (int64_t at = 0; at < bytes; at += AP_PIECE_BYTES) {
    ap_message piece = {sender, false, session->members->staging,
                        ap_min(AP_PIECE_BYTES, bytes - at)};
    AP_TRY(pass_piece(executor, piece, err));
    AP_TRY(device->table->read(device, host + at, piece.data, piece.bytes, err));
  }
  return AP_OK;
}
