/* Turns each group into what a rank is asked to do: launches, a matrix product or a collective. */
#include "base/hash.h"
#include "codegen/loops.h"
#include "ir/element.h"
#include "runtime/plan/collective.h"

static ap_status add_scratch(ap_schedule *s, ap_action *action, int64_t bytes) {
  if (bytes == 0)
    return AP_OK;
  ap_use *use = &action->uses[action->num_uses++];
  AP_TRY(ap_add_storage(s, bytes, NULL, &use->storage));
  use->storage->is_per_micro_batch = ap_origin_of(action->origin).micro.ptr;
  return AP_OK;
}

/* What a spelling gave, with each kernel as its index. */
typedef struct spelled {
  int count;
  int64_t kernels[AP_MAX_LAUNCHES];
  int64_t scratch_bytes;
} spelled;

/* Identical layers share their kernels. */
static ap_status find_kernel(ap_schedule *s, ap_kernel kernel, int64_t *out_index) {
  ap_digest text = ap_digest_of(kernel.source, strlen(kernel.source));
  int64_t key[] = {(int64_t)text.low, (int64_t)text.high, kernel.worker_bytes,
                   kernel.blocks,     kernel.threads,     kernel.shared_bytes};
  bool added;
  int64_t *index =
      ap_map_insert(&s->kernels_by_source, s->arena, key, sizeof key, sizeof *index, &added);
  if (index && added) {
    *index = s->kernels.count;
    kernel.source = ap_arena_string(s->arena, kernel.source, strlen(kernel.source));
    if (!kernel.source || !AP_PUSH(s->arena, &s->kernels, kernel))
      index = NULL;
  }
  if (!index)
    return ap_out_of_memory(s->err);
  *out_index = *index;
  return AP_OK;
}

static ap_status find_kernels(ap_schedule *s, const ap_launches *launches, spelled *out_spelled) {
  *out_spelled = (spelled){.count = launches->count, .scratch_bytes = launches->scratch_bytes};
  for (int i = 0; i < launches->count; i++)
    AP_TRY(find_kernel(s, launches->kernels[i], &out_spelled->kernels[i]));
  return AP_OK;
}

static ap_status add_launches(ap_schedule *s, ap_action action, const spelled *launches) {
  AP_TRY(add_scratch(s, &action, launches->scratch_bytes));
  if (action.num_uses > AP_MAX_KERNEL_BUFFERS || action.num_cuts > AP_MAX_KERNEL_CUTS)
    return ap_fail(s->err, AP_INVALID, "its kernel is over the limit of %d tensors or %d cuts",
                   AP_MAX_KERNEL_BUFFERS, AP_MAX_KERNEL_CUTS);
  /* A later launch would read what an earlier one had overwritten. */
  for (int i = 0; launches->count > 1 && i < action.num_uses; i++)
    memset(action.uses[i].donors, 0, sizeof action.uses[i].donors);
  for (int i = 0; i < launches->count; i++) {
    action.kernel = launches->kernels[i];
    AP_TRY_PUSH(s->arena, &s->actions, s->err, action);
  }
  return AP_OK;
}

static ap_status add_loops(ap_schedule *s, const ap_group *group, ap_arena *scratch,
                           ap_action action) {
  ap_loops loops;
  ap_launches launches;
  action.meshes[0] = action.meshes[1] = group->rows->layout.mesh;
  AP_TRY(ap_build_loops(s, group, scratch, &action, &loops));
  if (action.num_uses == action.num_read)
    return AP_OK;

  ap_text key = {0};
  bool added;
  ap_loops_key(&loops, &key);
  spelled *known = key.failed ? NULL
                              : ap_map_insert(&s->spelled_loops, s->arena, key.data, key.length,
                                              sizeof *known, &added);
  ap_text_release(&key);
  if (!known)
    return ap_out_of_memory(s->err);
  if (added) {
    AP_TRY(ap_spelling_of(s->target)->loops(&loops, scratch, s->err, &launches));
    AP_TRY(find_kernels(s, &launches, known));
  }
  return add_launches(s, action, known);
}

