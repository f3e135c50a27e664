/* What MLIR's C API cannot do: dialects with their own syntax, named passes with options, and the
 * opt driver. Every decision is forwarded to C. */
#ifndef AP_DIALECTS_BRIDGE_H
#define AP_DIALECTS_BRIDGE_H

#include <mlir-c/IR.h>
#include <mlir-c/Pass.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "autopar/options.h"

/* The verifiers emit their own diagnostics. */
typedef struct ap_dialect_hooks {
  bool (*verify_op)(MlirOperation op);
  /* Runs on a module that has a mesh, after each of its ops has been verified alone. */
  bool (*verify_module)(MlirOperation module);
  /* Frees what ap_bridge_state() holds, which may be NULL, when the context ends. */
  void (*release_state)(void *state);
  const struct ap_op_table *builtin_ops; /* static; the bridge only keeps it */
} ap_dialect_hooks;

/* Adds ap, plan, and the stock dialects that programs may use. `hooks` must be static. */
void ap_bridge_add_dialects(MlirDialectRegistry registry, const ap_dialect_hooks *hooks);
const ap_dialect_hooks *ap_bridge_hooks(MlirContext context);
/* A slot that belongs to the context, and starts as NULL. */
void **ap_bridge_state(MlirContext context);
/* Makes an op of that name parse, with `verify_op` as its verifier if it had no definition. False
 * if its dialect cannot be extended. */
bool ap_bridge_define_op(MlirContext context, const char *name);
/* Whether this copy of MLIR made the context, and whether the dialects are loaded in it. */
bool ap_bridge_owns(MlirContext context);
bool ap_bridge_is_loaded(MlirContext context);

/* The parameters of #ap.dist. `dims` is an array of arrays of axis names, and `pending` an array of
 * axis names. `reduction` is the string "sum", "max" or "min". */
typedef struct ap_dist_fields {
  MlirAttribute mesh, dims, reduction, pending;
} ap_dist_fields;

MlirAttribute ap_bridge_dist_get(ap_dist_fields fields);
/* False if `attribute` is of another kind. */
bool ap_bridge_dist_read(MlirAttribute attribute, ap_dist_fields *out_fields);

/* Text, which must be followed by a zero byte, or bytecode. A null module on failure. */
MlirModule ap_bridge_parse(MlirContext context, MlirStringRef source, const char *name);

/* A pass on a module, or a pipeline of them: it has `run` or `populate`. */
typedef struct ap_pass_def {
  const char *name, *summary;
  /* Lists the options that it takes; NULL after the last. */
  const ap_option_info *(*option_at)(const struct ap_pass_def *def, int index);
  bool (*run)(const struct ap_pass_def *def, MlirOperation module, const ap_options *options);
  void (*populate)(MlirOpPassManager manager, const ap_options *options);
} ap_pass_def;

/* Makes a pass or pipeline known to the command line and to textual pipelines. `def` is static. */
void ap_bridge_register_pass(const ap_pass_def *def);

/* Appends a pass, with those of the settings that it takes. */
void ap_bridge_add_pass(MlirOpPassManager manager, const ap_pass_def *def, int64_t count,
                        const ap_setting *settings);

/* What MLIR would abort for, or not check at all. */
bool ap_bridge_takes_modules(MlirOpPassManager manager);
bool ap_bridge_manages(MlirPassManager manager, MlirContext context);

/* The C API emits only errors. */
void ap_bridge_warn(MlirLocation location, const char *message);

typedef struct ap_opt_hooks {
  /* Gives the text or bytecode of the file, which the caller frees, or NULL and an error. */
  char *(*load)(const char *path, const char *name, ap_error *err, size_t *out_size);
  /* The name to suggest after an error with this message, or NULL. */
  const char *(*suggest)(MlirContext context, const char *message);
} ap_opt_hooks;

/* MLIR's opt driver, with the stock flags and general passes. Returns the exit status. */
int ap_bridge_opt_main(int argc, char **argv, MlirDialectRegistry registry, ap_opt_hooks hooks);

#ifdef __cplusplus
}
#endif

#endif
