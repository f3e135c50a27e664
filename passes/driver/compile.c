/* From source text or a module to a plan. */
#include "autopar/compiler.h"

#include <stdlib.h>

#include "autopar/runtime.h"
#include "codegen/plan_writer.h"
#include "ir/context.h"
#include "ir/diagnostics.h"
#include "ir/function.h"
#include "passes/driver/module.h"
#include "passes/passes.h"
#include "runtime/io/ties.h"
#include "runtime/plan/check.h"

static ap_status record_settings(ap_plan *plan, const ap_options *options, ap_error *err) {
  AP_VEC(ap_setting) settings = {0};
  for (int64_t i = 0; i < plan->num_settings; i++)
    AP_TRY_PUSH(&plan->arena, &settings, err, plan->settings[i]);
  const ap_option_info *info;
  for (int i = 0; options && (info = ap_option_info_at(i)); i++) {
    const char *value = ap_options_get(options, info->name);
    if (!value)
      continue;
    ap_setting setting = {info->name, ap_arena_string(&plan->arena, value, strlen(value))};
    if (!setting.value)
      return ap_out_of_memory(err);
    AP_TRY_PUSH(&plan->arena, &settings, err, setting);
  }
  plan->num_settings = settings.count;
  plan->settings = settings.items;
  return AP_OK;
}

/* Read before the passes, which need not keep the mark. ap-annotate refuses a wrong one. */
static ap_status record_ties(ap_plan *plan, MlirModule module, ap_error *err) {
  AP_VEC(ap_setting) ties = {0};
  AP_FOR_EACH_OP (op, mlirModuleGetBody(module)) {
    MlirAttribute arguments = ap_is_function(op) ? ap_get(op, "arg_attrs") : (MlirAttribute){0};
    for (intptr_t i = 0; arguments.ptr && i < mlirArrayAttrGetNumElements(arguments); i++) {
      MlirStringRef name = ap_string_of(ap_function_get(op, AP_ARGUMENTS, i, "ap.name"));
      MlirAttribute others = ap_function_get(op, AP_ARGUMENTS, i, "ap.tied");
      bool is_list = name.length > 0 && others.ptr && mlirAttributeIsAArray(others);
      for (intptr_t j = 0; is_list && j < mlirArrayAttrGetNumElements(others); j++) {
        MlirStringRef other = ap_string_of(mlirArrayAttrGetElement(others, j));
        ap_setting tie = {ap_arena_printf(&plan->arena, AP_TIE_PREFIX "%.*s", AP_REF_ARGS(name)),
                          ap_arena_printf(&plan->arena, "%.*s", AP_REF_ARGS(other))};
        if (!tie.name || !tie.value || !AP_PUSH(&plan->arena, &ties, tie))
          return ap_out_of_memory(err);
      }
    }
  }
  plan->num_settings = ties.count;
  plan->settings = ties.items;
  return AP_OK;
}

static ap_status write_plan(MlirModule module, const ap_options *options, ap_plan *plan,
                            ap_error *err) {
  AP_TRY(ap_write_plan(mlirModuleGetOperation(module), plan, err));
  AP_TRY(record_settings(plan, options, err));
  if (options && options->values.cluster) {
    plan->cluster = ap_arena_copy(&plan->arena, options->values.cluster, 1, sizeof(ap_cluster));
    if (!plan->cluster)
      return ap_out_of_memory(err);
  }
  return ap_plan_check(plan, err);
}

static ap_status hand_over(ap_status status, ap_plan *plan, ap_plan **out_plan) {
  if (status != AP_OK)
    ap_plan_destroy(plan);
  *out_plan = status == AP_OK ? plan : NULL;
  return status;
}

ap_status ap_plan_from_module(MlirModule module, const ap_options *options, ap_error *err,
                              ap_plan **out_plan) {
  *out_plan = NULL;
  AP_TRY(ap_accept_module(module, err));
  ap_plan *plan = calloc(1, sizeof *plan);
  return hand_over(plan ? write_plan(module, options, plan, err) : ap_out_of_memory(err), plan,
                   out_plan);
}

/* Rewrites the module, and keeps the passes' warnings in the plan. */
static ap_status lower(MlirModule module, const char *name, const ap_options *options, bool strip,
                       ap_plan *plan, ap_error *err) {
  AP_TRY(record_ties(plan, module, err));
  ap_listener listener = {
      .context = mlirModuleGetContext(module), .name = name, .err = err, .arena = &plan->arena};
  MlirPassManager manager = mlirPassManagerCreate(listener.context);
  ap_add_compilation(manager, options, strip);
  ap_listener_start(&listener);
  MlirLogicalResult result = mlirPassManagerRunOnOp(manager, mlirModuleGetOperation(module));
  mlirPassManagerDestroy(manager);
  AP_TRY(ap_listener_stop(&listener, mlirLogicalResultIsSuccess(result)));
  plan->num_warnings = listener.warnings.count;
  plan->warnings = listener.warnings.items;
  return write_plan(module, options, plan, err);
}

/* Takes the module. */
static ap_status compile_module(MlirModule module, const char *name, const ap_options *options,
                                bool strip, ap_error *err, ap_plan **out_plan) {
  ap_plan *plan = calloc(1, sizeof *plan);
  ap_status status = plan ? lower(module, name, options, strip, plan, err) : ap_out_of_memory(err);
  mlirModuleDestroy(module);
  return hand_over(status, plan, out_plan);
}

ap_status ap_compile_module(MlirModule module, const ap_options *options, ap_error *err,
                            ap_plan **out_plan) {
  *out_plan = NULL;
  AP_TRY(ap_accept_module(module, err));
  MlirModule copy = mlirModuleFromOperation(mlirOperationClone(mlirModuleGetOperation(module)));
  return compile_module(copy, AP_UNNAMED, options, false, err, out_plan);
}

static ap_status compile(const void *source, size_t size, const char *name,
                         const ap_options *options, bool strip, ap_error *err, ap_plan **out_plan) {
  MlirContext context = ap_context_create();
  MlirModule module;
  *out_plan = NULL;
  ap_status status = ap_parse(context, source, size, name, err, &module);
  if (status == AP_OK)
    status = compile_module(module, name, options, strip, err, out_plan);
  mlirContextDestroy(context);
  return status;
}

ap_status ap_compile(const void *source, size_t size, const char *name, const ap_options *options,
                     ap_error *err, ap_plan **out_plan) {
  return compile(source, size, name, options, false, err, out_plan);
}

ap_status ap_compile_reference(const void *source, size_t size, const char *name,
                               const ap_options *options, ap_error *err, ap_plan **out_plan) {
  ap_options *plain;
  *out_plan = NULL;
  ap_status status = ap_options_create(err, &plain);
  for (int64_t i = 0; status == AP_OK && options && i < options->given.count; i++) {
    ap_setting given = options->given.items[i];
    if (!ap_option_spreads_work(given.name) ||
        (options->values.independent && strcmp(given.name, "micro-batches") == 0))
      status = ap_options_set(plain, given.name, given.value, err);
  }
  if (status == AP_OK)
    status = compile(source, size, name, plain, true, err, out_plan);
  ap_options_destroy(plain);
  return status;
}
