/* From source text to a plan, in a context of its own, with diagnostics turned into an error. */
#include "autopar/compiler.h"

#include <mlir-c/Diagnostics.h>
#include <stdlib.h>

#include "autopar/runtime.h"
#include "codegen/plan_writer.h"
#include "dialects/bridge.h"
#include "ir/verify.h"
#include "passes/driver/source.h"
#include "passes/passes.h"
#include "runtime/plan/check.h"

typedef struct compilation {
  const char *name;
  ap_error *err;
  ap_status status;
  ap_plan *plan;
  AP_VEC(const char *) warnings;
} compilation;

/* Keeps the first error, since the later ones tend to follow from it. */
static MlirLogicalResult collect(MlirDiagnostic diagnostic, void *user_data) {
  compilation *c = user_data;
  MlirDiagnosticSeverity severity = mlirDiagnosticGetSeverity(diagnostic);
  if (c->status != AP_OK || (severity != MlirDiagnosticError && severity != MlirDiagnosticWarning))
    return mlirLogicalResultSuccess();
  ap_text text = {0};
  ap_location_print(&text, mlirDiagnosticGetLocation(diagnostic));
  ap_text_printf(&text, "%s: ", text.length > 0 ? "" : c->name);
  mlirDiagnosticPrint(diagnostic, ap_append_ref, &text);
  const char *message = ap_text_finish(&text, &c->plan->arena);
  if (message && severity == MlirDiagnosticError)
    c->status = ap_fail(c->err, AP_INVALID, "%s", message);
  else if (!message || !AP_PUSH(&c->plan->arena, &c->warnings, message))
    c->status = ap_out_of_memory(c->err);
  return mlirLogicalResultSuccess();
}

static ap_status failure_of(const compilation *c) {
  return c->status != AP_OK ? c->status
                            : ap_fail(c->err, AP_INVALID, "%s: cannot compile it", c->name);
}

static ap_status record_settings(ap_plan *plan, const ap_options *options, ap_error *err) {
  AP_VEC(ap_setting) settings = {0};
  const ap_option_info *info;
  for (int i = 0; (info = ap_option_info_at(i)); i++) {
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

static ap_status compile_module(compilation *c, MlirModule module, const ap_options *options,
                                bool strip) {
  MlirPassManager manager = mlirPassManagerCreate(mlirModuleGetContext(module));
  if (strip)
    ap_add_pass(mlirPassManagerGetAsOpPassManager(manager), "ap-strip-layouts", options);
  ap_add_pipeline(mlirPassManagerGetAsOpPassManager(manager), options, true);
  MlirLogicalResult result = mlirPassManagerRunOnOp(manager, mlirModuleGetOperation(module));
  mlirPassManagerDestroy(manager);
  if (mlirLogicalResultIsFailure(result) || c->status != AP_OK)
    return failure_of(c);

  AP_TRY(ap_write_plan(mlirModuleGetOperation(module), c->plan, c->err));
  AP_TRY(record_settings(c->plan, options, c->err));
  c->plan->num_warnings = c->warnings.count;
  c->plan->warnings = c->warnings.items;
  return ap_plan_check(c->plan, c->err);
}

static ap_status compile_source(compilation *c, MlirStringRef source, const ap_options *options,
                                bool strip) {
  MlirContext context = ap_context_create();
  mlirContextAttachDiagnosticHandler(context, collect, c, NULL);
  MlirModule module = ap_bridge_parse(context, source, c->name);
  ap_status status = module.ptr ? compile_module(c, module, options, strip) : failure_of(c);
  if (module.ptr)
    mlirModuleDestroy(module);
  mlirContextDestroy(context);
  return status;
}

static ap_status compile(const void *bytes, size_t size, const char *name,
                         const ap_options *options, bool strip, ap_error *err, ap_plan **out_plan) {
  compilation c = {.name = name, .err = err, .plan = calloc(1, sizeof(ap_plan))};
  char *source = ap_prepare_source(bytes, size, name, err, &size);
  ap_status status = !source ? AP_INVALID
                     : !c.plan
                         ? ap_out_of_memory(err)
                         : compile_source(&c, mlirStringRefCreate(source, size), options, strip);
  free(source);
  if (status != AP_OK)
    ap_plan_destroy(c.plan);
  *out_plan = status == AP_OK ? c.plan : NULL;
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
  for (int64_t i = 0; status == AP_OK && i < options->given.count; i++) {
    ap_setting given = options->given.items[i];
    if (!ap_option_spreads_work(given.name))
      status = ap_options_set(plain, given.name, given.value, err);
  }
  if (status == AP_OK)
    status = compile(source, size, name, plain, true, err, out_plan);
  ap_options_destroy(plain);
  return status;
}
