/* Reads and checks an update function once, for all the parameters that it serves. */
#include "passes/train/update.h"

static bool is_state(MlirOperation function, intptr_t argument) {
  return ap_argument_is(function, argument, "ap.state");
}

static ap_status number(ap_program *program, ap_map *numbers, MlirValue value, int index,
                        ap_update_function *f) {
  int *slot = ap_map_insert(numbers, &program->arena, &value, sizeof value, sizeof *slot, NULL);
  if (!slot)
    return ap_out_of_memory(&program->error);
  *slot = index;
  AP_TRY(ap_value_type(program, value, &f->types[index]));
  if (f->types[index]->layout.mesh)
    return ap_fail_at(program, mlirValueGetLocation(value),
                      "an update function has no layouts: it follows each gradient's");
  return AP_OK;
}

static int number_of(const ap_map *numbers, MlirValue value) {
  return *(const int *)ap_map_find(numbers, &value, sizeof value);
}

static ap_status index_op(ap_program *program, ap_map *numbers, MlirOperation handle,
                          ap_update_function *f) {
  MlirLocation location = mlirOperationGetLocation(handle);
  const ap_op_def *def = ap_row_of(program, handle);
  if (!def || !def->rule || def->is_random || ap_changes_layout(def) ||
      mlirOperationGetNumResults(handle) != 1)
    return ap_fail_at(
        program, location,
        "an update function can have only ops that compute one result, and draw nothing");
  int index = f->num_arguments + f->num_ops;
  ap_update_op *node = &f->ops[f->num_ops++];
  AP_TRY(ap_read_op(program, handle, &node->op));
  AP_TRY(number(program, numbers, mlirOperationGetResult(handle, 0), index, f));
  AP_TRY_NEW(&program->arena, node->operands, node->op.num_operands, &program->error);
  f->is_shared[index] = f->types[index]->rank == 0;
  for (int i = 0; i < node->op.num_operands; i++) {
    node->operands[i] = number_of(numbers, mlirOperationGetOperand(handle, i));
    f->is_shared[index] &= f->is_shared[node->operands[i]];
  }
  if (ap_is_elementwise(f) && !f->is_shared[index] && def->form != AP_FORM_ELEMENTS)
    return ap_fail_at(program, location,
                      "an update function of scalars serves each element, so it cannot have '%s'. "
                      "Give it the parameter's shape",
                      def->name);
  return AP_OK;
}

/* An outer product costs no more than an elementwise op. */
static bool is_heavy(const ap_op *op) {
  return op->def->form == AP_FORM_CONTRACT &&
         op->def->flops(op) > 2 * (double)ap_type_elements(ap_result_of(op));
}

static bool needs_only_dealt(const ap_update_function *f, const ap_update_op *node) {
  for (int i = 0; i < node->op.num_operands; i++)
    if (!f->is_shared[node->operands[i]] && node->operands[i] < f->num_arguments + f->first_dealt)
      return false;
  return true;
}

static void find_dealt(ap_update_function *f) {
  f->first_dealt = f->after_dealt = f->num_ops;
  for (int i = f->num_ops - 1; i >= 0; i--)
    if (is_heavy(&f->ops[i].op)) {
      f->after_dealt = f->first_dealt == f->num_ops ? i + 1 : f->after_dealt;
      f->first_dealt = i;
    }
  /* What the products' results become is no larger, and fewer values have to go back. */
  while (f->after_dealt < f->num_ops && needs_only_dealt(f, &f->ops[f->after_dealt]) &&
         ap_type_elements(ap_result_of(&f->ops[f->after_dealt].op)) > 1)
    f->after_dealt++;
}

ap_status ap_index_update_function(ap_program *program, const MlirValue *next,
                                   ap_update_function *f) {
  ap_error *err = &program->error;
  ap_operations ops;
  AP_TRY(ap_list_operations(f->body, &program->arena, err, &ops));
  f->num_arguments = (int)mlirBlockGetNumArguments(f->body);
  f->num_settings = f->num_arguments - AP_FIRST_STATE - f->num_states;
  AP_TRY_NEW(&program->arena, f->ops, ops.count, err);
  AP_TRY_NEW(&program->arena, f->types, f->num_arguments + ops.count, err);
  AP_TRY_NEW(&program->arena, f->is_shared, f->num_arguments + ops.count, err);
  AP_TRY_NEW(&program->arena, f->next, 1 + f->num_states, err);
  ap_map numbers = {0};
  for (int i = 0; i < f->num_arguments; i++) {
    AP_TRY(number(program, &numbers, mlirBlockGetArgument(f->body, i), i, f));
    f->is_shared[i] = i >= AP_FIRST_STATE + f->num_states;
  }
  for (int64_t i = 0; i < ops.count; i++)
    if (!mlirOperationEqual(ops.items[i], mlirBlockGetTerminator(f->body)))
      AP_TRY(index_op(program, &numbers, ops.items[i], f));
  for (int i = 0; i <= f->num_states; i++)
    f->next[i] = number_of(&numbers, next[i]);
  find_dealt(f);
  return AP_OK;
}

