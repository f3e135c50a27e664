/* Turns each group into what a rank is asked to do: launches, a library call or a collective. */
#include "base/checked.h"
#include "base/hash.h"
#include "codegen/loops.h"
#include "ir/call.h"
#include "ir/element.h"
#include "runtime/plan/collective.h"

static ap_status add_scratch(ap_schedule *s, ap_action *action, int64_t bytes) {
  if (bytes == 0)
    return AP_OK;
  ap_use *use = &action->uses[action->num_uses++];
  AP_TRY(ap_add_storage(s, bytes, NULL, &use->storage));
  use->bytes.extent = bytes;
  use->storage->is_per_micro_batch = ap_origin_of(action->origin).micro.ptr;
  return AP_OK;
}

/* What a renderer gave, with each kernel as its index. */
typedef struct rendered {
  int count;
  int64_t kernels[AP_MAX_LAUNCHES];
  int64_t scratch_bytes;
} rendered;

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

static ap_status find_kernels(ap_schedule *s, const ap_launches *launches, rendered *out_rendered) {
  *out_rendered = (rendered){.count = launches->count, .scratch_bytes = launches->scratch_bytes};
  for (int i = 0; i < launches->count; i++)
    AP_TRY(find_kernel(s, launches->kernels[i], &out_rendered->kernels[i]));
  return AP_OK;
}

static ap_status name_kernels(ap_schedule *s, ap_action *action, const int64_t *kernels,
                              int count) {
  if (action->num_uses > AP_MAX_KERNEL_BUFFERS || action->instruction.num_cuts > AP_MAX_KERNEL_CUTS)
    return ap_fail(s->err, AP_INVALID, "its kernel is over the limit of %d tensors or %d cuts",
                   AP_MAX_KERNEL_BUFFERS, AP_MAX_KERNEL_CUTS);
  action->instruction.kernels =
      (ap_numbers){count, ap_arena_copy(s->arena, kernels, count, sizeof *kernels)};
  return action->instruction.kernels.items ? AP_OK : ap_out_of_memory(s->err);
}

/* The first launch stands for all in the figures. */
static ap_status add_launches(ap_schedule *s, ap_action action, const rendered *launches) {
  AP_TRY(add_scratch(s, &action, launches->scratch_bytes));
  /* A later launch would read what an earlier one had overwritten. */
  for (int i = 0; launches->count > 1 && i < action.num_uses; i++)
    memset(action.uses[i].donors, 0, sizeof action.uses[i].donors);
  for (int i = 0; i < launches->count; i++) {
    AP_TRY(name_kernels(s, &action, &launches->kernels[i], 1));
    AP_TRY_PUSH(s->arena, &s->actions, s->err, action);
    action.instruction.kernel_bytes = action.instruction.tiles.count = 0;
    action.instruction.refusal = action.instruction.checks = NULL;
  }
  return AP_OK;
}

static ap_status add_loops(ap_schedule *s, const ap_group *group, ap_arena *scratch,
                           ap_action action) {
  ap_loops loops;
  ap_launches launches;
  action.meshes[0] = action.meshes[1] = group->rows->layout.mesh;
  AP_TRY(ap_build_loops(s, group, scratch, &action, &loops));
  if (action.num_uses == action.instruction.num_read)
    return AP_OK;

  ap_text key = {0};
  bool added;
  ap_loops_key(&loops, &key);
  rendered *known = key.failed ? NULL
                               : ap_map_insert(&s->rendered_loops, s->arena, key.data, key.length,
                                               sizeof *known, &added);
  ap_text_release(&key);
  if (!known)
    return ap_out_of_memory(s->err);
  if (added) {
    AP_TRY(ap_renderer_of(s->options.target)->loops(&loops, scratch, s->err, &launches));
    AP_TRY(find_kernels(s, &launches, known));
  }
  return add_launches(s, action, known);
}

/* An op's tensors as its action uses them. */
typedef struct tensor_list {
  int count, num_read;
  ap_strided_value items[AP_MAX_TENSORS + 1];
} tensor_list;

static void list_tensors(const ap_schedule *s, const ap_op *op, tensor_list *list) {
  const ap_value *first = ap_result_value(s, op, 0);
  /* A round's instruction has the counts, and a result has the bytes of the round before. */
  bool is_in_round = op->def->is_routed && ap_own_round(op).counts.ptr;
  list->count = 0;
  for (int i = is_in_round; i < op->num_operands - ap_continues_round(op); i++)
    list->items[list->count++] = ap_strided_value_of(s, ap_operand_value(s, op, i));
  if (first->bias)
    list->items[list->count++] = ap_strided_value_of(s, first->bias);
  list->num_read = list->count;
  for (int i = 0; i < op->num_results; i++)
    list->items[list->count++] =
        ap_strided_value_of(s, first->written_as ? first->written_as : ap_result_value(s, op, i));
}

