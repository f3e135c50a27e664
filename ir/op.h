/* The op table. One row says all there is to know about an op: its shape check, its sharding rule,
 * its gradient and its kernel. Passes read rows and do not switch on names. */
#ifndef AP_IR_OP_H
#define AP_IR_OP_H

#include "autopar/builder.h"
#include "base/reshard_step.h"
#include "ir/program.h"

enum {
  AP_MAX_OPERANDS = 56,
  AP_MAX_RESULTS = 4,
  AP_MAX_TENSORS = AP_MAX_OPERANDS + AP_MAX_RESULTS,
  AP_MAX_ATTRS = 10,
  AP_MAX_SAVED = 3,
};

/* A constant's elements become text in its kernel. Larger tables belong in arguments. */
enum { AP_MAX_CONSTANT_ELEMENTS = 1 << 20 };

typedef enum ap_attr_kind {
  AP_ATTR_FLAG,
  AP_ATTR_INT,
  AP_ATTR_INTS,
  AP_ATTR_REAL,
  AP_ATTR_WORD, /* one of `words`; its index is the number */
  AP_ATTR_RAW,  /* the row looks at the attribute itself */
} ap_attr_kind;

typedef struct ap_attr_spec {
  const char *name;
  ap_attr_kind kind;
  bool optional;
  const char *const *words; /* ends with NULL */
} ap_attr_spec;

/* An attribute's value. `name` is NULL where the op lacks it; a flag is a number. */
typedef struct ap_attr {
  const char *name;
  int64_t number;
  double real;
  ap_dims dims;
  MlirAttribute raw;
} ap_attr;

/* An op, decoded. Its tensors are its operands and then its results.
 *
 * Layers repeat, so ap_read_op() decodes each signature once: ops with the same row, attributes and
 * types share their `tensors` and `attrs`, and no other op has that `tensors`. */
typedef struct ap_op {
  const struct ap_op_def *def;
  MlirOperation handle; /* null while the builder is deciding on it */
  int num_operands, num_results;
  const ap_type *const *tensors;
  const ap_attr *attrs; /* in the order of the row's */
} ap_op;

/* An op rewritten as simpler ones. The hook sets `result`, or leaves it null to keep the op. */
typedef struct ap_expansion {
  ap_builder *builder;
  const ap_op *op;
  MlirValue operands[AP_MAX_OPERANDS];
  MlirValue result;
  MlirValue saved[AP_MAX_SAVED]; /* statistics that the gradient reads again */
} ap_expansion;

/* An op's gradient. The hook fills `grads` for the operands in `wanted`; null stands for zero,
 * and that of a bf16 operand may be f32. */
typedef struct ap_backward {
  ap_builder *builder;
  const ap_op *op;
  const MlirValue *operands, *saved;
  MlirValue result, grad; /* the first of those below */
  /* By result. A float result that the loss does not need has zeros for its gradient, and any other
   * has null. */
  MlirValue results[AP_MAX_RESULTS], result_grads[AP_MAX_RESULTS];
  uint64_t wanted;
  MlirValue grads[AP_MAX_OPERANDS];
} ap_backward;

typedef enum ap_op_form {
  AP_FORM_ELEMENTS, /* any element can be computed alone, so it fuses into its users */
  AP_FORM_VIEW,     /* as above, and free: it only picks elements */
  AP_FORM_RESHAPE,  /* the same bytes under another type */
  AP_FORM_REDUCE,
  AP_FORM_CONTRACT,  /* a matrix product */
  AP_FORM_KERNEL,    /* a kernel of its own */
  AP_FORM_COMPOSITE, /* runs as its expansion */
  AP_FORM_RESHARD,   /* any change of layout */
  AP_FORM_COLLECTIVE,
  AP_FORM_PARAM_GRAD,
  AP_FORM_UPDATE,
  AP_FORM_ACCUMULATE, /* the reduction of its operands over the micro-batches */
  AP_FORM_MARKER,     /* stands for other ranks, in the view of one */
} ap_op_form;