static ap_status add_own_kernel(ap_schedule *s, const ap_op *op, ap_arena *scratch,
                                ap_action action) {
  if (!op->def->kernel)
    return ap_fail(s->err, AP_INVALID,
                   "'%s' cannot run: it was declared without a formula or a kernel", op->def->name);
  const ap_spelling *spelling = ap_spelling_of(s->target);
  ap_element element;
  ap_own_kernel kernel = {0};
  ap_launches launches;
  ap_element_start(&element, s->arena);
  op->def->kernel(&element, op, &kernel);
  if (element.failed)
    return ap_out_of_memory(s->err);
  action.num_cuts = (int)element.cuts.count;
  action.cuts = element.cuts.items;
  if (kernel.kind == AP_OWN_ATTENTION)
    AP_TRY(spelling->attention(&kernel.attention, scratch, s->err, &launches));
  else if (kernel.kind == AP_OWN_SCATTER)
    AP_TRY(spelling->scatter(&kernel.scatter, scratch, s->err, &launches));
  else
    AP_TRY(spelling->slices(&kernel.slices, scratch, s->err, &launches));
  spelled found;
  AP_TRY(find_kernels(s, &launches, &found));
  return add_launches(s, action, &found);
}

static ap_status add_product(ap_schedule *s, const ap_op *op, ap_action action) {
  ap_text spec = {0};
  op->def->spec(op, &spec);
  action.opcode = AP_OP_MATMUL;
  action.spec = ap_text_finish(&spec, s->arena);
  return action.spec && AP_PUSH(s->arena, &s->actions, action) ? AP_OK : ap_out_of_memory(s->err);
}

static ap_status add_collective(ap_schedule *s, const ap_op *op, ap_action action) {
  const ap_type *from = op->tensors[0], *to = op->tensors[1];
  action.opcode = AP_OP_COLLECTIVE;
  ap_step_match(op->def->step, from, to, &action.step);
  if (action.step.kind == AP_STEP_ALL_REDUCE)
    action.uses[1].donors[0] = action.uses[0].storage;
  AP_TRY(add_scratch(s, &action, ap_collective_scratch_bytes(action.step.kind, from, to)));
  AP_TRY_PUSH(s->arena, &s->actions, s->err, action);
  return AP_OK;
}

static ap_status add_group(ap_schedule *s, const ap_group *group, ap_arena *scratch,
                           const ap_routine *routine) {
  const ap_op *op = group->op;
  ap_action action = {.opcode = AP_OP_LAUNCH, .origin = group->origin, .routine = routine};
  if (!op)
    return add_loops(s, group, scratch, action);
  action.meshes[0] = op->tensors[0]->layout.mesh;
  action.meshes[1] = ap_result_of(op)->layout.mesh;
  action.num_read = op->num_operands;
  action.num_uses = op->num_operands + op->num_results;
  AP_TRY_NEW(s->arena, action.uses, action.num_uses + 1, s->err);
  for (int i = 0; i < action.num_uses; i++) {
    const ap_value *value = i < op->num_operands ? ap_operand_value(s, op, i)
                                                 : ap_result_value(s, op, i - op->num_operands);
    action.uses[i] = (ap_use){.storage = value->storage, .type = value->type};
  }
  if (op->def->form == AP_FORM_CONTRACT)
    return add_product(s, op, action);
  return op->def->is_step ? add_collective(s, op, action) : add_own_kernel(s, op, scratch, action);
}

static void mark_buckets(ap_schedule *s) {
  for (int64_t i = s->actions.count - 2; i >= 0; i--) {
    ap_action *action = &s->actions.items[i], *next = action + 1;
    if (action->opcode == AP_OP_COLLECTIVE && next->opcode == AP_OP_COLLECTIVE &&
        action->routine == next->routine && ap_in_one_bucket(action->origin, next->origin))
      action->rest_of_bucket = next->rest_of_bucket + 1;
  }
}

ap_status ap_list_actions(ap_schedule *s) {
  for (int64_t i = 0; i < s->groups.count; i++) {
    const ap_group *group = s->groups.items[i];
    bool added;
    ap_routine *routine = ap_map_insert(&s->routines, s->arena, &group->job, sizeof group->job,
                                        sizeof *routine, &added);
    if (!routine)
      return ap_out_of_memory(s->err);
    if (added)
      routine->first = s->actions.count;
    ap_arena scratch = {0};
    ap_status status = add_group(s, group, &scratch, routine);
    ap_arena_release(&scratch);
    AP_TRY(ap_located(s->program, mlirOperationGetLocation(group->origin), status));
    routine->count = s->actions.count - routine->first;
  }
  mark_buckets(s);
  return AP_OK;
}
