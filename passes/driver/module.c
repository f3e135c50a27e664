/* What an embedder does with a module in its own context: parse it, run passes on it, and read its
 * param-grad list. */
#include <stdlib.h>

#include "dialects/bridge.h"
#include "ir/diagnostics.h"
#include "ir/function.h"
#include "ir/op.h"
#include "passes/driver/module.h"
#include "passes/driver/source.h"

ap_status ap_parse(MlirContext context, const void *source, size_t size, const char *name,
                   ap_error *err, MlirModule *out_module) {
  *out_module = (MlirModule){0};
  AP_TRY(ap_load_dialects(context, err));
  char *text = ap_prepare_source(source, size, name, err, &size);
  if (!text)
    return AP_INVALID;
  ap_listener listener = {.context = context, .name = name, .err = err};
  ap_listener_start(&listener);
  MlirModule module = ap_bridge_parse(context, mlirStringRefCreate(text, size), name);
  ap_status status = ap_listener_stop(&listener, module.ptr);
  free(text);
  if (status == AP_OK)
    *out_module = module;
  else if (module.ptr)
    mlirModuleDestroy(module);
  return status;
}

ap_status ap_accept_module(MlirModule module, ap_error *err) {
  if (!module.ptr)
    return ap_fail(err, AP_INVALID, "the module is null");
  AP_TRY(ap_load_dialects(mlirModuleGetContext(module), err));
  ap_listener listener = {.context = mlirModuleGetContext(module), .name = AP_UNNAMED, .err = err};
  ap_listener_start(&listener);
  return ap_listener_stop(&listener, mlirOperationVerify(mlirModuleGetOperation(module)));
}

ap_status ap_run_passes(MlirPassManager manager, MlirModule module, ap_error *err) {
  AP_TRY(ap_accept_module(module, err));
  if (!manager.ptr || !ap_bridge_manages(manager, mlirModuleGetContext(module)))
    return ap_fail(err, AP_INVALID, "the pass manager is not of the module's context");
  ap_listener listener = {.context = mlirModuleGetContext(module), .name = AP_UNNAMED, .err = err};
  ap_listener_start(&listener);
  MlirLogicalResult result = mlirPassManagerRunOnOp(manager, mlirModuleGetOperation(module));
  return ap_listener_stop(&listener, mlirLogicalResultIsSuccess(result));
}

typedef AP_VEC(ap_param_grad) entries;

static ap_status add_entry(ap_program *program, MlirOperation function, MlirOperation op,
                           entries *list) {
  ap_param_grad entry = {.param = mlirOperationGetOperand(op, 0)};
  if (!mlirBlockEqual(mlirBlockArgumentGetOwner(entry.param), ap_body_of(function)))
    return ap_fail_at(program, mlirOperationGetLocation(op),
                      "'ap.param_grad' needs an argument of the function");
  const char *name =
      ap_function_name(program, function, AP_ARGUMENTS, mlirBlockArgumentGetArgNumber(entry.param));
  if (!name)
    return ap_out_of_memory(&program->error);
  entry.name = ap_string_of(ap_string_attr(program->context, name));
  if (mlirOperationGetNumOperands(op) > 1)
    entry.grad = mlirOperationGetOperand(op, 1);
  AP_TRY_PUSH(&program->arena, list, &program->error, entry);
  return AP_OK;
}

static ap_status add_entries(ap_program *program, MlirOperation function, MlirOperation parent,
                             entries *list) {
  AP_FOR_EACH_BLOCK (block, parent)
    AP_FOR_EACH_OP (op, block)
      AP_TRY(ap_has_form(program, op, AP_FORM_PARAM_GRAD)
                 ? add_entry(program, function, op, list)
                 : add_entries(program, function, op, list));
  return AP_OK;
}

static ap_status read_entries(ap_program *program, ap_param_grad **out_entries,
                              int64_t *out_count) {
  if (ap_program_is_lowered(program))
    return ap_fail(&program->error, AP_INVALID,
                   "the param-grad list ends with --ap-lower-to-plan: read it before that pass, "
                   "or list the plan's tensors");
  MlirOperation function;
  entries list = {0};
  AP_TRY(ap_find_entry(program, &function));
  AP_TRY(add_entries(program, function, function, &list));
  *out_entries = calloc((size_t)list.count + 1, sizeof(ap_param_grad));
  if (!*out_entries)
    return ap_out_of_memory(&program->error);
  for (; *out_count < list.count; ++*out_count)
    (*out_entries)[*out_count] = list.items[*out_count];
  return AP_OK;
}

ap_status ap_read_param_grads(MlirModule module, ap_error *err, ap_param_grad **out_entries,
                              int64_t *out_count) {
  *out_entries = NULL;
  *out_count = 0;
  AP_TRY(ap_accept_module(module, err));
  ap_program program;
  ap_status status = ap_program_open(&program, mlirModuleGetOperation(module));
  if (status == AP_OK)
    status = read_entries(&program, out_entries, out_count);
  if (status != AP_OK)
    ap_error_at(err, program.error_location, &program.error);
  ap_program_close(&program);
  return status;
}
