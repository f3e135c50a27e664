/* Builds a cuDNN graph from backend descriptors, compiles it and runs it.
 *
 * A graph remembers its first failure and then ignores further ops, so only compiling is checked.
 */
#ifndef AP_RUNTIME_CUDA_CALLS_CUDNN_GRAPH_H
#define AP_RUNTIME_CUDA_CALLS_CUDNN_GRAPH_H

#include <stdbool.h>

#include "runtime/cuda/calls/cudnn.h"
#include "runtime/device/convolution.h"

enum {
  AP_CUDNN_RANK = 4,       /* of all tensors but volumes, which have a dim more */
  AP_CUDNN_ALIGNMENT = 16, /* of every tensor in memory */
  AP_CUDNN_MAX_DESCRIPTORS = 256,
  AP_CUDNN_MAX_OPS = 48,
  AP_CUDNN_MAX_BOUND = 32,
  AP_CUDNN_VIRTUAL = -1,
};

/* The GPU that a graph is for: a handle on it or, with no device, a description of it. */
typedef struct ap_cudnn_target {
  const ap_cudnn *cudnn;
  int capability;
  cudnnHandle_t handle;
  cudnnBackendDescriptor_t properties;
} ap_cudnn_target;

/* A tensor, before it is part of a graph. */
typedef struct ap_cudnn_shape {
  cudnnDataType_t type;
  bool is_volume;
  int64_t dims[AP_CUDNN_RANK + 1], strides[AP_CUDNN_RANK + 1];
  int slot; /* which of ap_cudnn_run()'s pointers it is, or AP_CUDNN_VIRTUAL */
  cudnnBackendDescriptor_t offsets; /* NULL, or the tensor of where each of a ragged batch starts */
} ap_cudnn_shape;

typedef struct ap_cudnn_tensor {
  cudnnBackendDescriptor_t descriptor;
  ap_cudnn_shape shape;
} ap_cudnn_tensor;

typedef union ap_cudnn_scalar {
  float real;
  int32_t integer;
} ap_cudnn_scalar;

/* Starts as zeros and a target. */
typedef struct ap_cudnn_graph {
  ap_cudnn_target target;
  cudnnStatus_t status;
  int num_descriptors, num_ops, num_bound;
  cudnnBackendDescriptor_t descriptors[AP_CUDNN_MAX_DESCRIPTORS], ops[AP_CUDNN_MAX_OPS];
  /* The tensors that are not virtual. Those without a slot are scalars. */
  int64_t ids[AP_CUDNN_MAX_BOUND];
  int slots[AP_CUDNN_MAX_BOUND];
  ap_cudnn_scalar scalars[AP_CUDNN_MAX_BOUND];
  cudnnBackendDescriptor_t plan;
  int64_t workspace_bytes; /* of the plan */
} ap_cudnn_graph;

/* Row-major and virtual. */
ap_cudnn_shape ap_cudnn_dense(cudnnDataType_t type, const int64_t dims[AP_CUDNN_RANK]);
/* The same elements with the last two dims swapped. */
ap_cudnn_shape ap_cudnn_transposed(ap_cudnn_shape shape);

ap_cudnn_tensor ap_cudnn_input(ap_cudnn_graph *graph, ap_cudnn_shape shape);
ap_cudnn_tensor ap_cudnn_real(ap_cudnn_graph *graph, float value);
ap_cudnn_tensor ap_cudnn_integer(ap_cudnn_graph *graph, int32_t value);

/* Each op makes its result, of the shape `to`. */
typedef struct ap_cudnn_pointwise {
  cudnnPointwiseMode_t mode;
  ap_cudnn_tensor operands[3]; /* as many as the mode takes; a backward one, x and then dy */
  cudnnDataType_t arithmetic;  /* f32 if left out */
  int64_t axis;                /* of CUDNN_POINTWISE_GEN_INDEX */
} ap_cudnn_pointwise;
ap_cudnn_tensor ap_cudnn_map(ap_cudnn_graph *graph, ap_cudnn_pointwise op, ap_cudnn_shape to);
/* In a ragged batch, the tensors that give each member's sizes. The others are left out. */
typedef struct ap_cudnn_sizes {
  ap_cudnn_tensor m, n, k;
} ap_cudnn_sizes;
ap_cudnn_tensor ap_cudnn_matmul(ap_cudnn_graph *graph, ap_cudnn_tensor a, ap_cudnn_tensor b,
                                ap_cudnn_sizes sizes, ap_cudnn_shape to);
ap_cudnn_tensor ap_cudnn_reduce(ap_cudnn_graph *graph, cudnnReduceTensorOp_t how, ap_cudnn_tensor x,
                                ap_cudnn_shape to);
/* Swaps the last two dims, into a virtual tensor of that type. */
ap_cudnn_tensor ap_cudnn_transpose(ap_cudnn_graph *graph, ap_cudnn_tensor x, cudnnDataType_t type);

/* Takes all three tensors from memory, by their roles. The call has two or three dims of space. */
void ap_cudnn_convolve(ap_cudnn_graph *graph, const ap_convolution_call *call,
                       const ap_cudnn_shape shapes[AP_CONV_ROLES]);

typedef struct ap_cudnn_demands {
  int64_t workspace_bytes;
  bool deterministic; /* the engine repeats bit for bit */
  bool full_f32;      /* it does not round f32 operands, as tensor cores do */
  bool last_resort;   /* from cuDNN's list of slow engines that take nearly anything */
} ap_cudnn_demands;

/* Compiles the first engine that cuDNN's heuristics propose which meets the demands. It may take
 * seconds. Fails with AP_UNAVAILABLE if there is none. */
AP_NODISCARD ap_status ap_cudnn_compile(ap_cudnn_graph *graph, ap_cudnn_demands demands,
                                        ap_error *err);
/* Only queues work, so a CUDA graph can capture it. */
AP_NODISCARD ap_status ap_cudnn_run(ap_cudnn_graph *graph, CUstream stream, void *const *slots,
                                    void *workspace, ap_error *err);
void ap_cudnn_release(ap_cudnn_graph *graph);

#endif
