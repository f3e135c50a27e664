#include "runtime/cuda/calls/cudnn_graph.h"

#include <inttypes.h>

enum { MAX_ENGINES = 32 };

typedef cudnnBackendDescriptor_t descriptor;

static bool is_ok(const ap_cudnn_graph *g) { return g->status == CUDNN_STATUS_SUCCESS; }

/* Makes room for one more entry of a list. */
static bool has_room(ap_cudnn_graph *g, int count, int most) {
  if (is_ok(g) && count == most)
    g->status = CUDNN_STATUS_INTERNAL_ERROR;
  return is_ok(g);
}

#define CALL(g, function, ...)                                                                     \
  ((g)->status = is_ok(g) ? (g)->target.cudnn->function(__VA_ARGS__) : (g)->status)
#define SET(g, owner, name, type, count, values)                                                   \
  CALL(g, cudnnBackendSetAttribute, owner, CUDNN_ATTR_##name, CUDNN_TYPE_##type, count,            \
       (const void *)(values))
#define LINK(g, owner, name, other) SET(g, owner, name, BACKEND_DESCRIPTOR, 1, &(other))
#define GET(g, owner, name, type, most, out_count, out_values)                                     \
  CALL(g, cudnnBackendGetAttribute, owner, CUDNN_ATTR_##name, CUDNN_TYPE_##type, most, out_count,  \
       (void *)(out_values))

/* The graph owns it. */
static descriptor create(ap_cudnn_graph *g, cudnnBackendDescriptorType_t type) {
  descriptor made = NULL;
  if (has_room(g, g->num_descriptors, AP_CUDNN_MAX_DESCRIPTORS))
    CALL(g, cudnnBackendCreateDescriptor, type, &made);
  if (is_ok(g))
    g->descriptors[g->num_descriptors++] = made;
  return made;
}

static void finalize(ap_cudnn_graph *g, descriptor made) { CALL(g, cudnnBackendFinalize, made); }

/* Destroys all but the first `kept` descriptors. */
static void drop_to(ap_cudnn_graph *g, int kept) {
  while (g->num_descriptors > kept)
    g->target.cudnn->cudnnBackendDestroyDescriptor(g->descriptors[--g->num_descriptors]);
}

void ap_cudnn_release(ap_cudnn_graph *graph) { drop_to(graph, 0); }

ap_cudnn_shape ap_cudnn_dense(cudnnDataType_t type, const int64_t dims[AP_CUDNN_RANK]) {
  ap_cudnn_shape shape = {.type = type, .slot = AP_CUDNN_VIRTUAL};
  uint64_t stride = 1; /* may wrap for a tensor that cuDNN will refuse */
  for (int dim = AP_CUDNN_RANK - 1; dim >= 0; stride *= (uint64_t)dims[dim--]) {
    shape.dims[dim] = dims[dim];
    shape.strides[dim] = (int64_t)stride;
  }
  return shape;
}

ap_cudnn_shape ap_cudnn_transposed(ap_cudnn_shape shape) {
  ap_cudnn_shape swapped = shape;
  for (int dim = 2; dim < AP_CUDNN_RANK; dim++) {
    swapped.dims[dim] = shape.dims[dim ^ 1];
    swapped.strides[dim] = shape.strides[dim ^ 1];
  }
  return swapped;
}