/* What --amp does to an op. */
typedef enum ap_amp_policy {
  AP_AMP_FOLLOWS,  /* it takes its operands as they come */
  AP_AMP_OPERANDS, /* its operands become bf16 */
  AP_AMP_RESULT,   /* it gives bf16 also where its first operand is an f32 argument */
  /* It reads f32 if it has several results, or one of lower rank than its first operand, as those
   * are likely to be statistics or the loss. Otherwise it follows. */
  AP_AMP_WIDE_IF_REDUCING,
} ap_amp_policy;

/* What an operand holds, so that seeded inputs make sense for it. */
typedef struct ap_operand_hint {
  bool is_known;
  bool weights_only;
  double center, spread;
  int64_t index_bound;
} ap_operand_hint;

typedef struct ap_rule ap_rule;
typedef struct ap_element ap_element;
typedef struct ap_index ap_index;
typedef struct ap_own_kernel ap_own_kernel;
typedef struct ap_call_request ap_call_request;

typedef struct ap_op_def {
  const char *name;
  ap_op_form form;
  int min_operands, max_operands;
  ap_attr_spec attrs[AP_MAX_ATTRS];

  /* Checks the operands and attributes, and writes the results' shapes and dtypes, which start as
   * the op declares them. Ops without it have no result. */
  ap_status (*shape)(const ap_op *op, ap_type *results, ap_error *err);
  int max_results; /* for an op with several */

  /* Describes the op by factors. NULL for the ops that take any layout and keep or set it. */
  void (*rule)(const ap_op *op, ap_rule *rule);

  void (*gradient)(ap_backward *backward); /* NULL if it has none to offer */
  bool gradient_needs_expansion;           /* it reads `saved` */
  void (*expand)(ap_expansion *expansion);

  /* The kernel: a formula of the broadcast operands, a function for one element, the letters of a
   * matrix product, or a kernel of its own. */
  const char *formula, *integer_formula;
  int (*element)(ap_element *element, const ap_op *op, const ap_index *at);
  bool repeats_operand;     /* a view that may read an element many times */
  unsigned stored_operands; /* bit i: operand i is read from memory, never computed in place */
  void (*kernel)(ap_element *element, const ap_op *op, ap_own_kernel *out_kernel);
  /* The library call that does the op, with any kernel of its own as the fallback. */
  void (*call)(const ap_op *op, ap_call_request *request);
  /* Bit i: the call and the kernel take tensor i with its dims in any order that keeps the last. */
  uint64_t (*strided)(const ap_op *op);

  bool adds;          /* the sum of its two operands */
  bool chooses;       /* its second or third operand, by its first */
  bool is_lazy;       /* and what only the other needs is not computed */
  bool converts;      /* its operand in another dtype */
  bool permutes;      /* its operand with the dims in the order of its `perm` */
  bool slices;        /* the box of its operand from its `starts` on */
  bool joins;         /* its operands one after another along its `dim` */
  bool looks_up;      /* the rows of its first operand that its second names */
  bool picks_matrix;  /* of its second operand for each row, so those are experts */
  bool convolves;     /* its operands, and wants their channels last */
  bool follows_order; /* it works along its `dim`, so a transpose can move past it */
  bool scatters;      /* the gradient of such a table, from that of the rows and from the ids */
  bool attends;       /* its parts are those of ir/ops/attention.h */
  bool reorders;      /* its operand's tokens along its `dim`, to the zigzag order or back */
  bool rotates;       /* each rank gets the block of its `dim` that the rank before it has */
  bool rebases;       /* each rank's bytes of its operand, as a block on another mesh */
  bool frees_terms;   /* a running sum, whose terms are not to be put off */

  ap_operand_hint (*hint)(const ap_op *op, int operand);
  double (*flops)(const ap_op *op); /* for an op whose work is not one for each element */
  const char *work;                 /* what it is called, if ranks should not repeat it */
  /* Corrects the attributes that hold the size of a dim of the result. */
  void (*resize)(ap_attr *attrs, int dim, int64_t size);
  ap_amp_policy amp;
  unsigned mask_operands; /* bit i: operand i may hold the least f32, which must stay finite */
  bool is_random;         /* if it draws, it gets an `id` of its own, which its gradient shares */

  bool checks_index; /* a run fails if its last operand is out of range */
  bool varies_by_micro_batch;
  bool collects;       /* its operand in the running micro-batch's place, as a term of a sum */
  bool counts_updates; /* the steps, less those in its first operand */

  /* Of the ops that serve experts; ir/ops/routing.h explains them. */
  bool is_grouped; /* it names experts by ids, and runs as the ops that replace it */
  bool is_routed;  /* one of those, whose layouts follow no rule */
  bool exchanges;  /* rows with other ranks */
  bool ends_round; /* its result is not ragged */

  bool is_declared; /* by an embedder: the row is the start of an ap_declared */
  bool is_step;     /* one step of a reshard, of the kind `step` */
  ap_step_kind step;
} ap_op_def;

