/* The builder as passes use it.
 *
 * An op takes its origin (role, chunk, scope, ...) and location from the op being rewritten, so no
 * pass copies them. In a function that has layouts, the builder places each op under its rule and
 * reshards any operand that does not fit, so what a pass builds is already partitioned. */
#ifndef AP_IR_BUILDER_H
#define AP_IR_BUILDER_H

#include "ir/op.h"
#include "ir/origin.h"

struct ap_builder {
  ap_program *program;
  ap_status status; /* the first failure, whose message is the program's */
  MlirBlock block;
  MlirOperation before; /* null for the block's end */
  MlirLocation location;
  ap_origin origin;
  const ap_mesh *mesh; /* of ops without operands; NULL in a function that has no layouts yet */
  bool is_standalone;  /* made by a caller, rather than by a pass */
};

/* Builds before `op`, as part of it. */
ap_builder ap_builder_at(ap_program *program, MlirOperation op);
/* Goes on where it is, as part of `op` but in another role. */
void ap_builder_inherit(ap_builder *builder, MlirOperation op, ap_role role);
/* Keeps `status` if it is the first failure. Returns whether all is still well. */
bool ap_builder_check(ap_builder *builder, ap_status status);

/* A scalar type once the builder has failed. */
const ap_type *ap_type_of(ap_builder *builder, MlirValue value);

typedef struct ap_request {
  const char *name;
  int num_operands;
  const MlirValue *operands;
  ap_attr attrs[AP_MAX_ATTRS];
  /* For an op that is told its result: the shape and dtype, and the splits to aim for. */
  const ap_type *like;
  int num_results;    /* for an op with several, */
  MlirValue *results; /* which are stored here */
} ap_request;

#define AP_OPERANDS(...)                                                                           \
  .num_operands = AP_COUNT(((MlirValue[]){__VA_ARGS__})), .operands = (MlirValue[]) { __VA_ARGS__ }

/* Returns the first result. */
MlirValue ap_build(ap_builder *builder, const ap_request *request);

/* The same op, with the same attributes, on other operands. A reshard goes to the layout of `like`.
 */
MlirValue ap_build_again(ap_builder *builder, const ap_op *op, const MlirValue *operands,
                         const ap_type *like, MlirValue *out_results);
/* An exact copy, but for the builder's origin. */
MlirOperation ap_build_copy(ap_builder *builder, MlirOperation op);

/* An op that changes the layout. `cause` may be NULL. */
MlirValue ap_build_layout_op(ap_builder *builder, const char *name, MlirValue value,
                             const ap_layout *layout, const char *cause);
/* An ap.reshard, unless the value has that layout or the layout is undecided. `reason` says, for
 * `explain`, who needs it. */
MlirValue ap_build_reshard(ap_builder *builder, MlirValue value, const ap_layout *layout,
                           const char *reason);
/* The value with nothing pending. */
MlirValue ap_build_resolved(ap_builder *builder, MlirValue value, const char *reason);
/* The operand of `op` in `layout`. */
MlirValue ap_build_operand(ap_builder *builder, const ap_op *op, int operand, MlirValue value,
                           const ap_layout *layout);

/* A scalar constant of the value's dtype. */
MlirValue ap_build_scalar(ap_builder *builder, MlirValue like, double number);
/* x * factor, with the factor in f32 whatever the dtype. */
MlirValue ap_build_scale(ap_builder *builder, MlirValue x, double factor);
MlirValue ap_build_filled(ap_builder *builder, const ap_type *like, double number);
MlirValue ap_build_reshape_like(ap_builder *builder, MlirValue x, const ap_type *like);
MlirValue ap_build_broadcast_like(ap_builder *builder, MlirValue x, const ap_type *like);
/* Adds a dim of size 1. */
MlirValue ap_build_unsqueeze(ap_builder *builder, MlirValue x, int dim);
/* A reduction over one dim, which it keeps, with nothing left pending. */
MlirValue ap_build_statistic(ap_builder *builder, MlirValue x, ap_reduce_kind kind, int dim,
                             const char *reason);
/* A reduction whose float result has another dtype than its operand. */
MlirValue ap_build_reduce_into(ap_builder *builder, MlirValue x, ap_reduce_kind kind, ap_dims dims,
                               bool keep_dims, ap_dtype dtype);
MlirValue ap_build_sum_all(ap_builder *builder, MlirValue x);
/* Undoes a broadcast from `like`, by summing. */
MlirValue ap_build_sum_to(ap_builder *builder, MlirValue x, const ap_type *like);
/* The indices along one dim of `like`, in a shape that broadcasts to it. */
MlirValue ap_build_iota(ap_builder *builder, const ap_type *like, int dim);

#define AP_BUILD(builder, ...) ap_build((builder), &(ap_request){.name = __VA_ARGS__})
#define AP_ADD(b, x, y) ap_build_binary((b), "ap.add", (x), (y))
#define AP_SUB(b, x, y) ap_build_binary((b), "ap.sub", (x), (y))
#define AP_MUL(b, x, y) ap_build_binary((b), "ap.mul", (x), (y))
#define AP_DIV(b, x, y) ap_build_binary((b), "ap.div", (x), (y))

#endif
