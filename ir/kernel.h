/* Kernels before they are rendered for a target. Free of MLIR.
 *
 * Tensors are a rank's own dense blocks. A dim that is cut unevenly has a size only at run time,
 * which may be 0; the launch's cuts supply it. */
#ifndef AP_IR_KERNEL_H
#define AP_IR_KERNEL_H

#include "base/layout.h"

enum { AP_NO_CUT = -1, AP_MAX_NODE_ARGS = 4 };

typedef struct ap_extent {
  int64_t largest;
  int cut; /* the cut whose extent it is, or AP_NO_CUT where it is `largest` on every rank */
} ap_extent;

/* One scalar. A node is *varying* if it depends on the column. Arguments are earlier nodes: those
 * of the same pass, or any that is not varying. */
typedef enum ap_node_kind {
  AP_NODE_FORMULA,     /* `formula`, an expression in which $0, $1, ... stand for the arguments */
  AP_NODE_ROW,         /* the i64 index in row dim `number` */
  AP_NODE_COLUMN,      /* the i64 index in the pass's loop */
  AP_NODE_CUT_OFFSET,  /* of cut `number` */
  AP_NODE_CUT_EXTENT,  /* of cut `number` */
  AP_NODE_LOAD,        /* `access` */
  AP_NODE_ACCUMULATOR, /* accumulator `number`, after the last pass that adds to it */
} ap_node_kind;

/* Element `base + column * stride` of a buffer; always in bounds. Where `stride` is not 0, `base`
 * is not varying. */
typedef struct ap_access {
  int buffer;
  int base; /* an i64 node */
  int64_t stride;
  int64_t base_multiple; /* divides every value of `base`; 0 if `base` is always 0 */
} ap_access;

/* f32 and bf16 nodes are `float`, and a bf16 formula is rounded to bf16. i64 is a 64-bit integer,
 * and an i1 formula yields 0 or 1. A formula reads the same in C and CUDA C, and may use:
 *   control->step, control->learning_rate, the type ap_i64, AP_INFINITY, AP_NAN,
 *   ap_exp, ap_log, ap_sqrt, ap_tanh, ap_erf   float, within a few ulp, IEEE at the edges
 *   ap_sin, ap_cos                             the same, but NaN from 2^29 on
 *   ap_abs, ap_floor                           float, exact
 *   ap_max, ap_min                             float, NaN if either is
 *   ap_fma(a, b, c)                            float a * b + c, rounded once where the machine can
 *   ap_from_bits(unsigned)                     the float with those bits
 *   ap_power(double, ap_i64)                   double, for an exponent that is not negative
 *   ap_uniform(control, id, index)             float in [0, 1), Philox on seed, step, id and index
 *   the functions of text/functions.inc, and those of the C library that cpu_basics.inc declares
 *   ap_check_index(control, value, bound)      value, or 0 after reporting it as out of range */
typedef struct ap_node {
  ap_node_kind kind;
  ap_dtype dtype;
  bool varying;
  const char *formula;
  int num_args;
  int args[AP_MAX_NODE_ARGS];
  int number;
  ap_access access;
} ap_node;

/* Stores a node, or adds it to an accumulator. */
typedef struct ap_sink {
  int node;
  int accumulator; /* -1 for a store */
  ap_access access;
} ap_sink;

/* One for each row. Starts as the reduction's identity; max and min propagate NaN. The dtype is
 * f32, i64 or, for max and min, i1. */
typedef struct ap_accumulator {
  ap_dtype dtype;
  ap_reduction reduction;
} ap_accumulator;

/* A loop over the columns begin..end-1 of one row, which evaluates its nodes and then its sinks:
 * a column's loads come before its stores, and no column reads what another stores. A pass that is
 * not a loop runs once a row, and has no varying node. */
typedef struct ap_kernel_pass {
  bool is_loop;
  bool reads_earlier_stores; /* loads what earlier passes stored for this row */
  int64_t begin;
  ap_extent end;
  int first_node, num_nodes;
  int first_sink, num_sinks;
} ap_kernel_pass;

typedef struct ap_kernel_buffer {
  ap_dtype dtype;
  int64_t elements; /* of the largest block */
} ap_kernel_buffer;

/* Fused loops. The rows are independent, and each runs the passes in order. Buffers start on
 * 256 bytes; two may be the same bytes, if a pass stores each element where it loaded it.
 *
 * With `reduced_rows`, it is a reduction across rows instead: there is one pass, a loop from 0 with
 * one sink, into accumulator 0, which is kept for each column and runs over those row dims. The
 * result fills the last buffer, dense over the other row dims and the columns. */
