#include "runtime/plan/forecast.h"

#include <inttypes.h>
#include <string.h>

#include "base/checked.h"
#include "base/map.h"
#include "runtime/plan/exchange.h"
#include "runtime/plan/query.h"
#include "runtime/plan/spec.h"

/* Equal matmuls, equal collectives or, with no instruction, state tensors of one type. */
typedef struct group {
  const ap_instruction *instruction;
  const ap_type *types[AP_MATMUL_TENSORS];
  ap_step step;
  int64_t count;
} group;

typedef struct ap_digested_program {
  bool ready;
  ap_map index;
  AP_VEC(group *) groups;
} digested;

typedef struct group_key {
  const ap_type *types[AP_MATMUL_TENSORS];
  char name[AP_MATMUL_TENSORS * (AP_MAX_DIMS + 4)];
} group_key;

static ap_status count_in(ap_arena *arena, digested *d, const group_key *key,
                          const ap_instruction *instruction, ap_error *err) {
  bool added;
  group *g = ap_map_insert(&d->index, arena, key, sizeof *key, sizeof *g, &added);
  if (!g)
    return ap_out_of_memory(err);
  g->count++;
  if (!added)
    return AP_OK;
  g->instruction = instruction;
  memcpy(g->types, key->types, sizeof g->types);
  if (instruction && instruction->opcode == AP_OP_COLLECTIVE)
    ap_step_match(instruction->collective, g->types[0], g->types[1], &g->step);
  AP_TRY_PUSH(arena, &d->groups, err, g);
  return AP_OK;
}

static ap_status digest(ap_forecast *f, const ap_plan_program *program, digested *d,
                        ap_error *err) {
  const ap_plan *plan = f->plan;
  *d = (digested){0};
  ap_step_cursor cursor = {.program = program};
  for (const ap_instruction *instruction; (instruction = ap_next_instruction(&cursor));) {
    bool multiplies = instruction->opcode == AP_OP_MATMUL;
    if (!multiplies && instruction->opcode != AP_OP_COLLECTIVE)
      continue;
    group_key key = {0};
    for (int i = 0; i < (multiplies ? AP_MATMUL_TENSORS : 2); i++)
      key.types[i] = ap_operand_type(plan, program, instruction, i);
    strncpy(key.name, multiplies ? instruction->spec : ap_step_name(instruction->collective),
            sizeof key.name - 1);
    AP_TRY(count_in(&f->arena, d, &key, instruction, err));
  }
  for (int64_t i = 0; i < plan->num_bindings; i++) {
    const ap_binding *binding = &plan->bindings[i];
    group_key key = {.types = {&plan->types[binding->type]}};
    if (binding->role == AP_BINDING_PARAM || binding->role == AP_BINDING_STATE)
      AP_TRY(count_in(&f->arena, d, &key, NULL, err));
  }
  d->ready = true;
  return AP_OK;
}

static bool stop(void *context, const ap_piece *piece) {
  (void)context, (void)piece;
  return false;
}

bool ap_step_calls_transport(const ap_step *step, const ap_type *from, const ap_type *to,
                             int64_t rank) {
  ap_box block;
  if (step->kind != AP_STEP_EXCHANGE)
    return ap_type_block(to, rank, &block) && ap_box_elements(&block) > 0;
  return ap_step_received_bytes(step, from, to, rank) > 0 ||
         !ap_exchange_sends(from, to, rank, stop, NULL);
}

static ap_status add_times(int64_t *total, int64_t amount, int64_t times, ap_error *err) {
  if (amount == INT64_MAX || !ap_checked_mul(amount, times, &amount) ||
      !ap_checked_add(*total, amount, total))
    return ap_fail(err, AP_INVALID, "a rank's bytes or operations are over the limit of 2^63");
  return AP_OK;
}

static ap_status add_group(const group *g, int64_t rank, ap_figures *figures, ap_error *err) {
  if (!g->instruction) {
    ap_box block;
    ap_type_block(g->types[0], rank, &block);
    return add_times(&figures->state_bytes,
                     ap_box_elements(&block) * ap_dtype_bytes(g->types[0]->dtype), g->count, err);
  }
  if (g->instruction->opcode == AP_OP_COLLECTIVE) {
    if (ap_step_calls_transport(&g->step, g->types[0], g->types[1], rank))
      figures->collectives[g->step.kind] += g->count;
    return add_times(&figures->received_bytes,
                     ap_step_received_bytes(&g->step, g->types[0], g->types[1], rank), g->count,
                     err);
  }
  ap_letters letters;
  AP_TRY(ap_spec_read(g->instruction->spec, g->types, rank, err, &letters));
  int64_t flops = 2;
  for (int i = 0; i < letters.count; i++)
    if (!ap_checked_mul(flops, letters.items[i].extent, &flops))
      flops = INT64_MAX;
  return add_times(&figures->matmul_flops, flops, g->count, err);
}

ap_status ap_forecast_rank(ap_forecast *forecast, int64_t rank, ap_error *err,
                           ap_figures *out_figures) {
  const ap_plan *plan = forecast->plan;
  *out_figures = (ap_figures){0};
  if (rank < 0 || rank >= plan->world_size)
    return ap_fail(err, AP_INVALID,
                   "there is no rank %" PRId64 ": the plan has ranks 0 to %" PRId64, rank,
                   plan->world_size - 1);
  const ap_plan_program *program = ap_plan_program_of(plan, rank);
  if (!program)
    return AP_OK;
  if (!forecast->programs)
    AP_TRY_NEW(&forecast->arena, forecast->programs, plan->num_programs, err);
  digested *d = &forecast->programs[program - plan->programs];
  if (!d->ready)
    AP_TRY(digest(forecast, program, d, err));
  out_figures->peak_bytes = program->arena_bytes;
  for (int64_t i = 0; i < d->groups.count; i++)
    AP_TRY(add_group(d->groups.items[i], rank, out_figures, err));
  return AP_OK;
}
