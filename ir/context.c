#include "ir/context.h"

#include "dialects/bridge.h"
#include "ir/ops/builtin.h"
#include "ir/verify.h"

void ap_register_dialects(MlirDialectRegistry registry) {
  static const ap_dialect_hooks hooks = {ap_verify_op, ap_verify_module, ap_release_op_table,
                                         &ap_builtin_ops};
  ap_bridge_add_dialects(registry, &hooks);
}

static void load(MlirContext context) {
  static const char *const names[] = {"ap", "plan", "func"};
  MlirDialectRegistry registry = mlirDialectRegistryCreate();
  ap_register_dialects(registry);
  mlirContextAppendDialectRegistry(context, registry);
  mlirDialectRegistryDestroy(registry);
  for (int i = 0; i < AP_COUNT(names); i++)
    mlirContextGetOrLoadDialect(context, ap_ref(names[i]));
}

ap_status ap_load_dialects(MlirContext context, ap_error *err) {
  if (!context.ptr)
    return ap_fail(err, AP_INVALID, "the context is null");
  if (!ap_bridge_owns(context))
    return ap_fail(err, AP_INVALID,
                   "the context comes from another copy of MLIR. Make it with the mlir* functions "
                   "that libautopar exports, and link no other MLIR library");
  if (!ap_bridge_is_loaded(context))
    load(context);
  return AP_OK;
}

MlirContext ap_context_create(void) {
  MlirContext context = mlirContextCreateWithThreading(false);
  load(context);
  return context;
}
