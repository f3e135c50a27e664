/* Gives every value a layout, and every op a placement.
 *
 * Sweeps run through the function, forward and backward in turn. At each op they try the placements
 * that its neighbours suggest and keep the best, given everything else:
 *   1. a heavy op stays as split as the user's layouts allow;
 *   2. then the fewest bytes move, to its operands and from its results;
 *   3. then the sweep's own tie-break.
 * A sweep costs a constant for each op, and never makes the total worse. */
#include <math.h>

#include "ir/buffers.h"
#include "ir/placement.h"
#include "ir/route.h"
#include "passes/layout/graph.h"

/* Past this many layouts for one value, the rest neither suggest nor cost anything. */
enum { MAX_WANTS = 8, MAX_SUGGESTIONS = AP_MAX_TENSORS * (MAX_WANTS + 1), NUM_CRITERIA = 5 };

typedef enum sweep {
  /* Users are not placed yet. Sums stay pending where that is free, to meet others further on. */
  SWEEP_SPREAD,
  /* Backward. Ties go the users' way, so a reshard travels upstream until it finds a cheaper spot.
   */
  SWEEP_PULL,
  /* Ties go to the finer split, so a gather travels back down as far as it can for free. */
  SWEEP_SETTLE,
} sweep;

typedef struct selection {
  ap_program *program;
  ap_graph_op *node;
  sweep sweep;
  bool has_best;
  double best[NUM_CRITERIA];
} selection;

static int list_wants(const ap_graph_value *value, const ap_layout **out_layouts) {
  int count = 0;
  for (int64_t i = 0; i < value->wants.count && count < MAX_WANTS; i++)
    if (value->wants.items[i].users > 0)
      out_layouts[count++] = &value->wants.items[i].layout;
  return count;
}

/* Each wanted layout is made once, from the cheapest of those that exist by then. */
static double traffic(ap_program *program, const ap_graph_value *value, const ap_layout *has,
                      const ap_layout *also_wanted) {
  const ap_layout *layouts[MAX_WANTS + 3] = {has};
  int count = 1 + list_wants(value, &layouts[1]);
  ap_layout resolved = ap_layout_resolved(*has);
  if (also_wanted)
    layouts[count++] = also_wanted;
  if (has->pending && ((value->must_resolve && !ap_is_pinned(value)) ||
                       (!also_wanted && value->unplaced_users > 0)))
    layouts[count++] = &resolved;

  double total = 0;
  for (int i = 1; i < count; i++) {
    double cheapest = INFINITY;
    for (int j = 0; j < i && cheapest > 0; j++)
      cheapest = fmin(cheapest, ap_route_bytes(program, value->type, layouts[j], layouts[i]));
    total += cheapest;
  }
  return total;
}

static bool repeats_operand(const ap_graph_op *node, const ap_layout *layouts, int operand) {
  for (int i = 0; i < operand; i++)
    if (node->values[i] == node->values[operand] && ap_layout_equal(&layouts[i], &layouts[operand]))
      return true;
  return false;
}

static int count_unhappy_users(const ap_graph_value *result, const ap_layout *layout) {
  const ap_layout *wanted[MAX_WANTS] = {&result->layout};
  int count = ap_is_pinned(result) ? 1 : list_wants(result, wanted), unhappy = 0;
  for (int i = 0; i < count; i++)
    unhappy += !ap_layout_equal(wanted[i], layout);
  return unhappy;
}

static bool judge(void *context, const ap_placement *placement) {
  selection *c = context;
  ap_graph_op *node = c->node;
  const ap_layout *layouts = placement->layouts;
  int num_tensors = node->op.num_operands + node->op.num_results, moved = 0, unhappy = 0;
  double bytes = (double)placement->statistic_bytes;
  for (int i = 0; i < num_tensors; i++) {
    const ap_graph_value *value = node->values[i];
    if (i >= node->op.num_operands) {
      unhappy += count_unhappy_users(value, &layouts[i]);
      bytes += ap_is_pinned(value)
                   ? ap_route_bytes(c->program, value->type, &layouts[i], &value->layout)
                   : traffic(c->program, value, &layouts[i], NULL);
    } else if (!ap_is_free(value) && !repeats_operand(node, layouts, i)) {
      moved += !ap_layout_equal(&value->layout, &layouts[i]);
      bytes += traffic(c->program, value, &value->layout, &layouts[i]);
    }
  }

  double parts = (double)placement->parts, carries = placement->carries;
  double score[NUM_CRITERIA] = {placement->is_heavy ? -parts : 0, bytes, -parts,
                                c->sweep == SWEEP_SPREAD ? -carries : carries, moved + unhappy};
  if (c->sweep == SWEEP_PULL) {
    score[2] = unhappy;
    score[3] = -parts;
  }
  int first = 0;
  while (c->has_best && first < NUM_CRITERIA && score[first] == c->best[first])
    first++;
  if (!c->has_best || (first < NUM_CRITERIA && score[first] < c->best[first])) {
    c->has_best = true;
    memcpy(c->best, score, sizeof score);
    memcpy(node->layouts, layouts, (size_t)num_tensors * sizeof *layouts);
  }
  return true;
}

