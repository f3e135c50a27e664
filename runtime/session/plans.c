/* A session's plans. They take turns over one state, and in one arena as large as the largest of
 * them needs. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/host/machine.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"

/* An idle rank still takes part in making the groups. */
static const ap_plan_program idle_program = {.arena_bytes = AP_BUFFER_ALIGNMENT};

static const ap_plan_program *program_of(const ap_plan *plan, int64_t rank) {
  const ap_plan_program *program = ap_plan_program_of(plan, rank);
  return program ? program : &idle_program;
}

void ap_session_switch(ap_session *session, ap_hosted_plan *hosted) {
  session->hosted = hosted;
  session->plan = hosted->plan;
  session->ranks = hosted->ranks;
}

static int64_t first_binding(const ap_plan *plan, ap_binding_role role) {
  for (int64_t i = 0; i < plan->num_bindings; i++)
    if (plan->bindings[i].role == role)
      return i;
  return -1;
}

static int64_t find_squared_norm(const ap_plan *plan) {
  for (int64_t i = 0; i < plan->num_bindings; i++)
    if (plan->bindings[i].role == AP_BINDING_RESULT &&
        plan->types[plan->bindings[i].type].rank == 0 &&
        strcmp(plan->bindings[i].name, AP_SQUARED_NORM_NAME) == 0)
      return i;
  return -1;
}

static int64_t find_loss(const ap_plan *plan) {
  int64_t first = first_binding(plan, AP_BINDING_RESULT);
  const ap_type *type = first < 0 ? NULL : &plan->types[plan->bindings[first].type];
  return type && ap_type_elements(type) == 1 && ap_dtype_is_float(type->dtype) ? first : -1;
}

ap_status ap_plans_add(ap_session *session, const ap_plan *plan, ap_error *err) {
  ap_hosted_plan *hosted = calloc(1, sizeof *hosted);
  if (!hosted)
    return ap_out_of_memory(err);
  *hosted =
      (ap_hosted_plan){.next = session->plans,
                       .plan = plan,
                       .scalar_bindings = {[AP_LOSS] = find_loss(plan),
                                           [AP_SQUARED_NORM] = find_squared_norm(plan),
                                           [AP_SKIPPED] = first_binding(plan, AP_BINDING_SKIPPED)}};
  session->plans = hosted;
  AP_TRY_NEW(&hosted->arena, hosted->outcomes, plan->world_size, err);
  hosted->tally_size = ap_tally_size(plan);
  AP_TRY_NEW(&hosted->arena, hosted->tallies, plan->world_size * hosted->tally_size, err);
  AP_TRY_NEW(&hosted->arena, hosted->ranks, session->num_ranks, err);
  for (int64_t i = 0; i < session->num_ranks; i++)
    hosted->ranks[i] =
        (ap_executor){.plan = plan,
                      .tally = &hosted->tallies[(session->first_rank + i) * hosted->tally_size],
                      .program = program_of(plan, session->first_rank + i),
                      .groupings = &session->groupings,
                      .grouped_steps = &hosted->grouped_steps,
                      .rank = session->first_rank + i,
                      .device = session->members[i].device,
                      .endpoint = session->members[i].endpoint};
  AP_TRY(
      ap_groupings_collect(&session->groupings, plan, &hosted->arena, err, &hosted->grouped_steps));
  AP_TRY(ap_held_bind(session, hosted, err));
  ap_session_switch(session, hosted);
  return AP_OK;
}

/* Every process sizes every rank's arena, so that all agree on when graphs are captured again. */
void ap_plans_size_arenas(ap_session *session) {
  bool any_moves = false;
  for (int64_t rank = 0; rank < session->plan->world_size; rank++) {
    int64_t bytes = 0;
    for (const ap_hosted_plan *hosted = session->plans; hosted; hosted = hosted->next)
      bytes = ap_max(bytes, program_of(hosted->plan, rank)->arena_bytes);
    any_moves |= bytes != session->arena_bytes[rank];
    session->arena_bytes[rank] = bytes;
  }
  if (!any_moves)
    return;
  session->has_results = NULL;
  for (ap_hosted_plan *hosted = session->plans; hosted; hosted = hosted->next)
    hosted->is_prepared = false;
}

/* The old arena goes first, since the two together might not fit. Before it go the graphs, for
 * which NCCL keeps its buffers registered. */
