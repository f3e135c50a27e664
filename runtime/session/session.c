/* Opening and closing a session, and running work on its ranks. */
#include "runtime/session/session.h"

#include <inttypes.h>
#include <stdlib.h>

#include "runtime/host/machine.h"
#include "runtime/plan/query.h"

static const double default_timeout_seconds = 600;

/* An idle rank still takes part in making the groups. */
static const ap_plan_program idle_program = {.arena_bytes = AP_CONTROL_BYTES};

typedef struct errand {
  ap_session *session;
  ap_rank_task *task;
  void *context;
  ap_status status;
  ap_error *err;
} errand;

static void run_errand(void *context, int64_t member, int64_t members) {
  (void)members;
  errand *e = context;
  ap_session *session = e->session;
  ap_error err;
  ap_status status = e->task(session, &session->ranks[member], e->context, &err);
  if (status == AP_OK || atomic_exchange(&session->failed, true))
    return;
  if (session->plan->world_size > 1)
    ap_error_prefix(&err, "rank %" PRId64, session->first_rank + member);
  e->status = status;
  *e->err = session->first_failure = err;
  session->has_first_failure = true;
  session->fabric->table->abort(session->fabric, &err);
}

void ap_session_abandon(ap_session *session, const ap_error *reason) {
  if (atomic_exchange(&session->failed, true))
    return;
  ap_error signed_reason = *reason;
  ap_error_prefix(&signed_reason, "rank %" PRId64, session->first_rank);
  session->fabric->table->abort(session->fabric, &signed_reason);
}

int64_t ap_session_first_rank(const ap_session *session) { return session->first_rank; }

ap_status ap_session_each_rank(ap_session *session, ap_rank_task *task, void *context,
                               ap_error *err) {
  if (session->failed)
    return ap_fail(err, AP_FAILED, "the session has failed, and can only be closed");
  errand e = {.session = session, .task = task, .context = context, .err = err};
  ap_team_run(session->team, session->num_ranks, run_errand, &e);
  return e.status;
}

ap_region ap_bound_region(const ap_executor *executor, int64_t binding) {
  const ap_plan *plan = executor->plan;
  const ap_plan_program *program = executor->program;
  ap_region region = {0};
  ap_type_block(&plan->types[plan->bindings[binding].type], executor->rank, &region.box);
  if (ap_box_elements(&region.box) > 0)
    region.data =
        executor->device->arena + program->buffers[program->bound_buffers[binding]].offset;
  return region;
}

ap_box ap_whole_box(const ap_type *type) {
  ap_box box = {.rank = type->rank};
  for (int dim = 0; dim < type->rank; dim++)
    box.dims[dim].extent = type->shape[dim];
  return box;
}

ap_status ap_session_check_tensor(const ap_session *session, int64_t tensor, const int64_t *bytes,
                                  ap_error *err) {
  ap_tensor_info info;
  if (!ap_plan_tensor(session->plan, tensor, &info))
    return ap_fail(err, AP_INVALID, "the plan has no tensor number %" PRId64, tensor);
  if (bytes && *bytes != info.bytes)
    return ap_fail(err, AP_INVALID, "'%s' has %" PRId64 " bytes, not %" PRId64, info.name,
                   info.bytes, *bytes);
  return AP_OK;
}

static ap_status open_device(ap_session *session, ap_executor *e, void *context, ap_error *err) {
  (void)context;
  ap_plan_program needs = *e->program;
  if (session->launcher)
    needs.arena_bytes = ap_processes_arena_bytes(session, e->program);
  int64_t index = session->launcher ? session->launcher->local_rank : e - session->ranks;
  AP_TRY(session->backend->table->open_device(session->backend, index, &needs, err, &e->device));
  return ap_executor_prepare(e, err);
}

static ap_status connect_rank(ap_session *session, ap_executor *e, void *context, ap_error *err) {
  (void)context;
  return session->fabric->table->connect(session->fabric, e->rank, e->device, err, &e->endpoint);
}

static int64_t first_binding(const ap_plan *plan, ap_binding_role role) {
  for (int64_t i = 0; i < plan->num_bindings; i++)
    if (plan->bindings[i].role == role)
      return i;
  return -1;
}

static int64_t find_loss(const ap_plan *plan) {
  int64_t first = first_binding(plan, AP_BINDING_RESULT);
  const ap_type *type = first < 0 ? NULL : &plan->types[plan->bindings[first].type];
  return type && ap_type_elements(type) == 1 && ap_dtype_is_float(type->dtype) ? first : -1;
}

