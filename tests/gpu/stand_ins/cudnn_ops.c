/* The ops of a cuDNN graph, each by its definition. Nothing here knows about attention, so a row
 * of -infinity gives NaN, as it may on a GPU. */
#include "tests/gpu/stand_ins/cudnn_ops.h"

#include <cblas.h>
#include <math.h>
#include <stdlib.h>

#include "runtime/host/elements.h"

#define MATMUL CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR
#define POINTWISE CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR
#define REDUCTION CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR

/* A tensor's values, dense and row-major. */
typedef struct dense {
  const fake_tensor *tensor;
  float *values;
} dense;

static int64_t count_of(const fake_tensor *t) {
  return t->dims[0] * t->dims[1] * t->dims[2] * t->dims[3];
}

int64_t fake_tensor_span(const fake_tensor *tensor) {
  int64_t span = 1;
  /* The members of a ragged batch share the rows of one. */
  for (int dim = tensor->offsets != FAKE_NO_TENSOR; dim < FAKE_MAX_RANK; dim++)
    span += (tensor->dims[dim] - 1) * tensor->strides[dim];
  return span;
}

#define FOR_ROWS(at, t)                                                                            \
  for (int64_t at[FAKE_RANK] = {0}; (at)[0] < (t)->dims[0]; (at)[0]++)                             \
    for ((at)[1] = 0; (at)[1] < (t)->dims[1]; (at)[1]++)                                           \
      for ((at)[2] = 0; (at)[2] < (t)->dims[2]; (at)[2]++)

static int64_t offset_of(const fake_tensor *t, const int64_t *at) {
  return at[0] * t->strides[0] + at[1] * t->strides[1] + at[2] * t->strides[2];
}

/* The row of `x` that belongs to a row of `whole`. Each index of a smaller dim stands for a run of
 * the larger one's, which is both broadcasting and the grouping of heads. */
static float *row_of(dense x, const fake_tensor *whole, const int64_t *at) {
  int64_t row = 0;
  for (int dim = 0; dim < FAKE_RANK - 1; dim++)
    row = row * x.tensor->dims[dim] + at[dim] / (whole->dims[dim] / x.tensor->dims[dim]);
  return x.values + row * x.tensor->dims[3];
}

static void gather(dense x, const void *data, cudnnDataType_t type) {
  const fake_tensor *t = x.tensor;
  float *next = x.values;
  FOR_ROWS(at, t)
  for (int64_t i = 0, from = offset_of(t, at); i < t->dims[3]; i++, from += t->strides[3])
    *next++ = type == CUDNN_DATA_BFLOAT16 ? ap_bf16_to_float(((const uint16_t *)data)[from])
                                          : ((const float *)data)[from];
}

static void scatter(dense x, void *data, cudnnDataType_t type) {
  const fake_tensor *t = x.tensor;
  const float *next = x.values;
  FOR_ROWS(at, t)
  for (int64_t i = 0, to = offset_of(t, at); i < t->dims[3]; i++, to += t->strides[3])
    if (type == CUDNN_DATA_BFLOAT16)
      ((uint16_t *)data)[to] = ap_float_to_bf16(*next++);
    else
      ((float *)data)[to] = *next++;
}

/* 0 for a mode that is not modelled. */
static int arity_of(int mode) {
  switch (mode) {
  case CUDNN_POINTWISE_EXP:
  case CUDNN_POINTWISE_LOG:
  case CUDNN_POINTWISE_IDENTITY:
  case CUDNN_POINTWISE_TANH_FWD:
  case CUDNN_POINTWISE_GEN_INDEX:
    return 1;
  case CUDNN_POINTWISE_ADD:
  case CUDNN_POINTWISE_SUB:
  case CUDNN_POINTWISE_MUL:
  case CUDNN_POINTWISE_DIV:
  case CUDNN_POINTWISE_CMP_GE:
  case CUDNN_POINTWISE_CMP_GT:
  case CUDNN_POINTWISE_CMP_LT:
  case CUDNN_POINTWISE_LOGICAL_AND:
  case CUDNN_POINTWISE_TANH_BWD:
    return 2;
  default:
    return mode == CUDNN_POINTWISE_BINARY_SELECT ? 3 : 0;
  }
}