static ap_status resize_arena(ap_session *session, int64_t member, int64_t more_bytes,
                              ap_error *err) {
  ap_member *m = &session->members[member];
  const ap_device_table *table = m->device->table;
  int64_t bytes = session->arena_bytes[session->first_rank + member];
  if (bytes == m->arena_bytes)
    return table->check_room(m->device, more_bytes, err);
  for (ap_hosted_plan *hosted = session->plans; hosted; hosted = hosted->next)
    ap_executor_drop_graph(&hosted->ranks[member]);
  table->deallocate(m->device, m->arena, m->arena_bytes);
  m->arena = NULL;
  m->arena_bytes = 0;
  AP_TRY(table->check_room(m->device, bytes + more_bytes, err));
  AP_TRY(table->allocate(m->device, bytes, err, &m->arena));
  m->arena_bytes = bytes;
  return AP_OK;
}

static ap_status prepare_rank(ap_session *session, ap_executor *executor, void *context,
                              ap_error *err) {
  (void)context;
  executor->memory.arena = session->members[executor - session->ranks].arena;
  return ap_executor_prepare(executor, err);
}

ap_status ap_plans_load_rank(ap_session *session, ap_executor *executor, void *context,
                             ap_error *err) {
  int64_t member = executor - session->ranks;
  AP_TRY(resize_arena(session, member, ap_held_new_bytes(session, member), err));
  AP_TRY(ap_held_allocate(session, executor, err));
  AP_TRY(ap_executor_load(executor, session->hosted->binary, err));
  AP_TRY(prepare_rank(session, executor, context, err));
  return ap_executor_warm_up(executor, err);
}

ap_status ap_plans_commit(ap_session *session, ap_error *err) {
  ap_hosted_plan *hosted = session->hosted;
  ap_held_commit(hosted);
  hosted->is_prepared = true;
  /* The optimizer's state starts here, and AdamW's bias correction counts from its start. */
  if (hosted->plan->trains && !session->trains)
    session->steps.count = session->steps_before = 0;
  session->trains |= hosted->plan->trains;
  for (int64_t i = 0; i < session->num_ranks; i++)
    if (hosted->ranks[i].libraries.note)
      AP_TRY(ap_session_warn(session, hosted->ranks[i].libraries.note, err));
  return AP_OK;
}

ap_status ap_plans_prepare(ap_session *session, ap_error *err) {
  for (int64_t i = 0; session->is_traced && i < session->num_ranks; i++)
    AP_TRY(ap_executor_start_timing(&session->ranks[i], err));
  if (session->hosted->is_prepared)
    return AP_OK;
  AP_TRY(ap_session_each_rank(session, prepare_rank, NULL, err));
  session->hosted->is_prepared = true;
  session->hosted->has_tried_capture = false;
  return AP_OK;
}

void ap_plans_free(ap_session *session, ap_hosted_plan *hosted) {
  if (hosted->binary)
    session->backend->table->discard(session->backend, hosted->binary);
  ap_arena_release(&hosted->arena);
  free(hosted);
}

typedef struct removal {
  ap_session *session;
  ap_hosted_plan *hosted;
} removal;

static void release_rank(void *context, int64_t member, int64_t members) {
  (void)members;
  const removal *r = context;
  if (r->hosted->ranks)
    ap_executor_release(&r->hosted->ranks[member]);
  ap_held_free_pools(r->session, member, false);
}

static ap_status shrink_rank(ap_session *session, ap_executor *executor, void *context,
                             ap_error *err) {
  (void)context;
  return resize_arena(session, executor - session->ranks, 0, err);
}

/* For a plan that is not in use. */
static ap_status remove_plan(ap_session *session, ap_hosted_plan *hosted, ap_error *err) {
  ap_hosted_plan **link = &session->plans;
  while (*link != hosted)
    link = &(*link)->next;
  *link = hosted->next;
  if (session->has_results == hosted)
    session->has_results = NULL;
  ap_held_release(hosted);
  ap_session_run_team(session, release_rank, &(removal){session, hosted});
  ap_held_forget_pools(session, false);
  ap_plans_free(session, hosted);
  ap_plans_size_arenas(session);
  return ap_session_each_rank(session, shrink_rank, NULL, err);
}

static ap_status check_fit(ap_session *session, const ap_plan *plan, ap_error *err) {
  AP_TRY(ap_processes_compare_plans(session, plan, err));
  if (plan->target != session->plan->target)
    return ap_fail(err, AP_INVALID, "the plan is for another target than the session");
  if (plan->world_size != session->plan->world_size)
    return ap_fail(err, AP_INVALID, "the plan has %" PRId64 " ranks, and the session %" PRId64,
                   plan->world_size, session->plan->world_size);
  return AP_OK;
}

