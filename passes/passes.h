/* What a pass is: a function on one func.func. And the rewrites that several of them use. */
#ifndef AP_PASSES_PASSES_H
#define AP_PASSES_PASSES_H

#include <mlir-c/Pass.h>

#include "ir/builder.h"
#include "ir/function.h"
#include "passes/options.h"

/* A longer sum is kept in f32, since bf16 would lose its later terms. */
enum { AP_MAX_BF16_TERMS = 4 };

typedef ap_status ap_function_pass(ap_program *program, MlirOperation function,
                                   const ap_options *options);

/* Starts the definition of a pass. No header declares one, so only table.c can call it. */
#define AP_DEFINE_PASS(name)                                                                       \
  ap_function_pass name;                                                                           \
  ap_status name(ap_program *program, MlirOperation function, const ap_options *options)

/* Lists the passes; NULL after the last. */
const struct ap_pass_def *ap_pass_at(int index);
/* Lists the passes that run before `pass` where their work is not done; NULL after the last. */
const char *ap_pass_prerequisite(const struct ap_pass_def *pass, int index);

/* Appends the pipeline and the passes that only warn. With `strip`, layouts are removed first.
 * After each pass, ap-verify takes the place of the manager's slower verifier. */
void ap_add_compilation(MlirPassManager manager, const ap_options *options, bool strip);

/* Marks a reshard whose result is not worth keeping: the backward pass makes its own, and each
 * micro-batch too. */
#define AP_TRANSIENT "ap.transient"

/* On a function whose sequence context parallelism has split: the name of the axis. */
#define AP_SPLIT_CONTEXT "ap.context_axis"

/* Gives the forward role to each op that has none. */
void ap_stamp_roles(ap_program *program, MlirOperation function);

/* Whether the function has a param-grad list. */
bool ap_has_param_grads(ap_program *program, MlirOperation function);

/* The bit of the axis with this name on `mesh`, or 0. */
ap_axis_set ap_axis_named(const ap_mesh *mesh, const char *name);
/* Fails unless some mesh has the axis that the option `flag` names. */
AP_NODISCARD ap_status ap_require_axis(ap_program *program, const char *flag, const char *name);

AP_NODISCARD ap_status ap_rule_layout(const ap_mesh *mesh, const ap_shard_rule *rule, ap_error *err,
                                      ap_layout *out_layout);

/* Gives each random op that lacks one an id of its own. */
void ap_number_random_ops(ap_program *program, MlirOperation function);

/* Makes each op's types those of its placement, with reshards around it where they differed. */
AP_NODISCARD ap_status ap_apply_placements(ap_program *program, MlirOperation function);

/* Builds the op's expansion before it and moves its uses there; the caller erases the op. Leaves
 * `result` null if the op stays as it is. */
AP_NODISCARD ap_status ap_expand(ap_program *program, const ap_op *op, ap_expansion *out_expansion);

/* Reshards what the function returns to the layouts in its type, and then updates that type.
 * Likewise brings the next value of each buffer to the buffer's layout. */
AP_NODISCARD ap_status ap_restore_result_layouts(ap_program *program, MlirOperation function);

/* Gives every copy of a parameter on the param-grad list the sum of the copies' gradients. */
AP_NODISCARD ap_status ap_sum_shared_gradients(ap_program *program, MlirOperation function);

/* Erases unused ops, in nested regions too: all that have a row, or only reshards. */
void ap_erase_unused(ap_program *program, MlirOperation parent, bool only_reshards);

#endif
