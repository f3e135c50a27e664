#include "runtime/plan/forecast.h"

#include <inttypes.h>
#include <string.h>

#include "base/checked.h"
#include "base/hash.h"
#include "base/map.h"
#include "runtime/plan/exchange.h"
#include "runtime/plan/instructions.h"
#include "runtime/plan/rounds.h"

/* Equal library calls, collectives or attentions or, with no instruction, state tensors of one
 * type. */
typedef struct group {
  const ap_instruction *instruction;
  const ap_type *types[2];
  ap_step step;
  int64_t count;
  bool calls_transport; /* on the rank in hand */
} group;

/* Buckets of equal members. A collective that is alone is a bucket of one. */
typedef struct bucket {
  int64_t size, count;
  group **members;
} bucket;

typedef struct ap_digested_program {
  bool ready;
  ap_figures alike; /* the figures that do not depend on the rank */
  ap_map group_index, bucket_index, attention_index;
  AP_VEC(group *) groups, attentions;
  AP_VEC(bucket *) buckets;
} digested;

typedef struct group_key {
  const ap_type *types[AP_MAX_CALL_TENSORS];
  uint64_t name, spec;                  /* hashed */
  int64_t routed, experts, expert_axes; /* of a ragged one's round */
} group_key;

void ap_collective_step(const ap_instruction *collective, const ap_type *from, const ap_type *to,
                        ap_step *out_step) {
  if (collective->is_ragged)
    *out_step =
        (ap_step){.kind = collective->collective, .group = ap_round_of(collective)->cuts->axes};
  else
    ap_step_match(collective->collective, from, to, out_step);
}

int64_t ap_received_by(const ap_plan *plan, const ap_instruction *collective, const ap_step *step,
                       const ap_type *from, const ap_type *to, int64_t rank) {
  return collective->is_ragged ? ap_even_received_bytes(plan, collective, from, rank)
                               : ap_step_received_bytes(step, from, to, rank);
}

/* NULL if memory ran out. */
static group *count_group(ap_arena *arena, digested *d, const group_key *key,
                          const ap_instruction *instruction, int64_t count) {
  bool added;
  group *g = ap_map_insert(&d->group_index, arena, key, sizeof *key, sizeof *g, &added);
  if (!g)
    return NULL;
  g->count += count;
  if (!added)
    return g;
  g->instruction = instruction;
  memcpy(g->types, key->types, sizeof g->types);
  if (instruction && instruction->opcode == AP_OP_COLLECTIVE)
    ap_collective_step(instruction, g->types[0], g->types[1], &g->step);
  return AP_PUSH(arena, &d->groups, g) ? g : NULL;
}

static group *count_instruction(ap_forecast *f, const ap_plan_program *program, digested *d,
                                const ap_instruction *instruction, int64_t count) {
  bool is_call = instruction->opcode == AP_OP_CALL;
  const char *name = ap_instruction_name(instruction);
  group_key key = {.name = ap_hash(name, strlen(name)),
                   .spec = is_call ? ap_hash(instruction->spec, strlen(instruction->spec)) : 0};
  if (instruction->is_ragged) {
    const ap_instruction *round = ap_round_of(instruction);
    key.routed = round->numbers.items[AP_ROUND_ROUTED];
    key.experts = round->cuts->size;
    key.expert_axes = round->cuts->axes;
  }
  for (int i = 0; i < (is_call ? instruction->num_buffers : 2); i++)
    if (ap_operand(program, instruction, i)->type >= 0)
      key.types[i] = ap_operand_type(f->plan, program, instruction, i);
  return count_group(&f->arena, d, &key, instruction, count);
}

static ap_status count_bucket(ap_forecast *f, const ap_plan_program *program, digested *d,
                              const ap_instruction *first, int64_t count, ap_error *err) {
  bucket found = {.size = ap_bucket_size(first)};
  AP_TRY_NEW(&f->arena, found.members, found.size, err);
  for (int64_t i = 0; i < found.size; i++) {
    found.members[i] = count_instruction(f, program, d, first + i, count);
    if (!found.members[i])
      return ap_out_of_memory(err);
  }
  bool added;
  bucket *b = ap_map_insert(&d->bucket_index, &f->arena, found.members,
                            (size_t)found.size * sizeof(group *), sizeof *b, &added);
  if (!b || (added && !AP_PUSH(&f->arena, &d->buckets, b)))
    return ap_out_of_memory(err);
  found.count = b->count + count;
  *b = found;
  return AP_OK;
}

static ap_status count_attention(ap_forecast *f, digested *d, const ap_instruction *instruction,
                                 int64_t count, ap_error *err) {
  int64_t key[AP_TILES_NUMBERS + 1 + AP_MAX_KERNEL_CUTS] = {[AP_TILES_NUMBERS] = instruction->mesh};
  memcpy(key, instruction->tiles.items, AP_TILES_NUMBERS * sizeof *key);
  for (int i = 0; i < instruction->num_cuts; i++)
    key[AP_TILES_NUMBERS + 1 + i] = instruction->cuts[i].axes;
  bool added;
  group *g = ap_map_insert(&d->attention_index, &f->arena, key, sizeof key, sizeof *g, &added);
  if (!g || (added && !AP_PUSH(&f->arena, &d->attentions, g)))
    return ap_out_of_memory(err);
  g->instruction = instruction;
  g->count += count;
  return AP_OK;
}

