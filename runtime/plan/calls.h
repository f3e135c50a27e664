/* A library call as one rank sees it: strided tensors, numbers and a workspace.
 *
 * A call's spec names the dims of each buffer by letters, in the order in which they lie in memory,
 * as in "bsk,nk->bsn". So a transposed tensor is the same bytes under other letters. */
#ifndef AP_RUNTIME_PLAN_CALLS_H
#define AP_RUNTIME_PLAN_CALLS_H

#include "base/checked.h"
#include "runtime/plan/attention.h"

enum { AP_MAX_CALL_TENSORS = 12, AP_MAX_CALL_NUMBERS = 10 };

/* "matmul" reads a, b and perhaps a bias, which is added to every row, and writes the result. A
 * letter that the result lacks is summed over. The result of bf16 operands may be f32. */
#define AP_MATMUL "matmul"
enum { AP_MATMUL_A, AP_MATMUL_B, AP_MATMUL_BIAS };
/* Its numbers. With the first, every micro-batch but number 0 adds to the result. */
enum { AP_MATMUL_ACCUMULATES, AP_MATMUL_NUMBERS };

/* It multiplies each expert's rows of a round, "r..m" or "r..n", by that expert's matrix of a stack
 * "emn"; or it makes such a stack of two tensors of rows, in f32. With AP_MATMUL_ACCUMULATES it
 * adds to that stack. */
#define AP_RAGGED_MATMUL "matmul_ragged"

/* The buffers of these two are those of ap_attention in ir/kernel.h. Their letters are b for the
 * batch, h for the heads, g for the key/value heads, q for the queries, k for the keys, d for
 * the depth and e for that of the values, if it differs. A dim along which the mask broadcasts has
 * a capital letter. attention.h has their numbers. */
#define AP_ATTENTION "attention"
#define AP_ATTENTION_BACKWARD "attention_backward"

/* It has the dense tensors of ir/ops/convolution.c. Its first number says whether it writes y from
 * x and w, x from y and w, or w from x and y. Then each dim of space has a stride, the padding
 * before it and a dilation. */
#define AP_CONVOLUTION "convolution"
typedef enum ap_convolution_role {
  AP_CONV_Y,
  AP_CONV_X,
  AP_CONV_W,
  AP_CONV_ROLES
} ap_convolution_role;
enum { AP_MAX_SPACE_DIMS = 3 };

typedef struct ap_strided_dim {
  int64_t extent, stride; /* of the rank's block, in elements */
  int64_t offset, size;   /* of the block in the whole dim, and of that dim */
} ap_strided_dim;

typedef struct ap_strided {
  ap_dtype dtype;
  int rank;
  char letters[AP_MAX_DIMS + 4]; /* terminated */
  ap_strided_dim dims[AP_MAX_DIMS];
} ap_strided;

/* Equal calls are equal as bytes. */
typedef struct ap_library_call {
  int num_tensors, num_read; /* the first tensors are only read */
  ap_strided tensors[AP_MAX_CALL_TENSORS];
  int64_t numbers[AP_MAX_CALL_NUMBERS]; /* 0 for those that the plan does not give */
  int64_t workspace_bytes;
  ap_switches switches;
} ap_library_call;

/* A letter that the tensor lacks has the extent 1 and the stride 0, as if it were broadcast. */
static inline ap_strided_dim ap_dim_named(const ap_strided *strided, char letter) {
  for (int dim = 0; dim < strided->rank; dim++)
    if (strided->letters[dim] == letter)
      return strided->dims[dim];
  return (ap_strided_dim){.extent = 1, .size = 1};
}

/* The call of an instruction whose buffers are in range, on `rank`. Fails if the spec does not fit
 * the rank's blocks. */
AP_NODISCARD ap_status ap_read_call(const ap_plan *plan, const ap_plan_program *program,
                                    const ap_instruction *instruction, int64_t rank, ap_error *err,
                                    ap_library_call *out_call);

int64_t ap_strided_elements(const ap_strided *tensor);
/* How many of the tensors that the call writes are empty. With all of them, the call is left out;
 * with some, its kernels run instead. */
int ap_count_empty_results(const ap_library_call *call);

/* Twice the product of a product's extents, INT64_MAX if that overflows, and 0 for other calls. For
 * a ragged product, that is the work of one row. */
int64_t ap_matmul_flops(const char *name, const ap_library_call *call);

/* The report counts calls by family: "attention" has "attention_backward" too. */
enum { AP_NUM_CALL_FAMILIES = 3 };
extern const char *const ap_call_families[AP_NUM_CALL_FAMILIES];
/* -1 for a call of no family. */
int ap_call_family(const char *name);

#endif
