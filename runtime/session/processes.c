/* A session under a launcher, where the process hosts one rank. What threads would read from each
 * other's memory goes through the transport instead, by way of some staging space after the arena.
 * None of it counts as the step's traffic. */
#include <inttypes.h>

#include "base/checked.h"
#include "runtime/session/session.h"

enum { PIECE_BYTES = 4 << 20 };

ap_status ap_processes_join(ap_session *session, ap_error *err) {
  const ap_plan *plan = session->plan;
  ap_launcher *launcher;
  AP_TRY_NEW(&session->arena, launcher, 1, err);
  AP_TRY(ap_launcher_detect(err, launcher));
  if (!launcher->name)
    return AP_OK;
  if (launcher->world_size != plan->world_size)
    return ap_fail(err, AP_INVALID,
                   "%s started %" PRId64 " process%s, and the plan needs %" PRId64
                   ", one for each rank",
                   launcher->name, launcher->world_size, launcher->world_size == 1 ? "" : "es",
                   plan->world_size);
  if (plan->world_size == 1)
    return AP_OK;
  if (plan->target != AP_TARGET_CUDA)
    return ap_fail(err, AP_UNAVAILABLE,
                   "the cpu target has no transport between processes yet; run it without %s, and "
                   "its ranks are threads",
                   launcher->name);

  ap_mesh *world;
  AP_TRY_NEW(&session->arena, world, 1, err);
  *world = (ap_mesh){
      .name = "world", .num_axes = 1, .axis_names = {"world"}, .shape = {plan->world_size}};
  AP_TRY(ap_mesh_finish(world, 0, &session->arena, err));
  session->world_grouping = session->groupings.list.count;
  AP_TRY_PUSH(&session->arena, &session->groupings.list, err, (ap_grouping){world, ap_axes_one(0)});
  session->launcher = launcher;
  session->first_rank = launcher->rank;
  session->num_ranks = 1;
  return AP_OK;
}

static int64_t staging_offset(const ap_plan_program *program) {
  return ap_round_up(program->arena_bytes, AP_BUFFER_ALIGNMENT);
}

static char *staging_of(const ap_executor *executor) {
  return executor->device->arena + staging_offset(executor->program);
}

int64_t ap_processes_arena_bytes(const ap_session *session, const ap_plan_program *program) {
  int64_t outcome_bytes = (session->plan->world_size + 1) * (int64_t)sizeof(ap_rank_outcome), total;
  return ap_checked_add(program->arena_bytes,
                        AP_BUFFER_ALIGNMENT + ap_max(PIECE_BYTES, outcome_bytes), &total)
             ? total
             : INT64_MAX;
}

ap_status ap_processes_share_outcomes(ap_session *session, ap_executor *executor, ap_error *err) {
  ap_device *device = executor->device;
  ap_endpoint *endpoint = executor->endpoint;
  int64_t bytes = sizeof(ap_rank_outcome);
  char *own = staging_of(executor), *all = own + bytes;
  ap_collective gather = {.kind = AP_STEP_ALL_GATHER,
                          .grouping = session->world_grouping,
                          .dtype = AP_I64,
                          .count = bytes / ap_dtype_bytes(AP_I64),
                          .source = own,
                          .target = all};
  AP_TRY(device->table->write(device, own, &session->outcomes[executor->rank], bytes, err));
  AP_TRY(endpoint->table->collective(endpoint, AP_STREAM_COMMUNICATION, 1, &gather, err));
  AP_TRY(endpoint->table->drain(endpoint, err));
  return device->table->read(device, session->outcomes, all, session->plan->world_size * bytes,
                             err);
}

static ap_status pass_piece(ap_executor *executor, ap_message piece, ap_error *err) {
  ap_endpoint *endpoint = executor->endpoint;
  AP_TRY(endpoint->table->exchange(endpoint, AP_STREAM_COMMUNICATION, 1, &piece, err));
  return endpoint->table->drain(endpoint, err);
}

ap_status ap_processes_send_block(ap_executor *executor, char *block, int64_t bytes,
                                  ap_error *err) {
  for (int64_t at = 0; at < bytes; at += PIECE_BYTES)
    AP_TRY(pass_piece(executor, (ap_message){0, true, block + at, ap_min(PIECE_BYTES, bytes - at)},
                      err));
  return AP_OK;
}

ap_status ap_processes_receive_block(ap_executor *executor, int64_t sender, char *host,
                                     int64_t bytes, ap_error *err) {
  ap_device *device = executor->device;
  for (int64_t at = 0; at < bytes; at += PIECE_BYTES) {
    ap_message piece = {sender, false, staging_of(executor), ap_min(PIECE_BYTES, bytes - at)};
    AP_TRY(pass_piece(executor, piece, err));
    AP_TRY(device->table->read(device, host + at, piece.data, piece.bytes, err));
  }
  return AP_OK;
}
