/* Opening and closing a session, and running work on its ranks. */
#include "runtime/session/session.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/host/machine.h"
#include "runtime/plan/query.h"

static const double default_timeout_seconds = 600;

typedef struct team_run {
  ap_session *session;
  ap_team_task *task;
  void *context;
} team_run;

static void run_team(void *argument) {
  const team_run *r = argument;
  ap_team_run(r->session->team, r->session->num_ranks, r->task, r->context);
}

/* The first hosted rank runs on the caller's thread. */
void ap_session_run_team(ap_session *session, ap_team_task *task, void *context) {
  session->backend->table->keep_context(session->backend, run_team,
                                        &(team_run){session, task, context});
}

typedef struct rank_run {
  ap_session *session;
  ap_rank_task *task;
  void *context;
  ap_status status;
  ap_error *err;
} rank_run;

static void run_on_rank(void *context, int64_t member, int64_t members) {
  (void)members;
  rank_run *e = context;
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

ap_status ap_session_check_alive(const ap_session *session, ap_error *err) {
  return session->failed ? ap_fail(err, AP_FAILED, "the session has failed, and can only be closed")
                         : AP_OK;
}

ap_status ap_session_warn(ap_session *session, const char *text, ap_error *err) {
  for (int64_t i = 0; i < session->warnings.count; i++)
    if (strcmp(session->warnings.items[i], text) == 0)
      return AP_OK;
  const char *copy = ap_arena_string(&session->arena, text, strlen(text));
  return copy && AP_PUSH(&session->arena, &session->warnings, copy) ? AP_OK : ap_out_of_memory(err);
}

const char *ap_session_warning(const ap_session *session, int64_t index) {
  AP_AWAIT_TURN(session);
  return index >= 0 && index < session->warnings.count ? session->warnings.items[index] : NULL;
}

ap_status ap_session_each_rank(ap_session *session, ap_rank_task *task, void *context,
                               ap_error *err) {
  AP_TAKE_TURN(session, err);
  AP_TRY(ap_session_check_alive(session, err));
  rank_run e = {.session = session, .task = task, .context = context, .err = err};
  ap_session_run_team(session, run_on_rank, &e);
  return e.status;
}

ap_region ap_bound_region(const ap_executor *executor, int64_t binding) {
  const ap_plan *plan = executor->plan;
  const ap_plan_program *program = executor->program;
  ap_region region = {0};
  ap_type_block(&plan->types[plan->bindings[binding].type], executor->rank, &region.box);
  if (ap_box_elements(&region.box) > 0)
    region.data = ap_address_of(&executor->memory, program,
                                &program->buffers[program->bound_buffers[binding]], 0);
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

static ap_status open_rank(ap_session *session, ap_executor *e, void *context, ap_error *err) {
  ap_member *member = &session->members[e - session->ranks];
  int64_t index = session->launcher ? session->launcher->local_rank : e - session->ranks;
  AP_TRY(session->backend->table->open_device(session->backend, index, err, &member->device));
  ap_device *device = e->device = member->device;
  if (session->launcher)
    AP_TRY(device->table->allocate(device, ap_processes_staging_bytes(session), err,
                                   &member->staging));
  return ap_plans_load_rank(session, e, context, err);
}

static ap_status connect_rank(ap_session *session, ap_executor *e, void *context, ap_error *err) {
  (void)context;
  AP_TRY(session->fabric->table->connect(session->fabric, e->rank, e->device, err, &e->endpoint));
  session->members[e - session->ranks].endpoint = e->endpoint;
  return AP_OK;
}

ap_status ap_session_open_backend(ap_session *session, int64_t local_ranks, ap_error *err) {
  const ap_plan *plan = session->plan;
  if (plan->target == AP_TARGET_CPU)
    AP_TRY(ap_cpu_check_memory(plan, local_ranks, err));
  AP_TRY((plan->target == AP_TARGET_CPU ? ap_cpu_backend_open : ap_cuda_backend_open)(
      local_ranks, err, &session->backend));
  return session->backend->table->build(session->backend, plan, err, &session->hosted->binary);
}

static ap_status open_target(ap_session *session, ap_error *err) {
  ap_fabric_config config = {.world_size = session->plan->world_size,
                             .num_groupings = session->groupings.list.count,
                             .groupings = session->groupings.list.items,
                             .timeout_seconds = session->config.timeout_seconds};
  if (session->launcher)
    return ap_processes_open_target(session, config, err);
  if (session->plan->target == AP_TARGET_CUDA) {
    AP_TRY(ap_session_open_backend(session, session->num_ranks, err));
    return ap_nccl_fabric_open(&config, err, &session->fabric);
  }
  AP_TRY(ap_thread_fabric_open(&config, err, &session->fabric));
  return ap_session_open_backend(session, session->num_ranks, err);
}

static ap_status start(ap_session *session, ap_error *err) {
  const ap_plan *plan = session->plan;
  session->num_ranks = plan->world_size;
  if (session->transport.name || !session->config.ignores_launcher)
    AP_TRY(ap_processes_join(session, err));
  AP_TRY_NEW(&session->arena, session->arena_bytes, plan->world_size, err);
  AP_TRY_NEW(&session->arena, session->blocks, plan->world_size, err);
  AP_TRY_NEW(&session->arena, session->addends, plan->world_size, err);
  AP_TRY_NEW(&session->arena, session->votes, plan->world_size, err);
  AP_TRY_NEW(&session->arena, session->last_finished, session->num_ranks, err);
  AP_TRY_NEW(&session->arena, session->members, session->num_ranks, err);
  AP_TRY(ap_plans_add(session, plan, err));
  AP_TRY(open_target(session, err));
  bool spin = plan->target == AP_TARGET_CPU && session->num_ranks <= ap_machine_cores();
  AP_TRY(ap_team_start(session->num_ranks, spin, err, &session->team));
  ap_plans_size_arenas(session);
  AP_TRY(ap_session_each_rank(session, open_rank, NULL, err));
  AP_TRY(ap_session_each_rank(session, connect_rank, NULL, err));
  return ap_plans_commit(session, err);
}

ap_status ap_session_open(const ap_plan *plan, const ap_session_config *config, ap_error *err,
                          ap_session **out_session) {
  return ap_session_open_on(plan, config, NULL, err, out_session);
}

ap_status ap_session_open_on(const ap_plan *plan, const ap_session_config *config,
                             const ap_transport *transport, ap_error *err,
                             ap_session **out_session) {
  ap_session *session = *out_session = calloc(1, sizeof *session);
  if (!session)
    return ap_out_of_memory(err);
  ap_turns_init(&session->turns);
  session->plan = plan;
  session->config = config ? *config : (ap_session_config){0};
  if (transport) {
    session->transport = *transport;
    session->transport.name = transport->name ? transport->name : "the framework";
  }
  session->board = (ap_wait_board)AP_WAIT_BOARD_INIT;
  if (!(session->config.timeout_seconds > 0))
    session->config.timeout_seconds = default_timeout_seconds;
  ap_status status = start(session, err);
  if (status != AP_OK) {
    ap_session_close(session);
    *out_session = NULL;
  }
  return status;
}

static void close_endpoint(void *context, int64_t index, int64_t members) {
  (void)members;
  ap_member *member = &((ap_session *)context)->members[index];
  member->is_stranded = member->endpoint && !member->endpoint->table->close(member->endpoint);
}

static void close_device(void *context, int64_t index, int64_t members) {
  (void)members;
  ap_session *session = context;
  const ap_member *member = &session->members[index];
  ap_device *device = member->device;
  for (ap_hosted_plan *hosted = session->plans; hosted; hosted = hosted->next)
    if (hosted->ranks)
      ap_executor_release(&hosted->ranks[index]);
  if (!device || member->is_stranded)
    return;
  ap_held_free_pools(session, index, true);
  device->table->deallocate(device, member->arena, member->arena_bytes);
  device->table->deallocate(device, member->staging, ap_processes_staging_bytes(session));
  device->table->close(device);
}

/* No rank's memory goes while another's transport may still reach it. */
void ap_session_close(ap_session *session) {
  ap_turns *turn = session ? ap_turn_begin(&session->turns) : NULL;
  if (!turn)
    return;
  if (session->team) {
    ap_session_run_team(session, close_endpoint, session);
    ap_session_run_team(session, close_device, session);
  }
  ap_team_stop(session->team);
  for (ap_hosted_plan *hosted; (hosted = session->plans); ap_plans_free(session, hosted))
    session->plans = hosted->next;
  ap_held_forget_pools(session, true);
  if (session->fabric)
    session->fabric->table->close(session->fabric);
  if (session->backend)
    session->backend->table->close(session->backend);
  ap_session_clear_notes(session);
  ap_arena_release(&session->groupings.arena);
  ap_arena_release(&session->arena);
  ap_turn_end(&turn);
  ap_turns_release(turn);
  free(session);
}
