/* Writes a program op by op.
 *
 * A builder remembers its first error. From then on every call does nothing and gives a null value,
 * so a model is written without checks and ap_builder_finish() reports the mistake. Values belong
 * to their builder. A builder is for one thread at a time. docs/reference/ops.md lists the ops. */
#ifndef AUTOPAR_BUILDER_H
#define AUTOPAR_BUILDER_H

#include <mlir-c/IR.h>
#include <stdbool.h>
#include <stdint.h>

#include "autopar/status.h"
#include "autopar/tensor.h"

AP_BEGIN_DECLS

typedef struct ap_builder ap_builder;

/* A shape, a permutation or a list of dims. */
typedef struct ap_dims {
  int count;
  int64_t at[AP_MAX_DIMS];
} ap_dims;

#define AP_DIMS(...)                                                                               \
  ((ap_dims){(int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), {__VA_ARGS__}})
#define AP_NO_DIMS ((ap_dims){0})

/* Starts an empty program. The caller owns `*out_builder` and frees it with ap_builder_destroy().
 */
AP_NODISCARD ap_status ap_builder_create(ap_error *err, ap_builder **out_builder);
/* The same in the caller's context, which it borrows and which must outlive it. */
AP_NODISCARD ap_status ap_builder_create_in(MlirContext context, ap_error *err,
                                            ap_builder **out_builder);
/* Accepts NULL. */
void ap_builder_destroy(ap_builder *builder);

/* Ends the program and gives its text, which the caller frees with free(). Call it once. */
AP_NODISCARD ap_status ap_builder_finish(ap_builder *builder, ap_error *err, char **out_text);
/* Ends the program and gives a module, from a builder in the caller's context. The caller owns
 * `*out_module` and frees it with mlirModuleDestroy(). On failure it is null. */
AP_NODISCARD ap_status ap_builder_finish_module(ap_builder *builder, ap_error *err,
                                                MlirModule *out_module);

typedef enum ap_argument_kind {
  AP_ARGUMENT_PLAIN,
  AP_ARGUMENT_PARAM,  /* trained */
  AP_ARGUMENT_BATCH,  /* its dim 0 is the batch */
  AP_ARGUMENT_BUFFER, /* state that the program writes itself, with ap_build_update() */
} ap_argument_kind;

/* Both copy `name`. */
MlirValue ap_build_argument(ap_builder *builder, const char *name, ap_argument_kind kind,
                            ap_dtype dtype, ap_dims shape);
void ap_build_result(ap_builder *builder, const char *name, MlirValue value);
/* Gives a buffer its value from the next step on, at most once. Every op of this step, also a later
 * one, reads the old value. */
void ap_build_update(ap_builder *builder, MlirValue buffer, MlirValue next);

/* Names the module that the next ops come from, such as "model.layers.3". NULL for none. */
void ap_builder_set_scope(ap_builder *builder, const char *scope);
/* Says where in the caller's source the next ops come from, for messages and `explain`. */
void ap_builder_set_location(ap_builder *builder, const char *file, unsigned line, unsigned column);

typedef enum ap_comparison { AP_EQ, AP_NE, AP_LT, AP_LE, AP_GT, AP_GE } ap_comparison;
typedef enum ap_reduce_kind {
  AP_REDUCE_SUM,
  AP_REDUCE_MAX,
  AP_REDUCE_MIN,
  AP_REDUCE_MEAN,
} ap_reduce_kind;

/* `op` is a name such as "ap.silu" or "ap.add". */
MlirValue ap_build_unary(ap_builder *builder, const char *op, MlirValue x);
MlirValue ap_build_binary(ap_builder *builder, const char *op, MlirValue x, MlirValue y);
/* A scalar. */
MlirValue ap_build_constant(ap_builder *builder, ap_dtype dtype, double value);
MlirValue ap_build_compare(ap_builder *builder, ap_comparison kind, MlirValue x, MlirValue y);
MlirValue ap_build_select(ap_builder *builder, MlirValue condition, MlirValue then,
                          MlirValue otherwise);