static ap_status add_times(int64_t *total, int64_t amount, int64_t times, ap_error *err) {
  if (amount == INT64_MAX || !ap_checked_mul(amount, times, &amount) ||
      !ap_checked_add(*total, amount, total))
    return ap_fail(err, AP_INVALID, "a rank's bytes or operations are over the limit of 2^63");
  return AP_OK;
}

static ap_status add_launches(const ap_instruction *instruction, int64_t count, ap_figures *figures,
                              ap_error *err) {
  AP_TRY(add_times(&figures->launches, instruction->kernels.count, count, err));
  return add_times(&figures->kernel_bytes, instruction->kernel_bytes, count, err);
}

static ap_status digest(ap_forecast *f, const ap_plan_program *program, digested *d,
                        ap_error *err) {
  const ap_plan *plan = f->plan;
  *d = (digested){0};
  const int64_t *runs = ap_count_runs(program, &f->arena);
  if (!runs)
    return ap_out_of_memory(err);
  for (int64_t i = 0; i < program->num_instructions;
       i += ap_bucket_size(&program->instructions[i])) {
    const ap_instruction *instruction = &program->instructions[i];
    if (ap_is_overflow(instruction))
      continue;
    if (instruction->opcode == AP_OP_COLLECTIVE)
      AP_TRY(count_bucket(f, program, d, instruction, runs[i], err));
    if (instruction->opcode == AP_OP_LAUNCH)
      AP_TRY(add_launches(instruction, runs[i], &d->alike, err));
    if (instruction->tiles.count > 0)
      AP_TRY(count_attention(f, d, instruction, runs[i], err));
    if (instruction->opcode == AP_OP_CALL &&
        !count_instruction(f, program, d, instruction, runs[i]))
      return ap_out_of_memory(err);
  }
  for (int64_t i = 0; i < plan->num_bindings; i++) {
    const ap_binding *binding = &plan->bindings[i];
    group_key key = {.types = {&plan->types[binding->type]}};
    if (ap_role_is_state(binding->role) && program->bound_buffers[i] >= 0 &&
        !count_group(&f->arena, d, &key, NULL, 1))
      return ap_out_of_memory(err);
  }
  d->alike.peak_bytes = ap_peak_bytes(plan, program);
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

static ap_status add_library_calls(const ap_plan *plan, const ap_plan_program *program,
                                   const group *g, int64_t rank, ap_figures *figures,
                                   ap_error *err) {
  ap_library_call call;
  AP_TRY(ap_read_call(plan, program, g->instruction, rank, err, &call));
  int empty = ap_count_empty_results(&call), family = ap_call_family(g->instruction->name);
  if (empty == call.num_tensors - call.num_read)
    return AP_OK;
  if (empty > 0)
    return add_launches(g->instruction, g->count, figures, err);
  if (family >= 0)
    figures->library_calls[family] += g->count;
  int64_t flops = 0;
  AP_TRY(add_times(
      &flops, ap_matmul_flops(g->instruction->name, &call),
      g->instruction->is_ragged ? ap_even_rows(plan, ap_round_of(g->instruction), rank) : 1, err));
  return add_times(&figures->matmul_flops, flops, g->count, err);
}

static ap_status add_group(const ap_plan *plan, const ap_plan_program *program, group *g,
                           int64_t rank, ap_figures *figures, ap_error *err) {
  if (!g->instruction) {
    ap_box block;
    ap_type_block(g->types[0], rank, &block);
    return add_times(&figures->state_bytes,
                     ap_box_elements(&block) * ap_dtype_bytes(g->types[0]->dtype), g->count, err);
  }
  if (g->instruction->opcode == AP_OP_COLLECTIVE) {
    g->calls_transport = g->instruction->is_ragged ||
                         ap_step_calls_transport(&g->step, g->types[0], g->types[1], rank);
    return add_times(&figures->received_bytes,
                     ap_received_by(plan, g->instruction, &g->step, g->types[0], g->types[1], rank),
                     g->count, err);
  }
  return add_library_calls(plan, program, g, rank, figures, err);
}

static void add_calls(const bucket *b, ap_figures *figures) {
  for (int64_t i = 0; i < b->size; i++)
    if (b->members[i]->calls_transport) {
      figures->collectives[b->members[i]->step.kind] += b->count;
      return;
    }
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
  *out_figures = d->alike;
  for (int64_t i = 0; i < d->groups.count; i++)
    AP_TRY(add_group(plan, program, d->groups.items[i], rank, out_figures, err));
  for (int64_t i = 0; i < d->attentions.count; i++)
    AP_TRY(add_times(&out_figures->attention_flops,
                     ap_attention_flops(plan, d->attentions.items[i]->instruction, rank),
                     d->attentions.items[i]->count, err));
  for (int64_t i = 0; i < d->buckets.count; i++)
    add_calls(d->buckets.items[i], out_figures);
  return AP_OK;
}