/* NULL if there is no such row. */
const ap_op_def *ap_find_row(const ap_op_table *table, MlirStringRef name);
/* The row of an op, or NULL for an op of another dialect or a null handle. */
const ap_op_def *ap_row_of(ap_program *program, MlirOperation handle);
/* The row of that step of a reshard. */
const ap_op_def *ap_step_row(const ap_op_table *table, ap_step_kind kind);

/* Whether the op, which may be null, has a row of that form. */
static inline bool ap_has_form(ap_program *program, MlirOperation handle, ap_op_form form) {
  const ap_op_def *def = ap_row_of(program, handle);
  return def && def->form == form;
}

/* Whether the op's result is its operand's value under another layout. */
static inline bool ap_changes_layout(const ap_op_def *def) {
  return def && (def->form == AP_FORM_RESHARD || def->is_step);
}

/* An op with operands draws only if it has a `p`. `def` may be NULL. */
static inline bool ap_draws(const ap_op_def *def, MlirOperation handle) {
  return def && def->is_random && (def->max_operands == 0 || ap_get(handle, "p").ptr);
}

/* Whether it has one float operand, whose elements it only moves or converts. */
bool ap_only_moves_or_casts(const ap_op *op);

/* Decodes an op that has a row. */
AP_NODISCARD ap_status ap_read_op(ap_program *program, MlirOperation handle, ap_op *out_op);
/* Decodes all but the tensors. `attrs` has room for AP_MAX_ATTRS, and becomes the op's. */
AP_NODISCARD ap_status ap_read_op_attrs(const ap_op_def *def, MlirOperation handle, ap_attr *attrs,
                                        ap_error *err, ap_op *out_op);
MlirAttribute ap_encode_attr(MlirContext context, const ap_attr_spec *spec, const ap_attr *attr);
AP_NODISCARD ap_status ap_check_arity(const ap_op_def *def, int64_t num_operands,
                                      int64_t num_results, ap_error *err);

/* The attribute of that name, which the row must declare. */
const ap_attr *ap_attr_of(const ap_op *op, const char *name);

/* What an op of AP_FORM_REDUCE does, and to which dims: bit i stands for dim i. */
ap_reduction ap_reduce_of(const ap_op *op, unsigned *out_dims);

static inline MlirValue ap_tensor_value(const ap_op *op, int tensor) {
  return tensor < op->num_operands ? mlirOperationGetOperand(op->handle, tensor)
                                   : mlirOperationGetResult(op->handle, tensor - op->num_operands);
}

static inline const ap_type *ap_result_of(const ap_op *op) { return op->tensors[op->num_operands]; }

#endif
