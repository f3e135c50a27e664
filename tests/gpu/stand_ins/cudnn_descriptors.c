/* Descriptors as lists of attributes, which are checked for their owner, type and count. */
#include "tests/gpu/stand_ins/cudnn_descriptors.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

typedef struct attribute_rule {
  cudnnBackendDescriptorType_t owner;
  cudnnBackendAttributeName_t name;
  cudnnBackendAttributeType_t type;
  int most;
  bool is_optional;
} attribute_rule;

#define RULE(owner, name, type, ...)                                                               \
  {CUDNN_BACKEND_##owner##_DESCRIPTOR, CUDNN_ATTR_##owner##_##name, CUDNN_TYPE_##type,             \
   .most = __VA_ARGS__}

#define PASS_RULE(kind, pass, name, type)                                                          \
  {CUDNN_BACKEND_OPERATION_CONVOLUTION_##kind##_DESCRIPTOR,                                        \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##name, CUDNN_TYPE_##type, .most = 1}
#define PASS_RULES(kind, pass, y, x, w)                                                            \
  PASS_RULE(kind, pass, y, BACKEND_DESCRIPTOR), PASS_RULE(kind, pass, x, BACKEND_DESCRIPTOR),      \
      PASS_RULE(kind, pass, w, BACKEND_DESCRIPTOR),                                                \
      PASS_RULE(kind, pass, CONV_DESC, BACKEND_DESCRIPTOR), PASS_RULE(kind, pass, ALPHA, FLOAT),   \
      PASS_RULE(kind, pass, BETA, FLOAT)

static const attribute_rule rules[] = {
    RULE(TENSOR, DATA_TYPE, DATA_TYPE, 1),
    RULE(TENSOR, DIMENSIONS, INT64, FAKE_MAX_RANK),
    RULE(TENSOR, STRIDES, INT64, FAKE_MAX_RANK),
    RULE(TENSOR, UNIQUE_ID, INT64, 1),
    RULE(TENSOR, BYTE_ALIGNMENT, INT64, 1),
    RULE(TENSOR, IS_VIRTUAL, BOOLEAN, 1, true),
    RULE(TENSOR, IS_BY_VALUE, BOOLEAN, 1, true),
    RULE(TENSOR, RAGGED_OFFSET_DESC, BACKEND_DESCRIPTOR, 1, true),
    RULE(POINTWISE, MODE, POINTWISE_MODE, 1),
    RULE(POINTWISE, MATH_PREC, DATA_TYPE, 1),
    RULE(POINTWISE, AXIS, INT64, 1, true),
    RULE(MATMUL, COMP_TYPE, DATA_TYPE, 1),
    RULE(REDUCTION, OPERATOR, REDUCTION_OPERATOR_TYPE, 1),
    RULE(REDUCTION, COMP_TYPE, DATA_TYPE, 1),
    RULE(OPERATION_POINTWISE, PW_DESCRIPTOR, BACKEND_DESCRIPTOR, 1),
    RULE(OPERATION_POINTWISE, XDESC, BACKEND_DESCRIPTOR, 1),
    RULE(OPERATION_POINTWISE, BDESC, BACKEND_DESCRIPTOR, 1, true),
    RULE(OPERATION_POINTWISE, TDESC, BACKEND_DESCRIPTOR, 1, true),
    RULE(OPERATION_POINTWISE, YDESC, BACKEND_DESCRIPTOR, 1, true),
    RULE(OPERATION_POINTWISE, DYDESC, BACKEND_DESCRIPTOR, 1, true),
    RULE(OPERATION_POINTWISE, DXDESC, BACKEND_DESCRIPTOR, 1, true),
    RULE(OPERATION_MATMUL, DESC, BACKEND_DESCRIPTOR, 1),
    RULE(OPERATION_MATMUL, ADESC, BACKEND_DESCRIPTOR, 1),
    RULE(OPERATION_MATMUL, BDESC, BACKEND_DESCRIPTOR, 1),
    RULE(OPERATION_MATMUL, CDESC, BACKEND_DESCRIPTOR, 1),
    RULE(OPERATION_MATMUL, GEMM_M_OVERRIDE_DESC, BACKEND_DESCRIPTOR, 1, true),
    RULE(OPERATION_MATMUL, GEMM_N_OVERRIDE_DESC, BACKEND_DESCRIPTOR, 1, true),
    RULE(OPERATION_MATMUL, GEMM_K_OVERRIDE_DESC, BACKEND_DESCRIPTOR, 1, true),
    RULE(OPERATION_REDUCTION, DESC, BACKEND_DESCRIPTOR, 1),
    RULE(OPERATION_REDUCTION, XDESC, BACKEND_DESCRIPTOR, 1),
    RULE(OPERATION_REDUCTION, YDESC, BACKEND_DESCRIPTOR, 1),
    RULE(OPERATION_RESHAPE, XDESC, BACKEND_DESCRIPTOR, 1),
    RULE(OPERATION_RESHAPE, YDESC, BACKEND_DESCRIPTOR, 1),
    RULE(CONVOLUTION, COMP_TYPE, DATA_TYPE, 1),
    RULE(CONVOLUTION, CONV_MODE, CONVOLUTION_MODE, 1),
    RULE(CONVOLUTION, SPATIAL_DIMS, INT64, 1),
    RULE(CONVOLUTION, FILTER_STRIDES, INT64, 3),
    RULE(CONVOLUTION, DILATIONS, INT64, 3),
    RULE(CONVOLUTION, PRE_PADDINGS, INT64, 3),
    RULE(CONVOLUTION, POST_PADDINGS, INT64, 3),
    PASS_RULES(FORWARD, FORWARD, Y, X, W),
    PASS_RULES(BACKWARD_DATA, BWD_DATA, DY, DX, W),
    PASS_RULES(BACKWARD_FILTER, BWD_FILTER, DY, X, DW),
    RULE(OPERATIONGRAPH, OPS, BACKEND_DESCRIPTOR, FAKE_MAX_OPS),
    RULE(OPERATIONGRAPH, HANDLE, HANDLE, 1),
    RULE(ENGINEHEUR, OPERATION_GRAPH, BACKEND_DESCRIPTOR, 1),
    RULE(ENGINEHEUR, MODE, HEUR_MODE, 1),
    RULE(EXECUTION_PLAN, ENGINE_CONFIG, BACKEND_DESCRIPTOR, 1),
    RULE(EXECUTION_PLAN, HANDLE, HANDLE, 1),
    RULE(VARIANT_PACK, UNIQUE_IDS, INT64, FAKE_MAX_OPS),
    RULE(VARIANT_PACK, DATA_POINTERS, VOID_PTR, FAKE_MAX_OPS),
    RULE(VARIANT_PACK, WORKSPACE, VOID_PTR, 1),
};

const fake_attribute *fake_attribute_of(const fake_descriptor *descriptor,
                                        cudnnBackendAttributeName_t name) {
  for (int i = 0; i < descriptor->num_attributes; i++)
    if (descriptor->attributes[i].name == name)
      return &descriptor->attributes[i];
  return NULL;
}

void *fake_pointer_of(const fake_descriptor *descriptor, cudnnBackendAttributeName_t name) {
  const fake_attribute *attribute = fake_attribute_of(descriptor, name);
  void *pointer = NULL;
  if (attribute)
    memcpy((void *)&pointer, attribute->values, sizeof pointer);
  return pointer;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t descriptorType,
                                           cudnnBackendDescriptor_t *descriptor) {
  fake_descriptor *made = *descriptor = fake_allocate(sizeof *made);
  made->type = descriptorType;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  fake_descriptor *self = descriptor;
  if (self->type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
    free(self->graph);
  free(self);
  return CUDNN_STATUS_SUCCESS;
}

static size_t bytes_of(cudnnBackendAttributeType_t type) {
  bool is_wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_HANDLE ||
                 type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  return is_wide ? sizeof(uint64_t) : type == CUDNN_TYPE_BOOLEAN ? sizeof(bool) : sizeof(int);
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       int64_t elementCount, const void *arrayOfElements) {
  fake_descriptor *self = descriptor;
  const attribute_rule *rule = rules;
  while (rule < rules + AP_COUNT(rules) && rule->name != attributeName)
    rule++;
  if (rule == rules + AP_COUNT(rules) || fake_attribute_of(self, attributeName))
    return fake_refuse(CUDNN_STATUS_NOT_SUPPORTED, "attribute %d is not modelled, or set twice",
                       (int)attributeName);
  if (self->is_final || rule->owner != self->type || rule->type != attributeType ||
      elementCount < 1 || elementCount > rule->most)
    return fake_refuse(CUDNN_STATUS_BAD_PARAM,
                       "attribute %d comes too late, or has the wrong owner, type or count",
                       (int)attributeName);
  for (int64_t i = 0; attributeType == CUDNN_TYPE_BACKEND_DESCRIPTOR && i < elementCount; i++)
    if (!((const fake_descriptor *const *)arrayOfElements)[i]->is_final)
      return fake_refuse(CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED,
                         "attribute %d is a descriptor that is not final", (int)attributeName);
  fake_attribute *attribute = &self->attributes[self->num_attributes++];
  *attribute = (fake_attribute){.name = attributeName, .count = elementCount};
  memcpy(attribute->values, arrayOfElements, (size_t)elementCount * bytes_of(attributeType));
  return CUDNN_STATUS_SUCCESS;
}

static void derive(fake_descriptor *self, const fake_descriptor *from, int engine) {
  self->graph = from->graph;
  self->engine = engine;
  self->is_final = true;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  fake_descriptor *self = descriptor;
  for (const attribute_rule *rule = rules; rule < rules + AP_COUNT(rules); rule++)
    if (rule->owner == self->type && !rule->is_optional && !fake_attribute_of(self, rule->name))
      return fake_refuse(CUDNN_STATUS_BAD_PARAM, "attribute %d is missing", (int)rule->name);
  if (self->type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) {
    self->graph = fake_read_graph(self);
    if (!self->graph)
      return CUDNN_STATUS_BAD_PARAM;
  } else if (self->type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR) {
    derive(self, fake_pointer_of(self, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH), 0);
  } else if (self->type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    const fake_descriptor *config = fake_pointer_of(self, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
    cudnnHandle_t handle = fake_pointer_of(self, CUDNN_ATTR_EXECUTION_PLAN_HANDLE);
    if (handle->context != fake_current_context())
      return fake_refuse(CUDNN_STATUS_BAD_PARAM, "a cuDNN plan is built under another context");
    derive(self, config, config->engine);
  }
  self->is_final = true;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       int64_t requestedElementCount, int64_t *elementCount,
                                       void *arrayOfElements) {
  const fake_descriptor *self = descriptor;
  fake_descriptor **made = (fake_descriptor **)arrayOfElements;
#define ASKS(owner, name, wanted)                                                                  \
  (self->is_final && self->type == CUDNN_BACKEND_##owner##_DESCRIPTOR &&                           \
   attributeName == CUDNN_ATTR_##owner##_##name && attributeType == CUDNN_TYPE_##wanted)
  *elementCount = 1;
  if (ASKS(ENGINEHEUR, RESULTS, BACKEND_DESCRIPTOR)) {
    *elementCount = fake_count_engines(self->graph);
    for (int i = 0; i < *elementCount && i < requestedElementCount; i++)
      derive(made[i], self, i);
  } else if (ASKS(ENGINECFG, ENGINE, BACKEND_DESCRIPTOR)) {
    derive(made[0], self, self->engine);
  } else if (ASKS(ENGINE, NUMERICAL_NOTE, NUMERICAL_NOTE) && requestedElementCount >= 2) {
    const cudnnBackendNumericalNote_t notes[] = {CUDNN_NUMERICAL_NOTE_TENSOR_CORE,
                                                 CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC};
    *elementCount += self->engine == FAKE_NONDETERMINISTIC_ENGINE;
    *elementCount -= self->engine == FAKE_FULL_F32_ENGINE;
    memcpy(arrayOfElements, notes, (size_t)*elementCount * sizeof *notes);
  } else if (ASKS(EXECUTION_PLAN, WORKSPACE_SIZE, INT64)) {
    *(int64_t *)arrayOfElements = fake_engine_workspace(self->graph, self->engine);
  } else {
    return fake_refuse(CUDNN_STATUS_NOT_SUPPORTED, "attribute %d cannot be read from here",
                       (int)attributeName);
  }
  return CUDNN_STATUS_SUCCESS;
}
