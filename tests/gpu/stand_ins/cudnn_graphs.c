/* Reads a graph from its descriptors, and holds it to what cuDNN's engines take. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "tests/gpu/stand_ins/context.h"
#include "tests/gpu/stand_ins/cudnn_descriptors.h"

/* 0 if it was not set. */
static int64_t number_of(const fake_descriptor *descriptor, cudnnBackendAttributeName_t name) {
  const fake_attribute *attribute = fake_attribute_of(descriptor, name);
  return attribute ? (int64_t)attribute->values[0] : 0;
}

static bool read_tensor(const fake_descriptor *given, fake_tensor *t) {
  if (given->type != CUDNN_BACKEND_TENSOR_DESCRIPTOR)
    return fake_refuse(false, "an operand is not a tensor");
  *t = (fake_tensor){.id = number_of(given, CUDNN_ATTR_TENSOR_UNIQUE_ID),
                     .alignment = number_of(given, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT),
                     .type = (cudnnDataType_t)number_of(given, CUDNN_ATTR_TENSOR_DATA_TYPE),
                     .is_virtual = number_of(given, CUDNN_ATTR_TENSOR_IS_VIRTUAL),
                     .is_by_value = number_of(given, CUDNN_ATTR_TENSOR_IS_BY_VALUE),
                     .offsets = FAKE_NO_TENSOR};
  memcpy(t->dims, fake_attribute_of(given, CUDNN_ATTR_TENSOR_DIMENSIONS)->values, sizeof t->dims);
  memcpy(t->strides, fake_attribute_of(given, CUDNN_ATTR_TENSOR_STRIDES)->values, sizeof t->dims);
  if (fake_attribute_of(given, CUDNN_ATTR_TENSOR_DIMENSIONS)->count == FAKE_RANK)
    t->dims[FAKE_RANK] = 1;
  for (int dim = 0; dim < FAKE_MAX_RANK; dim++)
    if (t->dims[dim] < 1 || t->strides[dim] < 0 || (t->is_by_value && t->dims[dim] > 1))
      return fake_refuse(false, "tensor %d has a wrong dim or stride", (int)t->id);
  return t->is_virtual || t->type == CUDNN_DATA_FLOAT || t->type == CUDNN_DATA_INT32 ||
         (!t->is_by_value && (t->type == CUDNN_DATA_BFLOAT16 || t->type == CUDNN_DATA_INT64)) ||
         fake_refuse(false, "the type of tensor %d is not modelled", (int)t->id);
}

typedef struct reader {
  fake_op_graph *graph;
  const fake_descriptor *sources[FAKE_MAX_TENSORS];
} reader;

static bool find_tensor(reader *r, const fake_descriptor *given, bool is_result, int *out_index) {
  fake_op_graph *graph = r->graph;
  fake_tensor tensor;
  const fake_descriptor *offsets = fake_pointer_of(given, CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC);
  if (!read_tensor(given, &tensor) || (offsets && !find_tensor(r, offsets, false, &tensor.offsets)))
    return false;
  for (*out_index = 0; *out_index < graph->num_tensors; ++*out_index)
    if (graph->tensors[*out_index].id == tensor.id)
      return (r->sources[*out_index] == given && !is_result) ||
             fake_refuse(false, "tensor %d is defined twice", (int)tensor.id);
  if (graph->num_tensors == FAKE_MAX_TENSORS ||
      (is_result ? tensor.is_by_value : tensor.is_virtual))
    return fake_refuse(false, "tensor %d has no source, or is one too many", (int)tensor.id);
  tensor.is_written = is_result;
  r->sources[graph->num_tensors] = given;
  graph->tensors[graph->num_tensors++] = tensor;
  return true;
}

static void read_space(const fake_descriptor *how, cudnnBackendAttributeName_t name, int64_t unset,
                       int64_t out_values[3]) {
  const fake_attribute *attribute = fake_attribute_of(how, name);
  for (int i = 0; i < 3; i++)
    out_values[i] = i < attribute->count ? (int64_t)attribute->values[i] : unset;
}

#define PASS(pass, ...) {PASS_NAMES(pass, __VA_ARGS__, CONV_DESC)}
#define PASS_NAME(pass, name) CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##name
#define PASS_NAMES(pass, y, x, w, how)                                                             \
  PASS_NAME(pass, y), PASS_NAME(pass, x), PASS_NAME(pass, w), PASS_NAME(pass, how)

