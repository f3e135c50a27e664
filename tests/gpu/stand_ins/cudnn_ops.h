/* A graph that the cuDNN stand-in was given, as plain values, so that queued work can hold a copy.
 */
#ifndef AP_TESTS_GPU_STAND_INS_CUDNN_OPS_H
#define AP_TESTS_GPU_STAND_INS_CUDNN_OPS_H

#include <cudnn_graph.h>

#include "tests/gpu/stand_ins/fake_gpu.h"

/* Only a convolution's tensors may have a fifth dim. */
enum {
  FAKE_RANK = 4,
  FAKE_MAX_RANK = 5,
  FAKE_MAX_OPS = 48,
  FAKE_MAX_TENSORS = 80,
  FAKE_NO_TENSOR = -1
};

typedef struct fake_tensor {
  int64_t id, alignment, dims[FAKE_MAX_RANK], strides[FAKE_MAX_RANK];
  cudnnDataType_t type;
  bool is_virtual, is_by_value, is_written;
  int offsets; /* the tensor of where each member of a ragged batch starts, or FAKE_NO_TENSOR */
  /* Set when the graph is run. */
  void *data;
  float value;
} fake_tensor;

typedef struct fake_op {
  cudnnBackendDescriptorType_t kind;
  int mode; /* of a pointwise op or a reduction */
  int64_t axis;
  int operands[3], result;
  int sizes[3]; /* of a matmul in a ragged batch: the tensors of its m, n and k */
  /* Of a convolution, whose operands are y, x and w, the result among them. */
  int64_t steps[3], dilations[3], before[3], after[3];
} fake_op;

typedef struct fake_op_graph {
  int num_ops, num_tensors;
  fake_op ops[FAKE_MAX_OPS];
  fake_tensor tensors[FAKE_MAX_TENSORS];
} fake_op_graph;

/* From its first element to past its last. */
int64_t fake_tensor_span(const fake_tensor *tensor);

/* Whether the op is modelled and its tensors fit each other. Complains if not. */
bool fake_op_is_valid(const fake_op_graph *graph, const fake_op *op);
/* Evaluates the ops in order, in f32, and rounds each result to its type. */
void fake_evaluate(const fake_op_graph *graph);

/* A ragged batch, each member of which is evaluated as a graph of its own. */
bool fake_is_ragged(const fake_op_graph *graph);
bool fake_ragged_fits_engines(const fake_op_graph *graph);
/* Complains if a member leaves its tensors, or overlaps the next. */
bool fake_evaluate_ragged(const fake_op_graph *graph);

/* A convolution is a graph of its own. */
bool fake_is_convolution(const fake_op_graph *graph);
bool fake_convolution_is_valid(const fake_op_graph *graph);
/* `rounds` is for an engine on tensor cores, which keep 10 bits of an f32's fraction. */
void fake_convolve(const fake_op_graph *graph, bool rounds);

#endif