static ap_status render_own_kernel(ap_schedule *s, const ap_op *op, const tensor_list *tensors,
                                   ap_arena *scratch, ap_action *action, rendered *out_rendered) {
  if (!op->def->kernel)
    return ap_fail(s->err, AP_INVALID,
                   "'%s' cannot run: it was declared without a formula or a kernel", op->def->name);
  const ap_renderer *renderer = ap_renderer_of(s->options.target);
  ap_element element;
  ap_own_kernel kernel = {.on_cuda = s->options.target == AP_TARGET_CUDA};
  ap_launches launches;
  ap_element_start(&element, s->arena);
  op->def->kernel(&element, op, &kernel);
  action->instruction.checks = ap_element_list_checks(&element, s->arena);
  if (element.failed)
    return ap_out_of_memory(s->err);
  action->instruction.num_cuts = kernel.slices.num_cuts = (int)element.cuts.count;
  action->instruction.cuts = element.cuts.items;
  action->instruction.tiles = kernel.tiles;
  for (int i = 0; i < tensors->count; i++) {
    if (!ap_checked_add(action->instruction.kernel_bytes, action->uses[i].bytes.extent,
                        &action->instruction.kernel_bytes))
      action->instruction.kernel_bytes = INT64_MAX;
    if (kernel.kind == AP_OWN_ATTENTION && ap_takes_strided(op, i))
      memcpy(&kernel.attention.orders[i], tensors->items[i].order, sizeof(ap_dim_order));
  }
  if (kernel.kind == AP_OWN_ATTENTION)
    AP_TRY(renderer->attention(&kernel.attention, scratch, s->err, &launches));
  else if (kernel.kind == AP_OWN_SCATTER)
    AP_TRY(renderer->scatter(&kernel.scatter, scratch, s->err, &launches));
  else
    AP_TRY(renderer->slices(&kernel.slices, scratch, s->err, &launches));
  return find_kernels(s, &launches, out_rendered);
}

/* The request of a product that does more than its op says. */
static void add_epilogue(const ap_value *result, ap_call_request *request) {
  char *letters = request->letters[AP_MATMUL_BIAS];
  if (result->bias) {
    memcpy(request->letters[AP_MATMUL_BIAS + 1], letters, sizeof *request->letters);
    memmove(letters, letters + strlen(letters) - 1, 2);
  }
  if (result->written_as && result->written_as->op->def->form == AP_FORM_ACCUMULATE) {
    request->numbers[AP_MATMUL_ACCUMULATES] = true;
    request->num_numbers = AP_MATMUL_NUMBERS;
  }
}

static ap_status add_call(ap_schedule *s, const tensor_list *tensors,
                          const ap_call_request *request, const rendered *fallback,
                          ap_action action) {
  ap_instruction *call = &action.instruction;
  ap_text spec = {0};
  for (int i = 0; i < tensors->count; i++) {
    ap_text_puts(&spec, i == 0 ? "" : i == tensors->num_read ? "->" : ",");
    for (int dim = 0; dim < action.uses[i].type->rank; dim++)
      ap_text_append(&spec, &request->letters[i][tensors->items[i].order[dim]], 1);
  }
  call->opcode = AP_OP_CALL;
  call->name = request->name;
  call->spec = ap_text_finish(&spec, s->arena);
  call->numbers =
      (ap_numbers){request->num_numbers, ap_arena_copy(s->arena, request->numbers,
                                                       request->num_numbers, sizeof(int64_t))};
  if (!call->spec || !call->numbers.items)
    return ap_out_of_memory(s->err);
  if (request->workspace_bytes > 0 && fallback->count > 0 && fallback->scratch_bytes == 0)
    return ap_fail(s->err, AP_FAILED, "the kernels of '%s' do not take its workspace", call->name);
  AP_TRY(add_scratch(s, &action, ap_max(request->workspace_bytes, fallback->scratch_bytes)));
  AP_TRY(name_kernels(s, &action, fallback->kernels, fallback->count));
  AP_TRY_PUSH(s->arena, &s->actions, s->err, action);
  return AP_OK;
}

static ap_status add_call_or_kernel(ap_schedule *s, const ap_op *op, const tensor_list *tensors,
                                    ap_arena *scratch, ap_action action) {
  ap_call_request request = {.on_cuda = s->options.target == AP_TARGET_CUDA,
                             .deterministic = s->options.switches.deterministic};
  rendered kernels = {0};
  if (op->def->call)
    op->def->call(op, &request);
  if (op->def->kernel || !request.name)
    AP_TRY(render_own_kernel(s, op, tensors, scratch, &action, &kernels));
  action.instruction.refusal = request.refusal;
  if (!request.name)
    return add_launches(s, action, &kernels);
  add_epilogue(ap_result_value(s, op, 0), &request);
  return add_call(s, tensors, &request, &kernels, action);
}