/* By the result: the names of y, x, w and the convolution's own descriptor. */
static const cudnnBackendAttributeName_t passes[][4] = {
    PASS(FORWARD, Y, X, W), PASS(BWD_DATA, DY, DX, W), PASS(BWD_FILTER, DY, X, DW)};

static bool read_convolution(reader *r, const fake_descriptor *given, int result, fake_op *op) {
  const fake_descriptor *how = fake_pointer_of(given, passes[result][3]);
  if (op != r->graph->ops || number_of(how, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS) < 2 ||
      number_of(how, CUDNN_ATTR_CONVOLUTION_CONV_MODE) != CUDNN_CROSS_CORRELATION)
    return fake_refuse(false, "a convolution is fused, has a single dim, or flips its filters");
  for (int i = 0; i < 3; i++)
    if (!find_tensor(r, fake_pointer_of(given, passes[result][i]), i == result, &op->operands[i]))
      return false;
  op->result = op->operands[result];
  read_space(how, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, 1, op->steps);
  read_space(how, CUDNN_ATTR_CONVOLUTION_DILATIONS, 1, op->dilations);
  read_space(how, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, 0, op->before);
  read_space(how, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, 0, op->after);
  return fake_convolution_is_valid(r->graph);
}

static bool read_op(reader *r, const fake_descriptor *given, fake_op *op) {
  static const cudnnBackendAttributeName_t operands[][5] = {
      {CUDNN_ATTR_OPERATION_POINTWISE_XDESC, CUDNN_ATTR_OPERATION_MATMUL_ADESC,
       CUDNN_ATTR_OPERATION_REDUCTION_XDESC, CUDNN_ATTR_OPERATION_RESHAPE_XDESC},
      {CUDNN_ATTR_OPERATION_POINTWISE_BDESC, CUDNN_ATTR_OPERATION_MATMUL_BDESC,
       CUDNN_ATTR_OPERATION_POINTWISE_DYDESC},
      {CUDNN_ATTR_OPERATION_POINTWISE_TDESC},
      {CUDNN_ATTR_OPERATION_POINTWISE_YDESC, CUDNN_ATTR_OPERATION_POINTWISE_DXDESC,
       CUDNN_ATTR_OPERATION_MATMUL_CDESC, CUDNN_ATTR_OPERATION_REDUCTION_YDESC,
       CUDNN_ATTR_OPERATION_RESHAPE_YDESC}};
  *op = (fake_op){given->type, .operands = {FAKE_NO_TENSOR, FAKE_NO_TENSOR, FAKE_NO_TENSOR}};
  for (int result = 0; result < AP_COUNT(passes); result++)
    if (fake_attribute_of(given, passes[result][3]))
      return read_convolution(r, given, result, op);
  for (int i = 0; i < AP_COUNT(operands); i++)
    for (int j = 0; j < AP_COUNT(operands[i]) && operands[i][j]; j++) {
      const fake_descriptor *tensor = fake_pointer_of(given, operands[i][j]);
      if (tensor && !find_tensor(r, tensor, i == 3, i == 3 ? &op->result : &op->operands[i]))
        return false;
    }
  static const cudnnBackendAttributeName_t sizes[] = {
      CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC,
      CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC,
      CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC};
  for (int i = 0; i < AP_COUNT(sizes); i++) {
    const fake_descriptor *tensor = fake_pointer_of(given, sizes[i]);
    op->sizes[i] = FAKE_NO_TENSOR;
    if (tensor && !find_tensor(r, tensor, false, &op->sizes[i]))
      return false;
  }
  const fake_descriptor *map = fake_pointer_of(given, CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
  const fake_descriptor *reduction = fake_pointer_of(given, CUDNN_ATTR_OPERATION_REDUCTION_DESC);
  if (map) {
    op->mode = (int)number_of(map, CUDNN_ATTR_POINTWISE_MODE);
    op->axis = number_of(map, CUDNN_ATTR_POINTWISE_AXIS);
  } else if (reduction) {
    op->mode = (int)number_of(reduction, CUDNN_ATTR_REDUCTION_OPERATOR);
  }
  return op->operands[0] == FAKE_NO_TENSOR ? fake_refuse(false, "an op is not modelled")
                                           : fake_op_is_valid(r->graph, op);
}

fake_op_graph *fake_read_graph(const fake_descriptor *descriptor) {
  const fake_attribute *list = fake_attribute_of(descriptor, CUDNN_ATTR_OPERATIONGRAPH_OPS);
  const fake_descriptor *ops[FAKE_MAX_OPS];
  memcpy((void *)ops, list->values, sizeof ops);
  reader r = {.graph = fake_allocate(sizeof *r.graph)};
  for (int i = 0; i < list->count; i++)
    if (!read_op(&r, ops[i], &r.graph->ops[r.graph->num_ops++])) {
      free(r.graph);
      return NULL;
    }
  return r.graph;
}

enum { FORWARD_MATMULS = 2, BACKWARD_MATMULS = 5 };

static int count_matmuls(const fake_op_graph *graph, const fake_op **out_first) {
  int count = 0;
  for (const fake_op *op = graph->ops; op < graph->ops + graph->num_ops; op++)
    if (op->kind == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR && count++ == 0)
      *out_first = op;
  return count;
}

/* The engines move 16 bytes of the depth at a time. */
static bool has_vector_rows(const fake_tensor *t) {
  int inner = t->strides[3] == 1 ? 3 : 2;
  for (int dim = 0; dim < FAKE_RANK; dim++)
    if (dim == inner ? t->strides[dim] != 1 || t->dims[dim] % 8 != 0 : t->strides[dim] % 8 != 0)
      return false;
  return t->alignment >= 16;
}

static bool has_packed_rows(const fake_tensor *t) {
  return t->strides[2] == 1 && t->strides[1] == t->dims[2] &&
         t->strides[0] == t->dims[1] * t->dims[2];
}

static bool fits_engines(const fake_op_graph *graph) {
  for (const fake_op *op = graph->ops; op < graph->ops + graph->num_ops; op++)
    for (int i = 0; op->kind == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR && i < 3; i++) {
      const fake_tensor *t = &graph->tensors[i < 2 ? op->operands[i] : op->result];
      if (!t->is_virtual && !has_vector_rows(t))
        return false;
    }
  for (const fake_tensor *t = graph->tensors; t < graph->tensors + graph->num_tensors; t++)
    if (!t->is_virtual && t->type == CUDNN_DATA_FLOAT && t->dims[3] == 1 &&
        t->offsets == FAKE_NO_TENSOR && !has_packed_rows(t))
      return false;
  return !fake_is_ragged(graph) || fake_ragged_fits_engines(graph);
}

static int count_attention_engines(const fake_op_graph *graph) {
  const fake_op *first = NULL;
  int matmuls = count_matmuls(graph, &first), capability = fake_capability();
  if (matmuls != FORWARD_MATMULS && matmuls != BACKWARD_MATMULS)
    return 0;
  bool backward = matmuls == BACKWARD_MATMULS;
  const fake_tensor *q = &graph->tensors[first->operands[0]];
  const fake_tensor *k = &graph->tensors[first->operands[1]];
  int64_t depth = q->dims[3], deepest = !backward || capability / 10 == 9 ? 256
                                        : capability >= 100               ? 192
                                                                          : 128;
  if (capability < 80 || q->type != CUDNN_DATA_BFLOAT16 || depth % 8 != 0 || depth > deepest ||
      (backward && k->dims[3] == 1) || !fits_engines(graph))
    return 0;
  return backward ? 2 : 3;
}

int fake_count_engines(const fake_op_graph *graph) {
  long count = fake_is_convolution(graph) ? 4 : count_attention_engines(graph);
  long offered = fake_setting("FAKE_CUDNN_ENGINES", count);
  return (int)(offered < count ? offered : count);
}

/* The most that cuDNN 9.19 was seen to ask for: dq again in f32, and dk and dv for each head. */
int64_t fake_engine_workspace(const fake_op_graph *graph, int engine) {
  const fake_op *first = NULL;
  int64_t bytes = engine == 0 ? INT64_C(1) << 40 : 256;
  if (count_matmuls(graph, &first) != BACKWARD_MATMULS || fake_is_ragged(graph))
    return bytes;
  const int64_t *q = graph->tensors[first->operands[0]].dims;
  const int64_t *k = graph->tensors[first->operands[1]].dims;
  return bytes + q[0] * q[1] * q[3] * 4 * (q[2] + (q[1] > k[1] ? k[3] : 0));
}
