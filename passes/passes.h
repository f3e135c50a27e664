/* The passes, each as a function on one func.func, and the rewrites that several of them use. */
#ifndef AP_PASSES_PASSES_H
#define AP_PASSES_PASSES_H

#include <mlir-c/Pass.h>

#include "ir/builder.h"
#include "ir/function.h"
#include "passes/options.h"

typedef ap_status ap_function_pass(ap_program *program, MlirOperation function,
                                   const ap_options *options);

AP_NODISCARD ap_function_pass ap_annotate, ap_strip_layouts, ap_propagate, ap_autodiff, ap_optimize,
    ap_partition, ap_lint, ap_decompose_reshard, ap_fold_reshard, ap_lower_reshard;

/* Appends every pass that `options` call for. With `lint`, some may emit warnings. */
void ap_add_pipeline(MlirOpPassManager manager, const ap_options *options, bool lint);
/* Appends the pass of that name, which must be in the table. */
void ap_add_pass(MlirOpPassManager manager, const char *name, const ap_options *options);
/* Makes the passes known by name in this process. */
void ap_register_passes(void);

/* Gives each random op that lacks one an id of its own. */
void ap_number_random_ops(ap_program *program, MlirOperation function);

/* Makes each op's types those of its placement, with reshards around it where they differed. */
AP_NODISCARD ap_status ap_apply_placements(ap_program *program, MlirOperation function);

/* Builds the op's expansion before it and moves its uses there; the caller erases the op. Leaves
 * `result` null if the op stays as it is. */
AP_NODISCARD ap_status ap_expand(ap_program *program, const ap_op *op, ap_expansion *out_expansion);

/* Erases unused ops, in nested regions too: all that have a row, or only reshards. */
AP_NODISCARD ap_status ap_erase_unused(ap_program *program, MlirOperation parent,
                                       bool only_reshards);

#endif