static bool has_its_types(const ap_update_function *f) {
  const ap_type *const *types = f->types;
  bool fits = types[AP_WEIGHT]->dtype == AP_F32 && types[AP_GRADIENT] == types[AP_WEIGHT] &&
              types[f->next[0]] == types[AP_WEIGHT];
  for (int i = 0; i < f->num_states; i++)
    fits &= types[f->next[1 + i]] == types[AP_FIRST_STATE + i] &&
            (!ap_is_elementwise(f) || types[AP_FIRST_STATE + i]->rank == 0);
  for (int i = AP_FIRST_STATE + f->num_states; i < f->num_arguments; i++)
    fits &= types[i]->rank == 0 && types[i]->dtype == AP_F32;
  return fits;
}

static ap_status refuse_signature(ap_program *program, MlirOperation function) {
  return ap_fail_at(program, mlirOperationGetLocation(function),
                    "an update function takes a weight and its gradient in f32, then each state "
                    "marked ap.state, then any f32 scalars of its group. It returns the next "
                    "weight and each next state");
}

static ap_status name_states(ap_program *program, MlirOperation function, ap_update_function *f) {
  AP_TRY_NEW(&program->arena, f->state_names, f->num_states, &program->error);
  for (int i = 0; i < f->num_states; i++) {
    f->state_names[i] = ap_function_name(program, function, AP_ARGUMENTS, AP_FIRST_STATE + i);
    if (!f->state_names[i])
      return ap_out_of_memory(&program->error);
    for (int j = 0; j < i; j++)
      if (strcmp(f->state_names[i], f->state_names[j]) == 0)
        return ap_fail_at(program, mlirOperationGetLocation(function), "two states are named '%s'",
                          f->state_names[i]);
  }
  return AP_OK;
}

ap_status ap_read_update_function(ap_program *program, MlirOperation function,
                                  ap_update_function *out_function) {
  ap_update_function *f = out_function;
  *f = (ap_update_function){.body = ap_body_of(function)};
  intptr_t count = mlirBlockGetNumArguments(f->body);
  while (AP_FIRST_STATE + f->num_states < count &&
         is_state(function, AP_FIRST_STATE + f->num_states))
    f->num_states++;
  if (!ap_is_straight_line(function) || count < AP_FIRST_STATE ||
      mlirOperationGetNumOperands(ap_return_of(function)) != 1 + f->num_states)
    return refuse_signature(program, function);
  for (intptr_t i = AP_FIRST_STATE + f->num_states; i < count; i++)
    if (is_state(function, i))
      return refuse_signature(program, function);
  MlirValue *next;
  AP_TRY_NEW(&program->arena, next, 1 + f->num_states, &program->error);
  for (int i = 0; i <= f->num_states; i++)
    next[i] = mlirOperationGetOperand(ap_return_of(function), i);
  AP_TRY(name_states(program, function, f));
  AP_TRY(ap_index_update_function(program, next, f));
  return has_its_types(f) ? AP_OK : refuse_signature(program, function);
}

ap_status ap_read_group(MlirOperation function, int64_t argument, ap_error *err,
                        int64_t *out_group) {
  MlirAttribute group = ap_function_get(function, AP_ARGUMENTS, argument, "ap.group");
  *out_group = ap_count_of(group);
  if (!group.ptr)
    return AP_OK;
  if (*out_group < 0 || *out_group >= AP_MAX_GROUPS ||
      !ap_argument_is(function, argument, "ap.param"))
    return ap_fail(err, AP_INVALID, "ap.group belongs on an ap.param, and is from 0 to %d",
                   AP_MAX_GROUPS - 1);
  return AP_OK;
}