static ap_status build(ap_session *session, ap_executor *executor, void *context, ap_error *err) {
  (void)context;
  ap_backend *backend = session->backend;
  return executor == session->ranks
             ? backend->table->build(backend, session->plan, err, &session->hosted->binary)
             : AP_OK;
}

/* CPU ranks share their machine's memory, and each would find room for itself alone. */
static ap_status check_shared_room(ap_session *session, ap_executor *executor, void *context,
                                   ap_error *err) {
  (void)context;
  if (executor != session->ranks || executor->device->table->gpu)
    return AP_OK;
  double needed = 0, available = (double)ap_machine_memory_bytes();
  for (int64_t i = 0; i < session->num_ranks; i++)
    needed += (double)(session->arena_bytes[session->first_rank + i] -
                       session->members[i].arena_bytes + ap_held_new_bytes(session, i));
  needed *= session->launcher ? (double)session->launcher->local_size : 1;
  if (needed <= available)
    return AP_OK;
  return ap_fail(err, AP_NO_MEMORY,
                 "the plan needs %.2f GB more memory for this machine's ranks, but only %.2f GB is "
                 "available",
                 needed / 1e9, available / 1e9);
}

static ap_status join_groups(ap_session *session, ap_executor *executor, void *context,
                             ap_error *err) {
  (void)session, (void)context;
  return executor->endpoint->table->join_groups(executor->endpoint, err);
}

static ap_status host(ap_session *session, const ap_plan *plan, ap_error *err) {
  AP_TRY(ap_plans_add(session, plan, err));
  AP_TRY(ap_session_attempt(session, build, NULL, err));
  session->has_results = NULL;
  ap_plans_size_arenas(session);
  AP_TRY(ap_session_attempt(session, check_shared_room, NULL, err));
  AP_TRY(ap_session_attempt(session, ap_plans_load_rank, NULL, err));
  AP_TRY(session->fabric->table->extend(session->fabric, session->groupings.list.count,
                                        session->groupings.list.items, err));
  AP_TRY(ap_session_each_rank(session, join_groups, NULL, err));
  return ap_plans_commit(session, err);
}

static ap_hosted_plan *find_plan(const ap_session *session, const ap_plan *plan) {
  ap_hosted_plan *hosted = session->plans;
  while (hosted && hosted->plan != plan)
    hosted = hosted->next;
  return hosted;
}

ap_status ap_session_use_plan(ap_session *session, const ap_plan *plan, ap_error *err) {
  AP_TAKE_TURN(session, err);
  ap_hosted_plan *known = find_plan(session, plan), *previous = session->hosted;
  AP_TRY(ap_session_check_alive(session, err));
  if (!plan)
    return ap_fail(err, AP_INVALID, "the plan is null");
  if (known) {
    ap_session_switch(session, known);
    return AP_OK;
  }
  AP_TRY(check_fit(session, plan, err));
  ap_status status = host(session, plan, err);
  if (status == AP_OK)
    return AP_OK;
  ap_session_switch(session, previous);
  ap_error ignored;
  if (!session->failed && session->plans->plan == plan)
    (void)!remove_plan(session, session->plans, &ignored);
  return status;
}

ap_status ap_session_drop_plan(ap_session *session, const ap_plan *plan, ap_error *err) {
  AP_TAKE_TURN(session, err);
  ap_hosted_plan *hosted = find_plan(session, plan);
  AP_TRY(ap_session_check_alive(session, err));
  if (!hosted)
    return ap_fail(err, AP_INVALID, "the session does not have this plan");
  if (hosted == session->hosted)
    return ap_fail(err, AP_INVALID, "the plan is in use; use another before dropping it");
  return remove_plan(session, hosted, err);
}

ap_status ap_session_use_whole_state(ap_session *session, ap_error *err) {
  ap_hosted_plan *hosted = session->hosted;
  bool fits = ap_held_covers_state(session, hosted) && hosted->plan->trains == session->trains;
  for (ap_hosted_plan *other = session->plans; other && !fits; other = other->next) {
    hosted = other;
    fits = ap_held_covers_state(session, hosted) && hosted->plan->trains == session->trains;
  }
  if (!fits)
    return ap_fail(err, AP_INVALID,
                   "none of the session's plans has all of its state; use the one that trains");
  ap_session_switch(session, hosted);
  return AP_OK;
}