/* A layout on another mesh suggests the axes of the same names, so splits carry on across stages.
 */
static void translate(const ap_mesh *mesh, int count, ap_suggestion *suggestions,
                      ap_layout *translated) {
  for (int i = 0; i < count; i++) {
    const ap_layout *layout = suggestions[i].layout;
    if (layout->mesh == mesh)
      continue;
    translated[i] = (ap_layout){.mesh = mesh};
    for (int dim = 0; dim < AP_MAX_DIMS; dim++)
      for (int j = 0; j < ap_axes_count(layout->dims[dim]); j++) {
        ap_axis_set axis =
            ap_axis_named(mesh, layout->mesh->axis_names[ap_axes_at(layout->dims[dim], j)]);
        translated[i].dims[dim] = ap_axes_join(translated[i].dims[dim], ap_axes_of(axis));
      }
    suggestions[i].layout = &translated[i];
  }
}

/* Operands offer what they have; an operand's other users, and a result's, what they want. */
static int gather_suggestions(const ap_graph_op *node, ap_suggestion *out_suggestions) {
  int count = 0;
  for (int tensor = 0; tensor < node->op.num_operands + node->op.num_results; tensor++) {
    const ap_graph_value *value = node->values[tensor];
    bool is_operand = tensor < node->op.num_operands;
    if (is_operand ? !ap_is_free(value) : ap_is_pinned(value))
      out_suggestions[count++] = (ap_suggestion){tensor, &value->layout};
    const ap_layout *wanted[MAX_WANTS];
    bool listens =
        !ap_is_pinned(value) && (!is_operand || ap_is_free(value) || value->layout.pending);
    for (int i = 0, end = listens ? list_wants(value, wanted) : 0; i < end; i++)
      out_suggestions[count++] = (ap_suggestion){tensor, wanted[i]};
  }
  return count;
}

static ap_status count_want(ap_program *program, ap_graph_value *value, const ap_layout *layout,
                            int change) {
  value->unplaced_users -= change;
  for (int64_t i = 0; i < value->wants.count; i++)
    if (ap_layout_equal(&value->wants.items[i].layout, layout)) {
      value->wants.items[i].users += change;
      return AP_OK;
    }
  AP_TRY_PUSH(&program->arena, &value->wants, &program->error, (ap_want){*layout, change});
  return AP_OK;
}

static bool has_fixed_result(const ap_graph_op *node) {
  return ap_changes_layout(node->op.def) && ap_is_pinned(node->values[1]);
}

static ap_status place(ap_program *program, ap_graph_op *node, sweep kind) {
  const ap_op *op = &node->op;
  if (op->num_results == 0 || (node->is_placed && has_fixed_result(node)))
    return AP_OK;
  for (int i = 0; node->is_placed && i < op->num_operands; i++)
    AP_TRY(count_want(program, node->values[i], &node->layouts[i], -1));

  if (has_fixed_result(node)) {
    node->layouts[0] = node->layouts[1] = node->values[1]->layout;
  } else {
    ap_suggestion suggestions[MAX_SUGGESTIONS];
    selection c = {.program = program, .node = node, .sweep = kind};
    ap_layout translated[MAX_SUGGESTIONS];
    int count = gather_suggestions(node, suggestions);
    translate(node->mesh, count, suggestions, translated);
    ap_visit_placements(op, node->mesh, count, suggestions, judge, &c);
  }

  node->is_placed = true;
  for (int i = 0; i < op->num_operands; i++)
    AP_TRY(count_want(program, node->values[i], &node->layouts[i], 1));
  for (int i = op->num_operands; i < op->num_operands + op->num_results; i++)
    if (!ap_is_pinned(node->values[i]))
      node->values[i]->layout = node->layouts[i];
  return AP_OK;
}

/* The splits that all its users on its mesh share, so that each can cut its own block from it. */
static void settle_argument(ap_graph_value *value) {
  bool first = true;
  for (int64_t i = 0; i < value->wants.count; i++) {
    const ap_want *want = &value->wants.items[i];
    if (want->users == 0 || want->layout.mesh != value->layout.mesh)
      continue;
    for (int dim = 0; dim < value->type->rank; dim++)
      value->layout.dims[dim] =
          first ? want->layout.dims[dim]
                : ap_axes_common_prefix(value->layout.dims[dim], want->layout.dims[dim]);
    first = false;
  }
}

