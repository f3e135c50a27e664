/* Stands in for cuDNN. It evaluates the graph that it is given, op by op and with the strides that
 * the graph states, so a wrong graph gives a wrong number. */
#include <cblas.h>
#include <stdlib.h>
#include <string.h>

#include "tests/gpu/stand_ins/cudnn_descriptors.h"

size_t cudnnGetVersion(void) { return (size_t)fake_setting("FAKE_CUDNN_VERSION", CUDNN_VERSION); }

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
  if (fake_setting("FAKE_CUDNN_LACKS_PARTS", 0))
    return CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED;
  if (!fake_current_context())
    return fake_refuse(CUDNN_STATUS_NOT_INITIALIZED, "cudnnCreate: the thread has no context");
  openblas_set_num_threads(1); /* each rank's thread does its own GPU's work */
  *handle = fake_allocate(sizeof **handle);
  (*handle)->context = fake_current_context();
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  fake_synchronize(handle->context);
  free(handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t streamId) {
  handle->stream = streamId;
  return CUDNN_STATUS_SUCCESS;
}

const char *cudnnGetErrorString(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED)
    return "CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED";
  int category = CUDNN_STATUS_CATEGORY((int)status);
  return category == CUDNN_STATUS_BAD_PARAM       ? "CUDNN_STATUS_BAD_PARAM"
         : category == CUDNN_STATUS_NOT_SUPPORTED ? "CUDNN_STATUS_NOT_SUPPORTED"
                                                  : "CUDNN_STATUS_EXECUTION_FAILED";
}

typedef struct execution {
  fake_work work;
  fake_op_graph graph;
  int engine;
  char *workspace;
  size_t workspace_bytes;
} execution;

static CUresult run_execution(fake_work *work) {
  const execution *job = (execution *)work;
  memset(job->workspace, 0xff, job->workspace_bytes);
  if (fake_is_convolution(&job->graph))
    fake_convolve(&job->graph, job->engine != FAKE_FULL_F32_ENGINE);
  else if (!fake_is_ragged(&job->graph))
    fake_evaluate(&job->graph);
  else if (!fake_evaluate_ragged(&job->graph))
    return CUDA_ERROR_ILLEGAL_ADDRESS;
  return CUDA_SUCCESS;
}

static size_t bytes_of(const fake_tensor *t) {
  return (size_t)fake_tensor_span(t) * (t->type == CUDNN_DATA_BFLOAT16 ? 2
                                        : t->type == CUDNN_DATA_INT64  ? 8
                                                                       : 4);
}

static void *pointer_for(const fake_descriptor *pack, int64_t id) {
  const fake_attribute *ids = fake_attribute_of(pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const fake_attribute *pointers = fake_attribute_of(pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  void *pointer = NULL;
  for (int64_t i = 0; i < ids->count && i < pointers->count; i++)
    if ((int64_t)ids->values[i] == id)
      memcpy((void *)&pointer, &pointers->values[i], sizeof pointer);
  return pointer;
}

/* A scalar is read from the host, at once. */
static bool bind(CUcontext context, const fake_descriptor *pack, fake_tensor *t) {
  const void *pointer = pointer_for(pack, t->id);
  if (!pointer || (!t->is_by_value && (uintptr_t)pointer % (uintptr_t)t->alignment != 0))
    return fake_refuse(false, "cuDNN's tensor %d is missing or misaligned", (int)t->id);
  if (!t->is_by_value)
    t->data = fake_resolve(context, pointer, bytes_of(t), "a tensor of cuDNN's");
  else if (t->type == CUDNN_DATA_INT32)
    t->value = (float)*(const int32_t *)pointer;
  else
    t->value = *(const float *)pointer;
  return t->is_by_value || t->data;
}

/* Whether the bytes overlap no tensor but `own`. */
static bool is_apart(const fake_op_graph *graph, const fake_tensor *own, const char *data,
                     size_t bytes) {
  for (const fake_tensor *t = graph->tensors; t < graph->tensors + graph->num_tensors; t++)
    if (t != own && t->data && data < (char *)t->data + bytes_of(t) &&
        (char *)t->data < data + bytes)
      return fake_refuse(false, "cuDNN would write over its tensor %d", (int)t->id);
  return true;
}

static bool bind_all(CUcontext context, const fake_descriptor *pack, execution *job) {
  fake_op_graph *graph = &job->graph;
  for (fake_tensor *t = graph->tensors; t < graph->tensors + graph->num_tensors; t++)
    if (!t->is_virtual && !bind(context, pack, t))
      return false;
  for (const fake_tensor *t = graph->tensors; t < graph->tensors + graph->num_tensors; t++)
    if (t->is_written && t->data && !is_apart(graph, t, t->data, bytes_of(t)))
      return false;
  job->workspace = fake_resolve(context, fake_pointer_of(pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE),
                                job->workspace_bytes, "cuDNN's workspace");
  return job->workspace && is_apart(graph, NULL, job->workspace, job->workspace_bytes);
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t executionPlan,
                                  cudnnBackendDescriptor_t variantPack) {
  const fake_descriptor *plan = executionPlan, *pack = variantPack;
  if (!plan->is_final || !pack->is_final)
    return fake_refuse(CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED, "a plan or its pack is not final");
  cudnnHandle_t built_with = fake_pointer_of(plan, CUDNN_ATTR_EXECUTION_PLAN_HANDLE);
  if (handle->context != fake_current_context() || handle->context != built_with->context)
    return fake_refuse(CUDNN_STATUS_EXECUTION_FAILED, "a cuDNN plan is used on another GPU");
  execution job = {.work = {.run = run_execution},
                   .graph = *plan->graph,
                   .engine = plan->engine,
                   .workspace_bytes = (size_t)fake_engine_workspace(plan->graph, plan->engine)};
  if (!bind_all(handle->context, pack, &job))
    return CUDNN_STATUS_BAD_PARAM;
  if (fake_load_kernel(handle->context, (uintptr_t)plan) != CUDA_SUCCESS)
    return CUDNN_STATUS_EXECUTION_FAILED;
  fake_work *work = memcpy(fake_allocate(sizeof job), &job, sizeof job);
  return fake_enqueue(handle->context, handle->stream, work) == CUDA_SUCCESS
             ? CUDNN_STATUS_SUCCESS
             : CUDNN_STATUS_EXECUTION_FAILED;
}