typedef struct ap_loops {
  int num_row_dims;
  ap_extent rows[AP_MAX_DIMS];
  uint32_t reduced_rows; /* bit i: row dim i */
  /* No value of it needs the bits that another kernel would give it, as the operand of a maximum
   * does. A GPU may then fuse one node's product into another's sum. */
  bool may_contract;
  int num_cuts;
  int num_buffers, num_read; /* the first buffers are only read */
  const ap_kernel_buffer *buffers;
  int num_nodes;
  const ap_node *nodes;
  const ap_sink *sinks;
  int num_accumulators;
  const ap_accumulator *accumulators;
  int num_passes;
  const ap_kernel_pass *passes;
} ap_loops;

/* Appends every field of the kernel and of its parts, so that equal keys mean equal kernels. */
void ap_loops_key(const ap_loops *loops, ap_text *key);

enum { AP_ATTENTION_BUFFERS = 14 };

/* The first three dims of a tensor of four, outermost first, as they lie in memory: {0, 2, 1} for
 * one that is stored as [batch, rows, heads, depth]. All zeros stands for {0, 1, 2}. */
typedef struct ap_dim_order {
  int dims[3];
} ap_dim_order;

/* softmax(cap(q k^T / sqrt(depth)) + mask) v, or its gradients.
 *
 * q and dq are [batch, heads, queries, depth], and k and dk [batch, kv_heads, keys, depth]. out, v
 * and their gradients have the values' depth. lse, the log-sum-exp of each row of scores, is f32
 * [batch, heads, queries]. Global head h reads global key/value head h / group.
 *
 * The query at position i of the sequence sees the key at j unless `causal` and j > i, or they are
 * `window` or more apart, or their document ids differ. Ids are i64 [batch, queries] and
 * [batch, all_keys]. A row with no score above -infinity gives zeros and no gradient. With dropout,
 * `rows` is like lse but i64, and a weight's draw has the index row * all_keys + j.
 *
 * Buffers, forward:  q, k, v, mask?, the two ids?, rows?, then the written out, lse.
 * Buffers, backward: those that are read, out, lse, dout, then the written dq, dk, dv, dscores?.
 * dk and dv are written whole: zeros for a head that no local query head reads. */
typedef struct ap_attention {
  ap_dtype dtype;
  bool backward, causal, has_mask;
  bool wants_dscores; /* [batch, heads, queries, keys]: the gradient of the broadcast mask */
  bool mask_spans[4]; /* by dim of the scores; false where the mask has size 1 */
  ap_extent batch, heads, kv_heads, queries;
  int64_t keys, depth, value_depth, group;
  int64_t all_queries, all_keys; /* of the whole sequences; the mask has all keys */
  int num_cuts;
  int head_cut, kv_head_cut, query_cut; /* whose offsets make indices global; AP_NO_CUT for 0 */
  int64_t window;                       /* 0 for none */
  double softcap;                       /* cap(s) = softcap tanh(s / softcap); 0 for none */
  bool has_documents;
  bool is_partial; /* backward: out and lse have other keys in them too, or a sink */
  /* With `zigzag` blocks, the queries are that block of the zigzag order which is the offset of
   * `block_cut`. From `ring_step` 1 on the keys are such a block too, `ring_step` - 1 before the
   * queries'. It has room for `keys`, and what it lacks of them is neither read nor written. */
  int64_t zigzag, ring_step;
  int block_cut;
  bool has_dropout;
  double p;
  int64_t id;
  ap_dim_order orders[AP_ATTENTION_BUFFERS]; /* by buffer: of q, k, v, out and their gradients */
} ap_attention;

/* table[id - first row] = the sum of the rows that have that id, in order; zeros elsewhere. Ids
 * outside the rank's rows are skipped.
 *
 * Buffers: rows [ids..., width], ids (i64), then the written table [table_rows, width]. */
typedef struct ap_scatter {
  ap_dtype dtype;
  int num_id_dims;
  ap_extent id_dims[AP_MAX_DIMS];
  ap_extent table_rows, width;
  int num_cuts;
  int row_cut; /* whose offset is the first row; AP_NO_CUT for 0 */
} ap_scatter;

/* A dim of a tensor of ap_slices. */
typedef struct ap_sliced_dim {
  char letter;   /* 0 for one without a name */
  bool is_inner; /* a slice has all of the rank's block of it */
  int follows;   /* otherwise: the first result's dim whose index it takes; -1 for index 0 */
  ap_extent extent;
  int cut; /* whose offset makes its indices global; AP_NO_CUT for 0 */
} ap_sliced_dim;

typedef struct ap_sliced_tensor {
  ap_dtype dtype;
  int rank;
  ap_sliced_dim dims[AP_MAX_DIMS];
} ap_sliced_tensor;

/* Statements that run once for each index of the first result's dims that are not inner.
 * docs/adding-an-op.md lists the names that they may use. Buffers: operands, then results. */
typedef struct ap_slices {
  const char *text;
  int num_tensors, num_read, num_cuts;
  const ap_sliced_tensor *tensors;
  bool takes_workspace; /* as the fallback of a library call, it is given that call's */
} ap_slices;

#endif
