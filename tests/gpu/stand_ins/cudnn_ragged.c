/* A ragged batch: tables give each member's length, and where it starts in each tensor. */
#include <stdlib.h>
#include <string.h>

#include "tests/gpu/stand_ins/context.h"
#include "tests/gpu/stand_ins/cudnn_ops.h"

static const fake_op *first_matmul(const fake_op_graph *graph) {
  for (const fake_op *op = graph->ops; op < graph->ops + graph->num_ops; op++)
    if (op->kind == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
      return op;
  return NULL;
}

static const fake_tensor *queries_of(const fake_op_graph *graph) {
  return &graph->tensors[first_matmul(graph)->operands[0]];
}

bool fake_is_ragged(const fake_op_graph *graph) {
  return first_matmul(graph) && queries_of(graph)->offsets != FAKE_NO_TENSOR;
}

static bool is_table(const fake_op_graph *graph, int index, cudnnDataType_t type, int64_t entries) {
  return index != FAKE_NO_TENSOR && graph->tensors[index].type == type &&
         graph->tensors[index].dims[0] == entries;
}

/* A dim is known for one of tokens by its size, so no depth may have that. */
static bool has_lengths(const fake_op_graph *graph, const fake_op *op) {
  const int64_t *q = queries_of(graph)->dims, *c = graph->tensors[op->result].dims;
  const int64_t sizes[] = {c[2], c[3], graph->tensors[op->operands[0]].dims[3]};
  for (int i = 0; i < 3; i++)
    if ((sizes[i] == q[2]) != is_table(graph, op->sizes[i], CUDNN_DATA_INT32, q[0]))
      return false;
  return true;
}

bool fake_ragged_fits_engines(const fake_op_graph *graph) {
  const fake_tensor *q = queries_of(graph);
  for (const fake_op *op = graph->ops; op < graph->ops + graph->num_ops; op++)
    if (op->kind == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR && !has_lengths(graph, op))
      return false;
  for (const fake_tensor *t = graph->tensors; t < graph->tensors + graph->num_tensors; t++) {
    int tokens = t->dims[2] == q->dims[2] ? 2 : 3;
    if (!t->is_virtual && t->dims[tokens] == q->dims[2] &&
        (!is_table(graph, t->offsets, CUDNN_DATA_INT64, q->dims[0] + 1) ||
         t->strides[tokens] < t->dims[1] * t->strides[1]))
      return false;
  }
  return fake_capability() >= 90;
}

static int64_t item_bytes(const fake_tensor *t) { return t->type == CUDNN_DATA_BFLOAT16 ? 2 : 4; }

/* What is summed over groups of heads takes the sum's offsets, times the group. */
static int64_t offset_of(const fake_op_graph *graph, int tensor, int64_t member) {
  const fake_tensor *t = &graph->tensors[tensor];
  int64_t offset = ((const int64_t *)graph->tensors[t->offsets].data)[member];
  for (const fake_op *op = graph->ops; op < graph->ops + graph->num_ops; op++)
    if (op->kind == CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR && op->operands[0] == tensor)
      offset *= t->dims[1] / graph->tensors[op->result].dims[1];
  return offset;
}

static bool narrow(const fake_op_graph *graph, int64_t member, int64_t length, fake_op_graph *out) {
  int64_t tokens = queries_of(graph)->dims[2];
  *out = *graph;
  for (int i = 0; i < graph->num_tensors; i++) {
    fake_tensor *t = &out->tensors[i];
    t->dims[0] = 1;
    for (int dim = 2; dim < FAKE_RANK; dim++)
      t->dims[dim] = t->dims[dim] == tokens ? length : t->dims[dim];
    if (t->data && t->type == CUDNN_DATA_INT32) {
      t->is_by_value = true;
      t->value = (float)((const int32_t *)t->data)[member];
    }
    if (!t->data || t->offsets == FAKE_NO_TENSOR)
      continue;
    int64_t first = offset_of(graph, i, member), next = offset_of(graph, i, member + 1);
    if (first < 0 || first + fake_tensor_span(t) > next ||
        next > fake_tensor_span(&graph->tensors[i]))
      return fake_refuse(false, "member %d of a ragged batch leaves its place", (int)member);
    t->data = (char *)t->data + first * item_bytes(t);
  }
  return true;
}

/* Nothing is promised for the rows between the members. */
bool fake_evaluate_ragged(const fake_op_graph *graph) {
  for (const fake_tensor *t = graph->tensors; t < graph->tensors + graph->num_tensors; t++)
    if (t->is_written && t->data)
      memset(t->data, 0xff, (size_t)(fake_tensor_span(t) * item_bytes(t)));
  const int32_t *lengths = graph->tensors[first_matmul(graph)->sizes[0]].data;
  fake_op_graph *one = fake_allocate(sizeof *one);
  bool fits = true;
  for (int64_t member = 0; fits && member < queries_of(graph)->dims[0]; member++) {
    fits = lengths[member] == 0 || narrow(graph, member, lengths[member], one);
    if (fits && lengths[member] > 0)
      fake_evaluate(one);
  }
  free(one);
  return fits;
}
