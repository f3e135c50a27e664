/* autopar inside a framework's own MLIR context and pass manager.
 *
 * Every mlir* function that touches these objects must be the one that libautopar exports: a second
 * copy of MLIR in the process has other type ids, and its objects do not mix with these. A context
 * is for one thread at a time. docs/embedding.md has a whole example. */
#ifndef AUTOPAR_EMBED_H
#define AUTOPAR_EMBED_H

#include <mlir-c/IR.h>
#include <mlir-c/Pass.h>
#include <stddef.h>
#include <stdint.h>

#include "autopar/options.h"
#include "autopar/status.h"

AP_BEGIN_DECLS

typedef struct ap_plan ap_plan;

/* Adds the dialects `ap` and `plan`, and the stock `func` and `scf`. Borrows `registry`. */
void ap_register_dialects(MlirDialectRegistry registry);

/* Registers those dialects in `context`, and loads them. Calling it again does no harm. Fails if
 * the caller's mlir* functions, which made `context`, are not libautopar's. */
AP_NODISCARD ap_status ap_load_dialects(MlirContext context, ap_error *err);

/* Parses and verifies the `size` bytes of `source`, text or bytecode. Messages call it `name`.
 *
 * Borrows its arguments. The caller owns `*out_module` and frees it with mlirModuleDestroy(),
 * before the context. On failure it is null. */
AP_NODISCARD ap_status ap_parse(MlirContext context, const void *source, size_t size,
                                const char *name, ap_error *err, MlirModule *out_module);

/* Appends the pass with that flag, such as "ap-fold-reshard", to a manager of modules. Copies those
 * of the options that the pass takes; `options` may be NULL. The manager owns the pass. */
AP_NODISCARD ap_status ap_add_pass(MlirOpPassManager manager, const char *name,
                                   const ap_options *options, ap_error *err);

/* The name of pass number `index`, counting from 0, of the pipeline that `options` call for; NULL
 * after the last. Static. `options` may be NULL. */
const char *ap_pipeline_pass(const ap_options *options, int index);

/* Appends all of those passes, as --ap-pipeline does. */
AP_NODISCARD ap_status ap_add_pipeline(MlirOpPassManager manager, const ap_options *options,
                                       ap_error *err);

/* Makes the passes known to mlirParsePassPipeline(). This alone touches global state: MLIR's own
 * table of pass names. Call it before other threads use MLIR. Calling it again does no harm. */
void ap_register_passes(void);

/* mlirPassManagerRunOnOp(), with the first error of any pass returned rather than printed. Warnings
 * go to the context's handlers. Borrows both; after a failure the module may be half rewritten. */
AP_NODISCARD ap_status ap_run_passes(MlirPassManager manager, MlirModule module, ap_error *err);

/* An entry of the param-grad list. The values belong to the module, until it is next rewritten. */
typedef struct ap_param_grad {
  MlirStringRef name; /* owned by the context */
  MlirValue param;    /* an argument of the function */
  MlirValue grad;     /* null if the parameter has no gradient */
} ap_param_grad;

/* Reads the list as it now stands: from --ap-autodiff until --ap-lower-to-plan, or as the program
 * wrote it. Borrows `module`. The caller owns `*out_entries` and frees it with free(). */
AP_NODISCARD ap_status ap_read_param_grads(MlirModule module, ap_error *err,
                                           ap_param_grad **out_entries, int64_t *out_count);

/* The plan of a module that has been through --ap-lower-to-plan. `options`, which may be NULL, are
 * those that the passes had: the plan records them, and checkpoints name the optimizer by them.
 *
 * Borrows its arguments, and the plan outlives the context. The caller owns `*out_plan` and frees
 * it with ap_plan_destroy(). On failure `*out_plan` is NULL. */
AP_NODISCARD ap_status ap_plan_from_module(MlirModule module, const ap_options *options,
                                           ap_error *err, ap_plan **out_plan);

/* As ap_compile(), from a module, which it borrows and leaves unchanged. */
AP_NODISCARD ap_status ap_compile_module(MlirModule module, const ap_options *options,
                                         ap_error *err, ap_plan **out_plan);

AP_END_DECLS

#endif