static ap_status open_target(ap_session *session, ap_error *err) {
  const ap_plan *plan = session->plan;
  AP_TRY(ap_groupings_collect(&session->groupings, plan, &session->arena, err));
  session->num_ranks = plan->world_size;
  if (!session->config.ignores_launcher)
    AP_TRY(ap_processes_join(session, err));
  ap_fabric_config config = {.world_size = plan->world_size,
                             .num_groupings = session->groupings.list.count,
                             .groupings = session->groupings.list.items,
                             .timeout_seconds = session->config.timeout_seconds};
  if (session->launcher)
    return ap_processes_open_target(session, config, err);
  if (plan->target == AP_TARGET_CUDA) {
    AP_TRY(ap_cuda_backend_open(plan, session->num_ranks, err, &session->backend));
    return ap_nccl_fabric_open(&config, err, &session->fabric);
  }
  AP_TRY(ap_thread_fabric_open(&config, err, &session->fabric));
  return ap_cpu_backend_open(plan, session->num_ranks, err, &session->backend);
}

static ap_status start(ap_session *session, ap_error *err) {
  const ap_plan *plan = session->plan;
  AP_TRY(open_target(session, err));
  AP_TRY_NEW(&session->arena, session->fed, plan->num_tensors, err);
  AP_TRY_NEW(&session->arena, session->blocks, plan->world_size, err);
  AP_TRY_NEW(&session->arena, session->addends, plan->world_size, err);
  AP_TRY_NEW(&session->arena, session->votes, plan->world_size, err);
  AP_TRY_NEW(&session->arena, session->outcomes, plan->world_size, err);
  AP_TRY_NEW(&session->arena, session->last_finished, session->num_ranks, err);
  AP_TRY_NEW(&session->arena, session->ranks, session->num_ranks, err);
  for (int64_t i = 0; i < session->num_ranks; i++) {
    const ap_plan_program *program = ap_plan_program_of(plan, session->first_rank + i);
    session->ranks[i] = (ap_executor){.plan = plan,
                                      .program = program ? program : &idle_program,
                                      .groupings = &session->groupings,
                                      .rank = session->first_rank + i};
  }
  bool spin = plan->target == AP_TARGET_CPU && session->num_ranks <= ap_machine_cores();
  AP_TRY(ap_team_start(session->num_ranks, spin, err, &session->team));
  AP_TRY(ap_session_each_rank(session, open_device, NULL, err));
  return ap_session_each_rank(session, connect_rank, NULL, err);
}

ap_status ap_session_open(const ap_plan *plan, const ap_session_config *config, ap_error *err,
                          ap_session **out_session) {
  ap_session *session = *out_session = calloc(1, sizeof *session);
  if (!session)
    return ap_out_of_memory(err);
  session->plan = plan;
  session->config = config ? *config : (ap_session_config){0};
  session->board = (ap_wait_board)AP_WAIT_BOARD_INIT;
  if (!(session->config.timeout_seconds > 0))
    session->config.timeout_seconds = default_timeout_seconds;
  session->scalar_bindings[AP_LOSS] = find_loss(plan);
  session->scalar_bindings[AP_SKIPPED] = first_binding(plan, AP_BINDING_SKIPPED);
  ap_status status = start(session, err);
  if (status != AP_OK) {
    ap_session_close(session);
    *out_session = NULL;
  }
  return status;
}

static void close_endpoint(void *context, int64_t member, int64_t members) {
  (void)members;
  ap_executor *executor = &((ap_session *)context)->ranks[member];
  if (executor->endpoint && !executor->endpoint->table->close(executor->endpoint))
    executor->device = NULL;
}

static void close_device(void *context, int64_t member, int64_t members) {
  (void)members;
  ap_executor *executor = &((ap_session *)context)->ranks[member];
  if (executor->device)
    executor->device->table->close(executor->device);
  ap_executor_release(executor);
}

/* No rank's memory goes while another's transport may still reach it. */
void ap_session_close(ap_session *session) {
  if (!session)
    return;
  if (session->team) {
    ap_team_run(session->team, session->num_ranks, close_endpoint, session);
    ap_team_run(session->team, session->num_ranks, close_device, session);
  }
  ap_team_stop(session->team);
  if (session->fabric)
    session->fabric->table->close(session->fabric);
  if (session->backend)
    session->backend->table->close(session->backend);
  ap_session_clear_notes(session);
  ap_arena_release(&session->arena);
  free(session);
}
