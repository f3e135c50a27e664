#include "passes/layout/graph.h"

static ap_status add_value(ap_program *program, ap_map *values, MlirValue handle, int64_t born,
                           ap_graph_value **out_value) {
  ap_graph_value *value =
      ap_map_insert(values, &program->arena, &handle, sizeof handle, sizeof *value, NULL);
  if (!value)
    return ap_out_of_memory(&program->error);
  AP_TRY(ap_value_type(program, handle, &value->type));
  value->handle = handle;
  value->layout = value->type->layout;
  value->born = born;
  *out_value = value;
  return AP_OK;
}

static ap_graph_value *operand_value(const ap_map *values, MlirOperation op, intptr_t index) {
  MlirValue handle = mlirOperationGetOperand(op, index);
  return ap_map_find(values, &handle, sizeof handle);
}

static ap_status add_op(ap_graph *graph, ap_map *values, MlirOperation handle) {
  ap_program *program = graph->program;
  ap_graph_op *node = &graph->ops[graph->num_ops];
  const ap_op *op = &node->op;
  AP_TRY(ap_read_op(program, handle, &node->op));
  AP_TRY_NEW(&program->arena, node->values, op->num_operands + op->num_results, &program->error);
  AP_TRY_NEW(&program->arena, node->layouts, op->num_operands + op->num_results, &program->error);
  for (int i = 0; i < op->num_operands; i++) {
    node->values[i] = operand_value(values, handle, i);
    node->values[i]->unplaced_users += op->num_results > 0;
    node->values[i]->must_resolve |= op->num_results == 0 && i % 2 == 1;
  }
  for (int i = 0; i < op->num_results; i++)
    AP_TRY(add_value(program, values, mlirOperationGetResult(handle, i), graph->num_ops,
                     &node->values[op->num_operands + i]));
  MlirAttribute assigned = ap_get(handle, AP_RUNS_ON);
  if (assigned.ptr && mlirAttributeIsAFlatSymbolRef(assigned))
    AP_TRY(ap_find_mesh(program, assigned, &node->mesh));
  graph->num_ops++;
  return AP_OK;
}

static void put_on_mesh(ap_graph_op *node, const ap_mesh *mesh) {
  node->mesh = mesh;
  for (int i = 0; i < node->op.num_results; i++) {
    ap_graph_value *result = node->values[node->op.num_operands + i];
    if (!ap_is_pinned(result))
      result->layout.mesh = mesh;
  }
}

/* Work goes to where its weights are, and otherwise stays with its newest operand. That keeps each
 * layer on the stage that it was written for, whatever moving it would save. */
static const ap_mesh *mesh_from_tensors(const ap_graph_op *node) {
  const ap_mesh *pinned = node->op.num_results ? ap_result_of(&node->op)->layout.mesh : NULL;
  if (pinned && ap_changes_layout(node->op.def))
    return pinned;
  const ap_graph_value *newest = NULL;
  for (int i = 0; i < node->op.num_operands; i++) {
    const ap_graph_value *value = node->values[i];
    if (value->is_param && ap_is_pinned(value))
      return value->layout.mesh;
    if (value->layout.mesh && (!newest || value->born > newest->born))
      newest = value;
  }
  return newest ? newest->layout.mesh : pinned;
}

static void spread_meshes_forward(ap_graph *graph, const ap_mesh *fallback) {
  for (int64_t i = 0; i < graph->num_ops; i++) {
    ap_graph_op *node = &graph->ops[i];
    const ap_mesh *mesh = node->mesh ? node->mesh : mesh_from_tensors(node);
    put_on_mesh(node, mesh ? mesh : fallback);
  }
}

/* What depends on no layout goes to the mesh of a user. */
static void spread_meshes_backward(ap_graph *graph) {
  for (int64_t i = graph->num_ops - 1; i >= 0; i--) {
    ap_graph_op *node = &graph->ops[i];
    for (int j = 0; !node->mesh && j < node->op.num_results; j++)
      node->mesh = node->values[node->op.num_operands + j]->layout.mesh;
    for (int j = 0; j < node->op.num_operands; j++)
      if (!node->values[j]->layout.mesh)
        node->values[j]->layout.mesh = node->mesh;
  }
}

static void choose_meshes(ap_graph *graph) {
  const ap_mesh *first = graph->program->meshes.items[0];
  spread_meshes_forward(graph, NULL);
  spread_meshes_backward(graph);
  spread_meshes_forward(graph, first);
  spread_meshes_backward(graph);
  for (int64_t i = 0; i < graph->num_arguments; i++)
    if (!graph->arguments[i]->layout.mesh)
      graph->arguments[i]->layout.mesh = first;
}

ap_status ap_graph_build(ap_program *program, MlirOperation function, ap_graph *out_graph) {
  MlirBlock body = ap_body_of(function);
  ap_operations ops;
  ap_map values = {0};
  AP_TRY(ap_list_operations(body, &program->arena, &program->error, &ops));
  *out_graph = (ap_graph){.program = program, .num_arguments = mlirBlockGetNumArguments(body)};
  AP_TRY_NEW(&program->arena, out_graph->arguments, out_graph->num_arguments, &program->error);
  AP_TRY_NEW(&program->arena, out_graph->ops, ops.count, &program->error);
  for (int64_t i = 0; i < out_graph->num_arguments; i++) {
    AP_TRY(
        add_value(program, &values, mlirBlockGetArgument(body, i), -1, &out_graph->arguments[i]));
    out_graph->arguments[i]->is_param = ap_is_weight(function, i);
  }
  for (int64_t i = 0; i < ops.count - 1; i++)
    AP_TRY(add_op(out_graph, &values, ops.items[i]));

  MlirOperation exit = ap_return_of(function);
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(exit); i++) {
    ap_graph_value *value = operand_value(&values, exit, i);
    value->is_returned = true;
    value->must_resolve |= value->type->rank > 0;
  }
  choose_meshes(out_graph);
  return AP_OK;
}
