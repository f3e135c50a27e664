/* Lists the tensors that a plan is fed and gives. */
#include "codegen/schedule.h"
#include "ir/seeds.h"
#include "runtime/plan/query.h"

static ap_status bind(ap_schedule *s, const char *name, ap_binding_role role, ap_value *value) {
  if (!name)
    return ap_out_of_memory(s->err);
  ap_bound bound = {{.name = name, .role = role}, mlirValueGetLocation(value->handle), value};
  AP_TRY_PUSH(s->arena, &s->bindings, s->err, bound);
  return AP_OK;
}

static ap_status bind_argument(ap_schedule *s, int64_t index) {
  MlirOperation function = s->function;
  ap_binding_role role = ap_argument_is(function, index, "ap.state")    ? AP_BINDING_STATE
                         : ap_argument_is(function, index, "ap.param")  ? AP_BINDING_PARAM
                         : ap_argument_is(function, index, "ap.buffer") ? AP_BINDING_BUFFER
                                                                        : AP_BINDING_INPUT;
  ap_value *value = ap_value_of(s, mlirBlockGetArgument(ap_body_of(function), index));
  if (role == AP_BINDING_INPUT && value->storage->is_updated)
    return ap_fail_at(
        s->program, mlirValueGetLocation(value->handle),
        "ap.update writes this argument, which is not marked ap.buffer, ap.param or ap.state");
  AP_TRY(bind(s, ap_function_name(s->program, function, AP_ARGUMENTS, index), role, value));

  ap_binding *binding = &s->bindings.items[s->bindings.count - 1].binding;
  binding->is_batch = ap_argument_is(function, index, "ap.batch");
  ap_operand_hint seeds = ap_seeds_of(function, index);
  binding->center = seeds.center;
  binding->spread = seeds.spread;
  binding->index_bound = seeds.index_bound;
  return AP_OK;
}

/* An output file holds results, parameters, buffers and gradients side by side. */
static ap_status check_output_names(ap_schedule *s) {
  ap_map names = {0};
  for (int64_t i = 0; i < s->bindings.count; i++) {
    const ap_binding *binding = &s->bindings.items[i].binding;
    if (binding->role == AP_BINDING_INPUT || binding->role == AP_BINDING_STATE ||
        binding->role == AP_BINDING_SKIPPED ||
        (ap_role_is_held(binding->role) && ap_argument_is(s->function, i, "ap.copy")))
      continue;
    const char *name = ap_arena_printf(s->arena, "%s%s", binding->name,
                                       binding->role == AP_BINDING_GRADIENT ? ".grad" : "");
    bool added;
    if (!name || !ap_map_insert(&names, s->arena, name, strlen(name), 0, &added))
      return ap_out_of_memory(s->err);
    if (!added)
      return ap_fail_at(s->program, s->bindings.items[i].location,
                        "two outputs of training would be named '%s'; rename one", name);
  }
  return AP_OK;
}

ap_status ap_list_bindings(ap_schedule *s) {
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(ap_body_of(s->function)); i++)
    AP_TRY(bind_argument(s, i));
  MlirOperation exit = ap_return_of(s->function);
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(exit); i++)
    AP_TRY(bind(s, ap_function_name(s->program, s->function, AP_RESULTS, i),
                ap_is_set(ap_function_get(s->function, AP_RESULTS, i, "ap.skipped"))
                    ? AP_BINDING_SKIPPED
                    : AP_BINDING_RESULT,
                ap_value_of(s, mlirOperationGetOperand(exit, i))));
  if (!ap_get(s->function, "ap.learning_rate").ptr)
    return AP_OK;
  for (int64_t i = 0; i < s->num_ops; i++) {
    const ap_op *op = &s->ops[i];
    if (op->def->form != AP_FORM_PARAM_GRAD || op->num_operands < 2)
      continue;
    intptr_t param = mlirBlockArgumentGetArgNumber(mlirOperationGetOperand(op->handle, 0));
    if (!ap_argument_is(s->function, param, "ap.copy"))
      AP_TRY(bind(s, s->bindings.items[param].binding.name, AP_BINDING_GRADIENT,
                  ap_operand_value(s, op, 1)));
  }
  return check_output_names(s);
}
