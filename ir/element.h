/* Builds the nodes of a kernel, one element at a time.
 *
 * An op's row says how to compute its element at an index from elements of its operands. Whether an
 * operand is then loaded or computed in turn is for fusion to decide. Indices count within the
 * rank's own block. Functions return node numbers; after a failure they return 0, a valid node. */
#ifndef AP_IR_ELEMENT_H
#define AP_IR_ELEMENT_H

#include "ir/kernel.h"
#include "ir/op.h"
#include "runtime/plan/plan.h"

/* node + offset + column. Node 0 is the constant 0, so {0} is the index 0. Compares as bytes. */
struct ap_index {
  int64_t offset;
  int node;
  int has_column;
};

enum { AP_ALWAYS = -1, AP_NEVER = -2 };

/* An op that may fail the run, and the `fault_bound` that it would report. */
typedef struct ap_check {
  MlirOperation op;
  int64_t bound;
} ap_check;

struct ap_element {
  ap_arena *arena;
  bool failed; /* memory ran out */
  AP_VEC(ap_node) nodes;
  AP_VEC(ap_cut) cuts;
  AP_VEC(ap_check) checks;
  ap_map known;

  int pass;                         /* varying nodes are shared only within one */
  int64_t first_column, end_column; /* bound the columns of this pass */
  int64_t split_column;             /* set where a test would be constant in two shorter passes */

  int (*read)(void *context, const ap_op *op, int operand, const ap_index *at);
  void *context;
};

/* What the `kernel` of a row describes. */
struct ap_own_kernel {
  bool on_cuda; /* given */
  enum { AP_OWN_ATTENTION, AP_OWN_SCATTER, AP_OWN_SLICES } kind;
  ap_attention attention;
  ap_numbers tiles; /* of an attention, in the element's arena; see runtime/plan/attention.h */
  ap_scatter scatter;
  ap_slices slices;
};

void ap_element_start(ap_element *element, ap_arena *arena);

int ap_element_node(ap_element *element, ap_node node);
/* `format` is first a printf format and then a formula, so it doubles any percent sign. */
#define AP_ARGS(...)                                                                               \
  AP_COUNT(((int[]){__VA_ARGS__})), (int[]) { __VA_ARGS__ }
AP_PRINTF(5, 6)
int ap_element_formula(ap_element *element, ap_dtype dtype, int num_args, const int *args,
                       const char *format, ...);
int ap_element_integer(ap_element *element, ap_dtype dtype, int64_t number);
int ap_element_real(ap_element *element, ap_dtype dtype, double number);
/* The exact C literal of a finite double. */
ap_phrase ap_real_literal(double number);

static inline int ap_element_read(ap_element *element, const ap_op *op, int operand,
                                  const ap_index *at) {
  return element->read(element->context, op, operand, at);
}

/* Reads the element of an operand that broadcasts to the result's element `at`. */
int ap_element_read_broadcast(ap_element *element, const ap_op *op, int operand,
                              const ap_index *at);
/* The element of an op whose row has a formula or an `element`. */
int ap_element_of(ap_element *element, const ap_op *op, const ap_index *at);

/* The cut of a dim, or AP_NO_CUT if each rank holds all of it. */
int ap_element_cut(ap_element *element, const ap_type *type, int dim);
ap_extent ap_element_extent(ap_element *element, const ap_type *type, int dim);
/* The extent of a ragged dim 0: the rows of the running round. */
ap_extent ap_element_ragged_extent(ap_element *element, const ap_type *type);
/* An i64 node: the micro-batch of the running job. */
int ap_element_micro_batch(ap_element *element);
/* An i1 node: whether the rank is the first on these axes. */
int ap_element_is_first(ap_element *element, const ap_mesh *mesh, ap_axes axes);

int ap_index_node(ap_element *element, ap_index index);
/* Between an index in the rank's block of a dim and one in the whole dim. */
ap_index ap_index_global(ap_element *element, ap_index local, const ap_type *type, int dim);
ap_index ap_index_local(ap_element *element, ap_index global, const ap_type *type, int dim);

/* Whether `*index` lies in the rank's block of a dim: AP_ALWAYS, AP_NEVER or an i1 node. In the
 * last case the index becomes one that is safe to read either way. */
int ap_index_guard(ap_element *element, ap_index *index, const ap_type *type, int dim);
/* Both conditions, each as ap_index_guard() gives them. */
int ap_element_both(ap_element *element, int first, int second);
int ap_element_select(ap_element *element, ap_dtype dtype, int condition, int then, int otherwise);
/* An element of a dim of size 1 is read before the loop over it, so also where that dim's block is
 * empty. This condition says whether what a rank reads of `type` is an element. */
int ap_element_exists(ap_element *element, const ap_type *type);
/* An index that was read from an operand. It fails the run unless it is below `bound`. */
int ap_element_checked(ap_element *element, const ap_op *op, int operand, int index, int64_t bound);
void ap_element_note_check(ap_element *element, const ap_op *op, int64_t bound);
/* The `checks` of the kernel's instruction, in `arena`. */
const char *ap_element_list_checks(ap_element *element, ap_arena *arena);
/* Reads at a global index in `dim`, and gives 0 on the ranks whose block lacks it. */
int ap_element_read_own(ap_element *element, const ap_op *op, int operand, ap_index *at, int dim);

/* Where the element `at` lies in a dense block of `type`. */
ap_access ap_element_access(ap_element *element, int buffer, const ap_type *type,
                            const ap_index *at);

#endif