static float apply(int mode, const float *x, int64_t index) {
  switch (mode) {
  case CUDNN_POINTWISE_EXP:
    return expf(x[0]);
  case CUDNN_POINTWISE_LOG:
    return logf(x[0]);
  case CUDNN_POINTWISE_TANH_FWD:
    return tanhf(x[0]);
  case CUDNN_POINTWISE_TANH_BWD:
    return (1 - tanhf(x[0]) * tanhf(x[0])) * x[1];
  case CUDNN_POINTWISE_GEN_INDEX:
    return (float)index;
  case CUDNN_POINTWISE_ADD:
    return x[0] + x[1];
  case CUDNN_POINTWISE_SUB:
    return x[0] - x[1];
  case CUDNN_POINTWISE_MUL:
    return x[0] * x[1];
  case CUDNN_POINTWISE_DIV:
    return x[0] / x[1];
  case CUDNN_POINTWISE_CMP_GE:
    return x[0] >= x[1] ? 1 : 0;
  case CUDNN_POINTWISE_CMP_GT:
    return x[0] > x[1] ? 1 : 0;
  case CUDNN_POINTWISE_CMP_LT:
    return x[0] < x[1] ? 1 : 0;
  case CUDNN_POINTWISE_LOGICAL_AND:
    return x[0] != 0 && x[1] != 0 ? 1 : 0;
  case CUDNN_POINTWISE_BINARY_SELECT:
    return x[2] != 0 ? x[0] : x[1];
  default:
    return x[0];
  }
}

static void map(const fake_op *op, const dense *operands, dense y) {
  int arity = arity_of(op->mode);
  float *next = y.values, x[3] = {0};
  FOR_ROWS(at, y.tensor) {
    const float *rows[3];
    for (int i = 0; i < arity; i++)
      rows[i] = row_of(operands[i], y.tensor, at);
    for (at[3] = 0; at[3] < y.tensor->dims[3]; at[3]++) {
      for (int i = 0; i < arity; i++)
        x[i] = rows[i][operands[i].tensor->dims[3] > 1 ? at[3] : 0];
      *next++ = apply(op->mode, x, at[op->axis]);
    }
  }
}

static void reduce(const fake_op *op, dense x, dense y) {
  bool adds = op->mode == CUDNN_REDUCE_TENSOR_ADD;
  for (int64_t i = 0; i < count_of(y.tensor); i++)
    y.values[i] = adds ? 0 : -INFINITY;
  const float *next = x.values;
  FOR_ROWS(at, x.tensor) {
    float *row = row_of(y, x.tensor, at);
    for (int64_t i = 0; i < x.tensor->dims[3]; i++, next++) {
      float *to = &row[y.tensor->dims[3] > 1 ? i : 0];
      *to = adds ? *to + *next : fmaxf(*to, *next);
    }
  }
}

static void multiply(dense a, dense b, dense c) {
  int m = (int)c.tensor->dims[2], n = (int)c.tensor->dims[3], k = (int)a.tensor->dims[3];
  for (int64_t plane = 0; plane < c.tensor->dims[0] * c.tensor->dims[1]; plane++) {
    int64_t at[] = {plane / c.tensor->dims[1], plane % c.tensor->dims[1], 0};
    fake_tensor whole = *b.tensor;
    memcpy(whole.dims, c.tensor->dims, 2 * sizeof *whole.dims);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, m, n, k, 1, row_of(a, c.tensor, at), k,
                row_of(b, &whole, at), n, 0, row_of(c, c.tensor, at), n);
  }
}

/* The same memory, read by other dims and strides. */
static void reshape(dense x, dense y) {
  float *memory = fake_allocate((size_t)fake_tensor_span(x.tensor) * sizeof *memory);
  scatter(x, memory, CUDNN_DATA_FLOAT);
  gather(y, memory, CUDNN_DATA_FLOAT);
  free(memory);
}

static dense new_dense(const fake_tensor *t) {
  return (dense){t, fake_allocate((size_t)count_of(t) * sizeof(float))};
}