/* As a select by a scalar, but what only the other side needs is not computed. */
MlirValue ap_build_cond(ap_builder *builder, MlirValue condition, MlirValue then,
                        MlirValue otherwise);
MlirValue ap_build_cast(ap_builder *builder, MlirValue x, ap_dtype dtype);
MlirValue ap_build_matmul(ap_builder *builder, MlirValue a, MlirValue b, bool transpose_a,
                          bool transpose_b);
/* Multiplies each row by the matrix of the stack that its id names. */
MlirValue ap_build_grouped_matmul(ap_builder *builder, MlirValue rows, MlirValue matrices,
                                  MlirValue ids, bool transpose_b);
MlirValue ap_build_reduce(ap_builder *builder, MlirValue x, ap_reduce_kind kind, ap_dims dims,
                          bool keep_dims);
MlirValue ap_build_argmax(ap_builder *builder, MlirValue x, int dim);
MlirValue ap_build_reshape(ap_builder *builder, MlirValue x, ap_dims shape);
MlirValue ap_build_broadcast(ap_builder *builder, MlirValue x, ap_dims shape);
MlirValue ap_build_transpose(ap_builder *builder, MlirValue x, ap_dims perm);
MlirValue ap_build_slice(ap_builder *builder, MlirValue x, ap_dims starts, ap_dims ends);
MlirValue ap_build_concat(ap_builder *builder, int count, const MlirValue *parts, int dim);
MlirValue ap_build_softmax(ap_builder *builder, MlirValue x, int dim);
MlirValue ap_build_layer_norm(ap_builder *builder, MlirValue x, MlirValue weight, MlirValue bias,
                              double eps);
MlirValue ap_build_rms_norm(ap_builder *builder, MlirValue x, MlirValue weight, double eps);
MlirValue ap_build_gather(ap_builder *builder, MlirValue x, MlirValue index, int dim);
/* `size` is that of the result's `dim`. `kind` is "sum", "max", "min", "prod" or "last". */
MlirValue ap_build_scatter(ap_builder *builder, MlirValue updates, MlirValue index, int dim,
                           int64_t size, const char *kind);
/* `kind` is "sum", "prod", "max", "min" or "logsumexp". */
MlirValue ap_build_scan(ap_builder *builder, MlirValue x, int dim, const char *kind, bool reverse);
/* The first `count` of the order, or their indices. */
MlirValue ap_build_sort(ap_builder *builder, MlirValue x, int dim, int64_t count, bool descending);
MlirValue ap_build_argsort(ap_builder *builder, MlirValue x, int dim, int64_t count,
                           bool descending);
/* With the channels last. Each list has an entry for each dim of space. */
MlirValue ap_build_convolution(ap_builder *builder, MlirValue x, MlirValue weights, ap_dims strides,
                               ap_dims padding, ap_dims dilations, int64_t groups);
/* Along one dim, with as many windows as fit. `kind` is "sum" or "max". */
MlirValue ap_build_pool(ap_builder *builder, MlirValue x, int dim, const char *kind, int64_t size,
                        int64_t stride, int64_t padding);
/* `op` is "ap.uniform" or "ap.normal". */
MlirValue ap_build_random(ap_builder *builder, const char *op, ap_dims shape);
MlirValue ap_build_embedding(ap_builder *builder, MlirValue table, MlirValue ids);
/* `mask` may be NULL. */
MlirValue ap_build_attention(ap_builder *builder, MlirValue q, MlirValue k, MlirValue v,
                             const MlirValue *mask, bool causal);
MlirValue ap_build_cross_entropy(ap_builder *builder, MlirValue logits, MlirValue labels);
MlirValue ap_build_dropout(ap_builder *builder, MlirValue x, double p);

AP_END_DECLS

#endif
