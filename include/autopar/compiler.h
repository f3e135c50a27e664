/* From a program to a plan. */
#ifndef AUTOPAR_COMPILER_H
#define AUTOPAR_COMPILER_H

#include <stddef.h>

#include "autopar/options.h"
#include "autopar/status.h"

AP_BEGIN_DECLS

typedef struct ap_plan ap_plan;

/* Compiles the `size` bytes of `source`, MLIR text or bytecode. Messages call it `name`.
 *
 * Borrows its arguments; `options` may be NULL. The caller owns `*out_plan` and frees it with
 * ap_plan_destroy(). On failure `*out_plan` is NULL and `err` gives the place and the cause. */
AP_NODISCARD ap_status ap_compile(const void *source, size_t size, const char *name,
                                  const ap_options *options, ap_error *err, ap_plan **out_plan);

/* As ap_compile(), but for one CPU rank, without the program's meshes and layouts or any option
 * that spreads the work: the plan whose numbers every other plan must reproduce. */
AP_NODISCARD ap_status ap_compile_reference(const void *source, size_t size, const char *name,
                                            const ap_options *options, ap_error *err,
                                            ap_plan **out_plan);

/* Makes plans that are compiled with `options` hold their weights, buffers and optimizer state
 * where `plan` does, whatever their batch's shape, so that ap_session_use_plan() takes them. Give
 * both the same mesh. Call it once for a set of options. */
AP_NODISCARD ap_status ap_options_share_state(ap_options *options, const ap_plan *plan,
                                              ap_error *err);

AP_END_DECLS

#endif