static ap_cudnn_tensor add_tensor(ap_cudnn_graph *g, ap_cudnn_shape shape,
                                  const ap_cudnn_scalar *scalar) {
  descriptor tensor = create(g, CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  const int64_t id = g->num_descriptors, alignment = AP_CUDNN_ALIGNMENT;
  const bool is_by_value = scalar, is_virtual = !scalar && shape.slot == AP_CUDNN_VIRTUAL;
  SET(g, tensor, TENSOR_DATA_TYPE, DATA_TYPE, 1, &shape.type);
  SET(g, tensor, TENSOR_DIMENSIONS, INT64, AP_CUDNN_RANK + shape.is_volume, shape.dims);
  SET(g, tensor, TENSOR_STRIDES, INT64, AP_CUDNN_RANK + shape.is_volume, shape.strides);
  SET(g, tensor, TENSOR_UNIQUE_ID, INT64, 1, &id);
  SET(g, tensor, TENSOR_BYTE_ALIGNMENT, INT64, 1, &alignment);
  SET(g, tensor, TENSOR_IS_VIRTUAL, BOOLEAN, 1, &is_virtual);
  SET(g, tensor, TENSOR_IS_BY_VALUE, BOOLEAN, 1, &is_by_value);
  if (shape.offsets)
    LINK(g, tensor, TENSOR_RAGGED_OFFSET_DESC, shape.offsets);
  finalize(g, tensor);
  if (!is_virtual && has_room(g, g->num_bound, AP_CUDNN_MAX_BOUND)) {
    g->ids[g->num_bound] = id;
    g->slots[g->num_bound] = shape.slot;
    g->scalars[g->num_bound++] = scalar ? *scalar : (ap_cudnn_scalar){0};
  }
  return (ap_cudnn_tensor){tensor, shape};
}

ap_cudnn_tensor ap_cudnn_input(ap_cudnn_graph *graph, ap_cudnn_shape shape) {
  return add_tensor(graph, shape, NULL);
}

static const int64_t ones[AP_CUDNN_RANK] = {1, 1, 1, 1};

ap_cudnn_tensor ap_cudnn_real(ap_cudnn_graph *graph, float value) {
  return add_tensor(graph, ap_cudnn_dense(CUDNN_DATA_FLOAT, ones),
                    &(ap_cudnn_scalar){.real = value});
}

ap_cudnn_tensor ap_cudnn_integer(ap_cudnn_graph *graph, int32_t value) {
  return add_tensor(graph, ap_cudnn_dense(CUDNN_DATA_INT32, ones),
                    &(ap_cudnn_scalar){.integer = value});
}

static void add_op(ap_cudnn_graph *g, descriptor op) {
  finalize(g, op);
  if (has_room(g, g->num_ops, AP_CUDNN_MAX_OPS))
    g->ops[g->num_ops++] = op;
}

_Static_assert(CUDNN_DATA_FLOAT == 0, "the arithmetic that is left out");
static const cudnnDataType_t f32 = CUDNN_DATA_FLOAT;

ap_cudnn_tensor ap_cudnn_map(ap_cudnn_graph *graph, ap_cudnn_pointwise op, ap_cudnn_shape to) {
  ap_cudnn_tensor result = add_tensor(graph, to, NULL);
  descriptor how = create(graph, CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  SET(graph, how, POINTWISE_MODE, POINTWISE_MODE, 1, &op.mode);
  SET(graph, how, POINTWISE_MATH_PREC, DATA_TYPE, 1, &op.arithmetic);
  if (op.mode == CUDNN_POINTWISE_GEN_INDEX)
    SET(graph, how, POINTWISE_AXIS, INT64, 1, &op.axis);
  finalize(graph, how);
  descriptor made = create(graph, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  LINK(graph, made, OPERATION_POINTWISE_PW_DESCRIPTOR, how);
  LINK(graph, made, OPERATION_POINTWISE_XDESC, op.operands[0].descriptor);
  if (op.mode == CUDNN_POINTWISE_TANH_BWD) {
    LINK(graph, made, OPERATION_POINTWISE_DYDESC, op.operands[1].descriptor);
    LINK(graph, made, OPERATION_POINTWISE_DXDESC, result.descriptor);
  } else {
    if (op.operands[1].descriptor)
      LINK(graph, made, OPERATION_POINTWISE_BDESC, op.operands[1].descriptor);
    if (op.operands[2].descriptor)
      LINK(graph, made, OPERATION_POINTWISE_TDESC, op.operands[2].descriptor);
    LINK(graph, made, OPERATION_POINTWISE_YDESC, result.descriptor);
  }
  add_op(graph, made);
  return result;
}

ap_cudnn_tensor ap_cudnn_matmul(ap_cudnn_graph *graph, ap_cudnn_tensor a, ap_cudnn_tensor b,
                                ap_cudnn_sizes sizes, ap_cudnn_shape to) {
  ap_cudnn_tensor result = add_tensor(graph, to, NULL);
  descriptor how = create(graph, CUDNN_BACKEND_MATMUL_DESCRIPTOR);
  SET(graph, how, MATMUL_COMP_TYPE, DATA_TYPE, 1, &f32);
  finalize(graph, how);
  descriptor made = create(graph, CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR);
  LINK(graph, made, OPERATION_MATMUL_DESC, how);
  LINK(graph, made, OPERATION_MATMUL_ADESC, a.descriptor);
  LINK(graph, made, OPERATION_MATMUL_BDESC, b.descriptor);
  LINK(graph, made, OPERATION_MATMUL_CDESC, result.descriptor);
  if (sizes.m.descriptor)
    LINK(graph, made, OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, sizes.m.descriptor);
  if (sizes.n.descriptor)
    LINK(graph, made, OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, sizes.n.descriptor);
  if (sizes.k.descriptor)
    LINK(graph, made, OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, sizes.k.descriptor);
  add_op(graph, made);
  return result;
}

ap_cudnn_tensor ap_cudnn_reduce(ap_cudnn_graph *graph, cudnnReduceTensorOp_t how, ap_cudnn_tensor x,
                                ap_cudnn_shape to) {
  ap_cudnn_tensor result = add_tensor(graph, to, NULL);
  descriptor reduction = create(graph, CUDNN_BACKEND_REDUCTION_DESCRIPTOR);
  SET(graph, reduction, REDUCTION_OPERATOR, REDUCTION_OPERATOR_TYPE, 1, &how);
  SET(graph, reduction, REDUCTION_COMP_TYPE, DATA_TYPE, 1, &f32);
  finalize(graph, reduction);
  descriptor made = create(graph, CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR);
  LINK(graph, made, OPERATION_REDUCTION_DESC, reduction);
  LINK(graph, made, OPERATION_REDUCTION_XDESC, x.descriptor);
  LINK(graph, made, OPERATION_REDUCTION_YDESC, result.descriptor);
  add_op(graph, made);
  return result;
}

ap_cudnn_tensor ap_cudnn_transpose(ap_cudnn_graph *graph, ap_cudnn_tensor x, cudnnDataType_t type) {
  ap_cudnn_shape to = ap_cudnn_transposed(x.shape);
  to.type = type;
  to.slot = AP_CUDNN_VIRTUAL;
  ap_cudnn_tensor result = add_tensor(graph, to, NULL);
  descriptor made = create(graph, CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR);
  LINK(graph, made, OPERATION_RESHAPE_XDESC, x.descriptor);
  LINK(graph, made, OPERATION_RESHAPE_YDESC, result.descriptor);
  add_op(graph, made);
  return result;
}

typedef struct convolution_names {
  cudnnBackendDescriptorType_t op;
  cudnnBackendAttributeName_t tensors[AP_CONV_ROLES], how, alpha, beta;
} convolution_names;

#define NAME(pass, name) CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##name
#define NAMES(kind, pass, y, x, w)                                                                 \
  {CUDNN_BACKEND_OPERATION_CONVOLUTION_##kind##_DESCRIPTOR,                                        \
   {[AP_CONV_Y] = NAME(pass, y), [AP_CONV_X] = NAME(pass, x), [AP_CONV_W] = NAME(pass, w)},        \
   NAME(pass, CONV_DESC),                                                                          \
   NAME(pass, ALPHA),                                                                              \
   NAME(pass, BETA)}

void ap_cudnn_convolve(ap_cudnn_graph *graph, const ap_convolution_call *call,
                       const ap_cudnn_shape shapes[AP_CONV_ROLES]) {
  static const convolution_names by_result[] = {
      [AP_CONV_Y] = NAMES(FORWARD, FORWARD, Y, X, W),
      [AP_CONV_X] = NAMES(BACKWARD_DATA, BWD_DATA, DY, DX, W),
      [AP_CONV_W] = NAMES(BACKWARD_FILTER, BWD_FILTER, DY, X, DW)};
  const convolution_names *names = &by_result[call->result];
  const cudnnConvolutionMode_t mode = CUDNN_CROSS_CORRELATION;
  const int64_t num_space = call->num_space;
  const float alpha = 1, beta = 0;
  descriptor how = create(graph, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  SET(graph, how, CONVOLUTION_COMP_TYPE, DATA_TYPE, 1, &f32);
  SET(graph, how, CONVOLUTION_CONV_MODE, CONVOLUTION_MODE, 1, &mode);
  SET(graph, how, CONVOLUTION_SPATIAL_DIMS, INT64, 1, &num_space);
  SET(graph, how, CONVOLUTION_FILTER_STRIDES, INT64, num_space, call->strides);
  SET(graph, how, CONVOLUTION_DILATIONS, INT64, num_space, call->dilations);
  SET(graph, how, CONVOLUTION_PRE_PADDINGS, INT64, num_space, call->before);
  SET(graph, how, CONVOLUTION_POST_PADDINGS, INT64, num_space, call->after);
  finalize(graph, how);
  descriptor made = create(graph, names->op);
  for (int role = 0; role < AP_CONV_ROLES; role++) {
    descriptor tensor = add_tensor(graph, shapes[role], NULL).descriptor;
    CALL(graph, cudnnBackendSetAttribute, made, names->tensors[role], CUDNN_TYPE_BACKEND_DESCRIPTOR,
         1, (const void *)&tensor);
  }
  CALL(graph, cudnnBackendSetAttribute, made, names->how, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
       (const void *)&how);
  CALL(graph, cudnnBackendSetAttribute, made, names->alpha, CUDNN_TYPE_FLOAT, 1, &alpha);
  CALL(graph, cudnnBackendSetAttribute, made, names->beta, CUDNN_TYPE_FLOAT, 1, &beta);
  add_op(graph, made);
}

static descriptor join_ops(ap_cudnn_graph *g) {
  descriptor joined = create(g, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  SET(g, joined, OPERATIONGRAPH_OPS, BACKEND_DESCRIPTOR, g->num_ops, g->ops);
  if (g->target.handle)
    SET(g, joined, OPERATIONGRAPH_HANDLE, HANDLE, 1, &g->target.handle);
  finalize(g, joined);
  return joined;
}

/* Returns how many engine configurations there are, best first. */
static int64_t propose(ap_cudnn_graph *g, descriptor ops, cudnnBackendHeurMode_t mode,
                       descriptor out_configs[MAX_ENGINES]) {
  descriptor heuristics = create(g, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  LINK(g, heuristics, ENGINEHEUR_OPERATION_GRAPH, ops);
  SET(g, heuristics, ENGINEHEUR_MODE, HEUR_MODE, 1, &mode);
  if (g->target.properties)
    LINK(g, heuristics, ENGINEHEUR_DEVICEPROP, g->target.properties);
  finalize(g, heuristics);
  int64_t count = 0;
  GET(g, heuristics, ENGINEHEUR_RESULTS, BACKEND_DESCRIPTOR, 0, &count, NULL);
  int64_t wanted = count < MAX_ENGINES ? count : MAX_ENGINES;
  for (int64_t i = 0; i < wanted; i++)
    out_configs[i] = create(g, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  if (wanted > 0)
    GET(g, heuristics, ENGINEHEUR_RESULTS, BACKEND_DESCRIPTOR, wanted, &count, out_configs);
  return !is_ok(g) ? 0 : count < wanted ? count : wanted;
}

static bool has_note(ap_cudnn_graph *g, descriptor config, cudnnBackendNumericalNote_t note) {
  descriptor engine = create(g, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  cudnnBackendNumericalNote_t notes[4 * CUDNN_NUMERICAL_NOTE_TYPE_COUNT]; /* the list may grow */
  int64_t count = 0;
  GET(g, config, ENGINECFG_ENGINE, BACKEND_DESCRIPTOR, 1, &count, &engine);
  GET(g, engine, ENGINE_NUMERICAL_NOTE, NUMERICAL_NOTE, AP_COUNT(notes), &count, notes);
  for (int64_t i = 0; is_ok(g) && i < count; i++)
    if (notes[i] == note)
      return true;
  return false;
}

static void build_plan(ap_cudnn_graph *g, descriptor config) {
  g->plan = create(g, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  LINK(g, g->plan, EXECUTION_PLAN_ENGINE_CONFIG, config);
  if (g->target.handle)
    SET(g, g->plan, EXECUTION_PLAN_HANDLE, HANDLE, 1, &g->target.handle);
  else
    LINK(g, g->plan, EXECUTION_PLAN_DEVICEPROP, g->target.properties);
  finalize(g, g->plan);
  int64_t count;
  GET(g, g->plan, EXECUTION_PLAN_WORKSPACE_SIZE, INT64, 1, &count, &g->workspace_bytes);
}

static ap_status refuse(ap_cudnn_graph *g, const char *what, ap_error *err) {
  const ap_cudnn *cudnn = g->target.cudnn;
  return ap_fail(err, AP_UNAVAILABLE, "%s %s on sm_%d (%s)", cudnn->name, what,
                 g->target.capability, cudnn->cudnnGetErrorString(g->status));
}

static ap_status try_engine(ap_cudnn_graph *g, descriptor config, ap_cudnn_demands demands,
                            ap_error *err) {
  const char *name = g->target.cudnn->name;
  if (demands.deterministic && has_note(g, config, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC))
    return ap_fail(err, AP_UNAVAILABLE, "%s has no engine for it that repeats bit for bit", name);
  if (demands.full_f32 && (has_note(g, config, CUDNN_NUMERICAL_NOTE_TENSOR_CORE) ||
                           has_note(g, config, CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS)))
    return ap_fail(err, AP_UNAVAILABLE, "%s has no engine for it that keeps all bits of f32", name);
  build_plan(g, config);
  if (!is_ok(g))
    return refuse(g, "could not compile it", err);
  if (g->workspace_bytes > demands.workspace_bytes)
    return ap_fail(err, AP_UNAVAILABLE,
                   "%s wants %" PRId64 " bytes of workspace for it, and the plan leaves %" PRId64,
                   name, g->workspace_bytes, demands.workspace_bytes);
  return AP_OK;
}

/* Forgets a failure, and the descriptors that were made for what failed. */
static void go_back(ap_cudnn_graph *g, int kept) {
  drop_to(g, kept);
  g->plan = NULL;
  g->status = CUDNN_STATUS_SUCCESS;
}

ap_status ap_cudnn_compile(ap_cudnn_graph *graph, ap_cudnn_demands demands, ap_error *err) {
  descriptor ops = join_ops(graph), configs[MAX_ENGINES];
  if (!is_ok(graph))
    return refuse(graph, "does not take its graph", err);
  int64_t count = propose(
      graph, ops, demands.last_resort ? CUDNN_HEUR_MODE_FALLBACK : CUDNN_HEUR_MODE_A, configs);
  if (count == 0)
    return ap_fail(err, AP_UNAVAILABLE, "%s has no engine for it on sm_%d",
                   graph->target.cudnn->name, graph->target.capability);
  for (int i = 0, kept = graph->num_descriptors; i < count; i++, go_back(graph, kept))
    if (try_engine(graph, configs[i], demands, err) == AP_OK)
      return AP_OK;
  return AP_UNAVAILABLE;
}

ap_status ap_cudnn_run(ap_cudnn_graph *graph, CUstream stream, void *const *slots, void *workspace,
                       ap_error *err) {
  void *pointers[AP_CUDNN_MAX_BOUND];
  for (int i = 0; i < graph->num_bound; i++)
    pointers[i] = graph->slots[i] == AP_CUDNN_VIRTUAL ? &graph->scalars[i] : slots[graph->slots[i]];
  int kept = graph->num_descriptors;
  descriptor pack = create(graph, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  SET(graph, pack, VARIANT_PACK_UNIQUE_IDS, INT64, graph->num_bound, graph->ids);
  SET(graph, pack, VARIANT_PACK_DATA_POINTERS, VOID_PTR, graph->num_bound, pointers);
  SET(graph, pack, VARIANT_PACK_WORKSPACE, VOID_PTR, 1, &workspace);
  finalize(graph, pack);
  CALL(graph, cudnnSetStream, graph->target.handle, stream);
  CALL(graph, cudnnBackendExecute, graph->target.handle, graph->plan, pack);
  drop_to(graph, kept);
  cudnnStatus_t result = graph->status;
  graph->status = CUDNN_STATUS_SUCCESS;
  return ap_cudnn_check(graph->target.cudnn, result, "running a graph", err);
}