/* A tensor in memory is read from there, even if an earlier op wrote it. */
static dense operand(const fake_op_graph *graph, dense *known, int index) {
  const fake_tensor *t = &graph->tensors[index];
  if (!known[index].values)
    known[index] = new_dense(t);
  if (t->is_by_value)
    known[index].values[0] = t->value;
  else if (!t->is_virtual)
    gather(known[index], t->data, t->type);
  return known[index];
}

static void evaluate_op(const fake_op_graph *graph, const fake_op *op, dense *known) {
  dense x[3] = {operand(graph, known, op->operands[0])};
  for (int i = 1; i < 3; i++)
    x[i] = op->operands[i] == FAKE_NO_TENSOR ? x[0] : operand(graph, known, op->operands[i]);
  dense y = known[op->result] = new_dense(&graph->tensors[op->result]);
  if (op->kind == MATMUL)
    multiply(x[0], x[1], y);
  else if (op->kind == POINTWISE)
    map(op, x, y);
  else if (op->kind == REDUCTION)
    reduce(op, x[0], y);
  else
    reshape(x[0], y);
  if (!y.tensor->is_virtual)
    scatter(y, y.tensor->data, y.tensor->type);
  else if (y.tensor->type == CUDNN_DATA_BFLOAT16)
    for (int64_t i = 0; i < count_of(y.tensor); i++)
      y.values[i] = ap_bf16_to_float(ap_float_to_bf16(y.values[i]));
}

static bool is_read_from(const fake_op_graph *graph, int first_op, int tensor) {
  for (int i = first_op; i < graph->num_ops; i++)
    for (int j = 0; j < 3; j++)
      if (graph->ops[i].operands[j] == tensor)
        return true;
  return false;
}

void fake_evaluate(const fake_op_graph *graph) {
  dense known[FAKE_MAX_TENSORS] = {0};
  for (int i = 0; i < graph->num_ops; i++) {
    evaluate_op(graph, &graph->ops[i], known);
    for (int tensor = 0; tensor < graph->num_tensors; tensor++)
      if (known[tensor].values && !is_read_from(graph, i + 1, tensor)) {
        free(known[tensor].values);
        known[tensor].values = NULL;
      }
  }
}

/* Each of the first `rank` dims is the whole's or 1. Where heads are grouped, theirs may divide. */
static bool spreads_to(const fake_tensor *part, const fake_tensor *whole, int rank, bool groups) {
  for (int dim = 0; dim < rank; dim++)
    if (groups && dim == 1 ? whole->dims[dim] % part->dims[dim] != 0
                           : part->dims[dim] != 1 && part->dims[dim] != whole->dims[dim])
      return false;
  return true;
}

static bool is_valid_map(const fake_op_graph *graph, const fake_op *op) {
  int arity = arity_of(op->mode);
  for (int i = 0; i < 3; i++)
    if (op->operands[i] == FAKE_NO_TENSOR
            ? i < arity
            : i >= arity || !spreads_to(&graph->tensors[op->operands[i]],
                                        &graph->tensors[op->result], FAKE_RANK, false))
      return false;
  return op->axis >= 0 && op->axis < FAKE_RANK;
}

bool fake_op_is_valid(const fake_op_graph *graph, const fake_op *op) {
  const fake_tensor *x = &graph->tensors[op->operands[0]], *y = &graph->tensors[op->result];
  if (op->kind == POINTWISE)
    return is_valid_map(graph, op) ||
           fake_refuse(false, "pointwise mode %d is not modelled, or has other operands", op->mode);
  if (op->kind == REDUCTION)
    return ((op->mode == CUDNN_REDUCE_TENSOR_ADD || op->mode == CUDNN_REDUCE_TENSOR_MAX) &&
            spreads_to(y, x, FAKE_RANK, true)) ||
           fake_refuse(false, "a reduction is not modelled, or its result does not fit");
  if (op->kind != MATMUL)
    return (count_of(x) == count_of(y) && fake_tensor_span(y) <= fake_tensor_span(x)) ||
           fake_refuse(false, "a reshape changes the elements");
  const fake_tensor *b = &graph->tensors[op->operands[1]];
  return (spreads_to(x, y, 2, false) && spreads_to(b, y, 2, true) && x->dims[2] == y->dims[2] &&
          x->dims[3] == b->dims[2] && b->dims[3] == y->dims[3]) ||
         fake_refuse(false, "the dims of a matmul do not fit");
}