/* A buffer that nothing reads is stored as its next value is split. */
static void settle_unread_buffers(const ap_graph_op *update) {
  for (int i = 0; i < update->op.num_operands; i += 2) {
    ap_graph_value *buffer = update->values[i];
    const ap_layout *next = &update->values[i + 1]->layout;
    if (ap_is_free(buffer) && buffer->wants.count == 0 && next->mesh == buffer->layout.mesh)
      buffer->layout = ap_layout_resolved(*next);
  }
}

static ap_status record_placement(ap_program *program, const ap_graph_op *node) {
  const ap_op *op = &node->op;
  int num_tensors = op->num_operands + op->num_results;
  bool differs = false;
  for (int i = 0; i < num_tensors; i++) {
    const ap_graph_value *value = node->values[i];
    differs |= !ap_layout_equal(&value->layout, &node->layouts[i]);
    if (i >= op->num_operands)
      AP_TRY(ap_set_layout(program, value->handle, &value->layout));
  }
  mlirOperationRemoveAttributeByName(op->handle, ap_ref(AP_RUNS_ON));
  if (differs && !ap_changes_layout(op->def))
    ap_record_placement(op, node->layouts);
  return AP_OK;
}

/* A value that is paired with an argument, as its gradient or its update, takes its splits. */
static ap_status match_pairs(ap_program *program, const ap_graph_op *node) {
  ap_builder builder = ap_builder_at(program, node->op.handle);
  mlirOperationRemoveAttributeByName(node->op.handle, ap_ref(AP_RUNS_ON));
  for (int i = 1; i < node->op.num_operands; i += 2) {
    ap_layout layout = node->values[i - 1]->layout;
    if (node->op.def->form == AP_FORM_PARAM_GRAD)
      layout = ap_layout_resolved(layout);
    MlirValue moved = ap_build_operand(&builder, &node->op, i, node->values[i]->handle, &layout);
    AP_TRY(builder.status);
    mlirOperationSetOperand(node->op.handle, i, moved);
  }
  return AP_OK;
}

static ap_status resolve_results(ap_program *program, MlirOperation function) {
  MlirOperation exit = ap_return_of(function);
  MlirType signature = mlirTypeAttrGetValue(ap_get(function, "function_type"));
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(exit); i++) {
    MlirValue value = mlirOperationGetOperand(exit, i);
    const ap_type *written;
    AP_TRY(ap_read_type(program, mlirFunctionTypeGetResult(signature, i), &written));
    if (written->layout.mesh || written->rank == 0 || !ap_producer_of(value).ptr)
      continue;
    ap_builder builder = ap_builder_at(program, ap_producer_of(value));
    builder.before = exit;
    value = ap_build_resolved(&builder, value, "a result of the function");
    AP_TRY(builder.status);
    mlirOperationSetOperand(exit, i, value);
  }
  return ap_function_retype(program, function, NULL, NULL);
}

AP_DEFINE_PASS(ap_propagate) {
  static const sweep sweeps[] = {SWEEP_SPREAD, SWEEP_PULL, SWEEP_SETTLE, SWEEP_SETTLE};
  (void)options;
  if (ap_function_progress(function) != AP_WRITTEN)
    return AP_OK;
  if (program->meshes.count == 0)
    AP_TRY(ap_program_add_mesh(program, "one", &(ap_mesh){0}));
  ap_number_random_ops(program, function);
  ap_erase_unused(program, function, false);

  ap_graph graph;
  AP_TRY(ap_graph_build(program, function, &graph));
  for (int s = 0; s < AP_COUNT(sweeps); s++)
    for (int64_t i = 0; i < graph.num_ops; i++)
      AP_TRY(place(program, &graph.ops[s % 2 ? graph.num_ops - 1 - i : i], sweeps[s]));

  for (int64_t i = 0; i < graph.num_ops; i++)
    if (graph.ops[i].op.num_results == 0 && ap_updates_buffers(program, graph.ops[i].op.handle))
      settle_unread_buffers(&graph.ops[i]);
  for (int64_t i = 0; i < graph.num_arguments; i++) {
    ap_graph_value *argument = graph.arguments[i];
    if (ap_is_free(argument))
      settle_argument(argument);
    AP_TRY(ap_set_layout(program, argument->handle, &argument->layout));
  }
  for (int64_t i = 0; i < graph.num_ops; i++)
    AP_TRY(graph.ops[i].op.num_results > 0 ? record_placement(program, &graph.ops[i])
                                           : match_pairs(program, &graph.ops[i]));
  ap_function_set_progress(function, AP_PROPAGATED);
  return resolve_results(program, function);
}