static ap_status add_collective(ap_schedule *s, const ap_op *op, ap_action action) {
  const ap_type *from = op->tensors[0], *to = op->tensors[1];
  ap_step_match(op->def->step, from, to, &action.step);
  action.instruction.opcode = AP_OP_COLLECTIVE;
  action.instruction.collective = action.step.kind;
  if (action.step.kind == AP_STEP_ALL_REDUCE && ap_is_whole(&action.uses[0]) &&
      ap_is_whole(&action.uses[1]))
    action.uses[1].donors[0] = action.uses[0].storage;
  AP_TRY(add_scratch(s, &action, ap_collective_scratch_bytes(action.step.kind, from, to)));
  AP_TRY_PUSH(s->arena, &s->actions, s->err, action);
  return AP_OK;
}

static ap_status add_exchange(ap_schedule *s, const ap_op *op, ap_action action) {
  action.instruction.opcode = AP_OP_COLLECTIVE;
  action.instruction.collective = AP_STEP_ALL_TO_ALL;
  action.instruction.returns = op->def->ends_round;
  action.step = (ap_step){.kind = AP_STEP_ALL_TO_ALL, .group = (ap_axes)ap_own_round(op).axes};
  AP_TRY_PUSH(s->arena, &s->actions, s->err, action);
  return AP_OK;
}

static ap_status add_group(ap_schedule *s, const ap_group *group, ap_arena *scratch,
                           const ap_routine *routine) {
  const ap_op *op = group->op;
  ap_action action = {.instruction = {.opcode = AP_OP_LAUNCH,
                                      .is_conditional = group->condition.test,
                                      .is_ragged = group->round},
                      .origin = group->origin,
                      .routine = routine};
  if (!op)
    return add_loops(s, group, scratch, action);
  tensor_list tensors;
  list_tensors(s, op, &tensors);
  action.meshes[0] = op->tensors[0]->layout.mesh;
  action.meshes[1] = ap_result_of(op)->layout.mesh;
  action.instruction.num_read = tensors.num_read;
  action.num_uses = tensors.count;
  AP_TRY_NEW(s->arena, action.uses, action.num_uses + 1, s->err);
  for (int i = 0; i < action.num_uses; i++)
    action.uses[i] = ap_use_of(tensors.items[i].stored);
  if (op->def->exchanges)
    return add_exchange(s, op, action);
  return op->def->is_step ? add_collective(s, op, action)
                          : add_call_or_kernel(s, op, &tensors, scratch, action);
}

static ap_status add_test(ap_schedule *s, const ap_group *group, const ap_routine *routine) {
  const ap_value *test = group->condition.test;
  ap_action action = {.instruction = {.opcode = AP_OP_TEST,
                                      .num_read = 1,
                                      .is_negated = group->condition.is_negated},
                      .origin = group->origin,
                      .routine = routine,
                      .meshes = {test->type->layout.mesh, test->type->layout.mesh},
                      .num_uses = 1};
  AP_TRY_NEW(s->arena, action.uses, 1, s->err);
  *action.uses = ap_use_of(test);
  AP_TRY_PUSH(s->arena, &s->actions, s->err, action);
  return AP_OK;
}

static ap_status add_round(ap_schedule *s, const ap_group *group, const ap_routine *routine) {
  ap_action action = {.origin = group->origin, .routine = routine};
  AP_TRY(ap_describe_round(s, group->round, &action));
  AP_TRY_PUSH(s->arena, &s->actions, s->err, action);
  return AP_OK;
}

static void mark_buckets(ap_schedule *s) {
  for (int64_t i = s->actions.count - 2; i >= 0; i--) {
    ap_action *action = &s->actions.items[i], *next = action + 1;
    action->instruction.joins_next = action->instruction.opcode == AP_OP_COLLECTIVE &&
                                     next->instruction.opcode == AP_OP_COLLECTIVE &&
                                     action->routine == next->routine &&
                                     ap_in_one_bucket(action->origin, next->origin);
    action->rest_of_bucket = action->instruction.joins_next ? next->rest_of_bucket + 1 : 0;
  }
}

ap_status ap_list_actions(ap_schedule *s) {
  ap_condition tested = {0};
  const ap_op *round = NULL;
  for (int64_t i = 0; i < s->groups.count; i++) {
    const ap_group *group = s->groups.items[i];
    bool added;
    ap_routine *routine = ap_map_insert(&s->routines, s->arena, &group->job, sizeof group->job,
                                        sizeof *routine, &added);
    if (!routine)
      return ap_out_of_memory(s->err);
    if (added)
      *routine = (ap_routine){.id = s->routines.count - 1, .first = s->actions.count};
    if (group->condition.test && (added || !ap_same_condition(group->condition, tested)))
      AP_TRY(add_test(s, group, routine));
    tested = added || group->condition.test ? group->condition : tested;
    if (group->round && (added || !ap_name_same_round(group->round, round)))
      AP_TRY(add_round(s, group, routine));
    round = added || group->round ? group->round : round;
    ap_arena scratch = {0};
    ap_status status = add_group(s, group, &scratch, routine);
    ap_arena_release(&scratch);
    AP_TRY(ap_located(s->program, mlirOperationGetLocation(group->origin), status));
    routine->count = s->actions.count - routine->first;
  }
  mark_buckets(s);
  return AP_OK;
}
