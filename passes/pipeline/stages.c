/* Gives every op its chunk: a run of the model on one mesh.
 *
 * Chunks come from the meshes that the program is written on, or from --pipeline-axis, which makes
 * one mesh for each stage and deals the chunks to them. Cheap ops that need no activation are
 * built again in each chunk that uses them, and an argument gets a copy on each mesh that reads it.
 * The next value of a buffer is computed once and sent to each copy, so the copies never drift.
 */
#include <inttypes.h>

#include "base/checked.h"
#include "codegen/schedule_list.h"
#include "dialects/access.h"
#include "ir/buffers.h"
#include "passes/layout/held.h"
#include "passes/pipeline/pipeline.h"
#include "passes/train/update.h"

enum { UNKNOWN = -1, MAX_REBUILT_DEPTH = 16 };

typedef struct staging {
  ap_program *program;
  MlirOperation function;
  ap_graph graph;
  int axis; /* of --pipeline-axis in the one mesh, or UNKNOWN */
  ap_chunk_meshes meshes;
  int64_t *chunks;       /* by op */
  int *rebuilt_depth;    /* by op; 0 for one that exists once */
  const ap_mesh **homes; /* by argument */
  ap_map local;          /* by value and chunk, or by argument and mesh */
  ap_attributes copies;
  ap_held_layouts held;
} staging;

static bool is_update(const ap_graph_op *node) { return node->op.def->form == AP_FORM_UPDATE; }

/* Where the user has placed things, only what needs no argument and has no layout may move. */
static void find_rebuilt(staging *s) {
  for (int64_t i = 0; i < s->graph.num_ops; i++) {
    const ap_graph_op *node = &s->graph.ops[i];
    ap_op_form form = node->op.def->form;
    bool is_cheap = (form == AP_FORM_ELEMENTS || form == AP_FORM_VIEW || form == AP_FORM_RESHAPE ||
                     form == AP_FORM_RESHARD) &&
                    !node->op.def->stored_operands &&
                    !node->values[node->op.num_operands]->is_returned &&
                    (s->axis != UNKNOWN || !ap_is_pinned(node->values[node->op.num_operands]));
    int64_t depth = 1;
    for (int j = 0; is_cheap && j < node->op.num_operands; j++) {
      int64_t born = node->values[j]->born;
      is_cheap = born < 0 ? s->axis != UNKNOWN : s->rebuilt_depth[born] > 0;
      depth = ap_max(depth, born < 0 ? 0 : s->rebuilt_depth[born] + 1);
    }
    s->rebuilt_depth[i] = is_cheap && depth <= MAX_REBUILT_DEPTH ? (int)depth : 0;
  }
}

enum { FROM_PARAM = 1, FROM_INPUT = 2, FROM_BOTH = 3 };

/* The model proper is what needs both a parameter and an input; without any such op, everything. */
static ap_status find_model(staging *s, bool *is_model) {
  unsigned char *sources;
  bool any = false;
  AP_TRY_NEW(&s->program->arena, sources, s->graph.num_ops, &s->program->error);
  for (int64_t i = 0; i < s->graph.num_ops; i++) {
    const ap_graph_op *node = &s->graph.ops[i];
    for (int j = 0; j < node->op.num_operands; j++) {
      const ap_graph_value *value = node->values[j];
      sources[i] |= value->born >= 0  ? sources[value->born]
                    : value->is_param ? FROM_PARAM
                                      : FROM_INPUT;
    }
    any |= sources[i] == FROM_BOTH && !is_update(node);
  }
  for (int64_t i = 0; i < s->graph.num_ops; i++) {
    is_model[i] = !is_update(&s->graph.ops[i]) &&
                  (any ? sources[i] == FROM_BOTH : sources[i] != 0 && s->rebuilt_depth[i] == 0);
    if (is_model[i])
      s->rebuilt_depth[i] = 0;
  }
  return AP_OK;
}

/* An op joins the first chunk on its mesh that is not before its operands'. */
static ap_status chunks_from_meshes(staging *s, const bool *is_model) {
  for (int64_t i = 0; i < s->graph.num_ops; i++) {
    const ap_graph_op *node = &s->graph.ops[i];
    int64_t chunk = 0;
    if (!is_model[i])
      continue;
    for (int j = 0; j < node->op.num_operands; j++)
      if (node->values[j]->born >= 0)
        chunk = ap_max(chunk, s->chunks[node->values[j]->born]);
    while (chunk < s->meshes.count && s->meshes.items[chunk] != node->mesh)
      chunk++;
    if (chunk == s->meshes.count)
      AP_TRY_PUSH(&s->program->arena, &s->meshes, &s->program->error, node->mesh);
    s->chunks[i] = chunk;
  }
  return AP_OK;
}

static ap_status add_stage_meshes(staging *s, ap_chunk_order placement) {
  ap_program *program = s->program;
  const ap_mesh *whole = program->meshes.items[0];
  ap_axes others = ap_axes_of(((1U << whole->num_axes) - 1) & ~(1U << s->axis));
  ap_mesh stage = {.num_axes = whole->num_axes - 1, .size = ap_mesh_parts(whole, others)};
  for (int i = 0; i < stage.num_axes; i++) {
    stage.axis_names[i] = whole->axis_names[ap_axes_at(others, i)];
    stage.shape[i] = whole->shape[ap_axes_at(others, i)];
  }
  int64_t *ranks;
  AP_TRY_NEW(&program->arena, ranks, stage.size, &program->error);
  stage.ranks = ranks;
  for (int64_t i = 0; i < placement.num_stages; i++) {
    for (int64_t j = 0; j < stage.size; j++)
      ranks[j] = ap_mesh_rank(whole, ap_mesh_move(whole, i * whole->strides[s->axis], others, j));
    AP_TRY(
        ap_program_add_mesh(program, ap_arena_printf(&program->arena, "stage%" PRId64, i), &stage));
  }
  for (int64_t i = 0; i < placement.num_chunks; i++)
    AP_TRY_PUSH(&program->arena, &s->meshes, &program->error,
                program->meshes.items[1 + ap_stage_of_chunk(placement, i)]);
  return AP_OK;
}

/* What only prepares for the model runs in the first chunk that needs it. */
static void spread_chunks(staging *s, const bool *is_model) {
  for (int64_t i = s->graph.num_ops - 1; i >= 0; i--) {
    const ap_graph_op *node = &s->graph.ops[i];
    for (int j = 1; is_update(node) && j < node->op.num_operands; j += 2)
      if (node->values[j]->born >= 0 && is_model[node->values[j]->born])
        s->chunks[i] = ap_max(s->chunks[i], s->chunks[node->values[j]->born]);
    if (s->chunks[i] == UNKNOWN)
      s->chunks[i] = s->meshes.count - 1;
    for (int j = 0; j < node->op.num_operands; j++) {
      int64_t born = node->values[j]->born;
      if (born >= 0 && !is_model[born] &&
          (s->chunks[born] == UNKNOWN || s->chunks[born] > s->chunks[i]))
        s->chunks[born] = s->chunks[i];
    }
  }
}

/* Gives `value` the layout of `written`, if any, on a stage's mesh, which lacks the pipeline's
 * axis. */
static ap_status move_to_stage(staging *s, MlirValue value, const ap_type *written,
                               const ap_mesh *mesh) {
  if (s->axis == UNKNOWN || !written->layout.mesh)
    return AP_OK;
  ap_axis_set below = (1U << s->axis) - 1, pending = written->layout.pending;
  if ((ap_layout_split_axes(&written->layout) | pending) >> s->axis & 1)
    return ap_fail_at(s->program, mlirValueGetLocation(value),
                      "this layout uses '%s', which --pipeline-axis takes out of the mesh",
                      written->layout.mesh->axis_names[s->axis]);
  ap_layout layout = {.mesh = mesh,
                      .pending = (pending & below) | (pending & ~below) >> 1,
                      .reduction = written->layout.reduction};
  for (int dim = 0; dim < written->rank; dim++)
    for (int i = 0; i < ap_axes_count(written->layout.dims[dim]); i++) {
      int axis = ap_axes_at(written->layout.dims[dim], i);
      layout.dims[dim] = ap_axes_join(layout.dims[dim], ap_axes_one(axis - (axis > s->axis)));
    }
  ap_type moved = ap_type_in(written, &layout);
  MlirType handle;
  AP_TRY(ap_type_handle(s->program, &moved, &handle));
  mlirValueSetType(value, handle);
  return AP_OK;
}

static ap_status add_copy(staging *s, int64_t index, MlirValue *out_copy) {
  static const char *const kinds[] = {"ap.param", "ap.batch", AP_BUFFER,
                                      AP_FROZEN,  "ap.group", AP_UPDATE_FUNCTION};
  ap_program *program = s->program;
  MlirValue original = s->graph.arguments[index]->handle;
  const char *name = ap_function_name(program, s->function, AP_ARGUMENTS, index);
  if (!name)
    return ap_out_of_memory(&program->error);
  MlirNamedAttribute marks[2 + AP_COUNT(kinds)] = {
      ap_named(program->context, "ap.name", ap_string_attr(program->context, name)),
      ap_named(program->context, "ap.copy", mlirUnitAttrGet(program->context))};
  int count = 2;
  for (int i = 0; i < AP_COUNT(kinds); i++) {
    MlirAttribute mark = ap_function_get(s->function, AP_ARGUMENTS, index, kinds[i]);
    if (mark.ptr)
      marks[count++] = ap_named(program->context, kinds[i], mark);
  }
  AP_TRY_PUSH(&program->arena, &s->copies, &program->error,
              mlirDictionaryAttrGet(program->context, count, marks));
  *out_copy = mlirBlockAddArgument(ap_body_of(s->function), mlirValueGetType(original),
                                   mlirValueGetLocation(original));
  return AP_OK;
}

static ap_status argument_on(staging *s, const ap_graph_value *argument, const ap_mesh *mesh,
                             MlirValue *out_value) {
  int64_t index = mlirBlockArgumentGetArgNumber(argument->handle);
  *out_value = argument->handle;
  if (s->axis == UNKNOWN && ap_is_pinned(argument))
    return AP_OK;
  const void *key[] = {argument, mesh};
  MlirValue *local =
      ap_map_insert(&s->local, &s->program->arena, key, sizeof key, sizeof *local, NULL);
  if (!local)
    return ap_out_of_memory(&s->program->error);
  if (!local->ptr) {
    *local = argument->handle;
    if (s->homes[index])
      AP_TRY(add_copy(s, index, local));
    else
      s->homes[index] = mesh;
    AP_TRY(move_to_stage(s, *local, argument->type, mesh));
  }
  *out_value = *local;
  return AP_OK;
}

static ap_status settle(staging *s, const ap_graph_op *node, MlirOperation op, int64_t chunk,
                        const ap_mesh *mesh);

static ap_status value_in(staging *s, const ap_graph_value *value, int64_t chunk,
                          const ap_mesh *mesh, MlirValue *out_value) {
  if (value->born < 0)
    return argument_on(s, value, mesh, out_value);
  *out_value = value->handle;
  if (s->rebuilt_depth[value->born] == 0)
    return AP_OK;
  struct {
    const void *value, *mesh;
    int64_t chunk;
  } key = {value, mesh, chunk};
  MlirValue *local =
      ap_map_insert(&s->local, &s->program->arena, &key, sizeof key, sizeof *local, NULL);
  if (!local)
    return ap_out_of_memory(&s->program->error);
  if (!local->ptr) {
    const ap_graph_op *node = &s->graph.ops[value->born];
    MlirOperation copy = mlirOperationClone(node->op.handle);
    mlirBlockInsertOwnedOperationBefore(ap_body_of(s->function), ap_return_of(s->function), copy);
    AP_TRY(settle(s, node, copy, chunk, mesh));
    *local = mlirOperationGetResult(copy, 0);
  }
  *out_value = *local;
  return AP_OK;
}

/* Puts `op`, which is the node's or a copy of it, at the end of the function, in its chunk. */
static ap_status settle(staging *s, const ap_graph_op *node, MlirOperation op, int64_t chunk,
                        const ap_mesh *mesh) {
  MlirContext context = s->program->context;
  /* An update does not make a stage hold the buffer. */
  for (int i = is_update(node); i < node->op.num_operands; i += 1 + is_update(node)) {
    MlirValue operand;
    AP_TRY(value_in(s, node->values[i], chunk, mesh, &operand));
    mlirOperationSetOperand(op, i, operand);
  }
  for (int i = 0; i < node->op.num_results; i++)
    AP_TRY(move_to_stage(s, mlirOperationGetResult(op, i),
                         node->op.tensors[node->op.num_operands + i], mesh));
  ap_set(op, "ap.chunk", ap_int_attr(context, chunk));
  ap_set(op, AP_RUNS_ON, mlirFlatSymbolRefAttrGet(context, ap_ref(mesh->name)));
  mlirOperationMoveBefore(op, ap_return_of(s->function));
  return AP_OK;
}

/* It runs with the optimizer, where a value may go to an earlier stage too. */
static ap_status update_copy(staging *s, MlirOperation update, MlirValue copy, MlirValue next,
                             const ap_mesh *mesh) {
  ap_builder b = ap_builder_at(s->program, ap_return_of(s->function));
  ap_builder_inherit(&b, update, AP_ROLE_OPTIMIZER);
  AP_BUILD(&b, "ap.update", AP_OPERANDS(copy, next));
  AP_TRY(b.status);
  ap_set(ap_bridge_previous_op(b.before), AP_RUNS_ON,
         mlirFlatSymbolRefAttrGet(s->program->context, ap_ref(mesh->name)));
  return AP_OK;
}

/* A buffer that nothing reads lives on `own`, where its next value is. */
static ap_status update_copies(staging *s, const ap_graph_op *node, int operand,
                               const ap_mesh *own) {
  const ap_graph_value *buffer = node->values[operand];
  MlirValue next = mlirOperationGetOperand(node->op.handle, operand + 1), unused;
  if (s->axis == UNKNOWN && ap_is_pinned(buffer))
    return update_copy(s, node->op.handle, buffer->handle, next, buffer->layout.mesh);
  if (!s->homes[mlirBlockArgumentGetArgNumber(buffer->handle)])
    AP_TRY(argument_on(s, buffer, own, &unused));
  for (int64_t i = 0; i < s->program->meshes.count; i++) {
    const void *key[] = {buffer, s->program->meshes.items[i]};
    const MlirValue *copy = ap_map_find(&s->local, key, sizeof key);
    if (copy)
      AP_TRY(update_copy(s, node->op.handle, *copy, next, s->program->meshes.items[i]));
  }
  return AP_OK;
}

static const ap_mesh *mesh_of(const staging *s, int64_t op) {
  return s->axis == UNKNOWN ? s->graph.ops[op].mesh : s->meshes.items[s->chunks[op]];
}

static ap_status spread_updates(staging *s) {
  for (int64_t i = 0; i < s->graph.num_ops; i++) {
    const ap_graph_op *node = &s->graph.ops[i];
    if (!is_update(node))
      continue;
    for (int j = 0; j < node->op.num_operands; j += 2)
      AP_TRY(update_copies(s, node, j, mesh_of(s, i)));
    mlirOperationDestroy(node->op.handle);
  }
  return AP_OK;
}

static const ap_layouts *held_copies(staging *s, int64_t argument) {
  return s->axis == UNKNOWN ? NULL : ap_held_copies(&s->held, s->function, argument);
}

static int64_t stage_of(const staging *s, const ap_mesh *mesh) {
  int64_t stage = 0;
  while (stage < s->meshes.count - 1 && s->meshes.items[stage] != mesh)
    stage++;
  return stage;
}

/* An op that reads a held weight runs on that weight's stage. Of several copies, the first and the
 * last user tell theirs. */
static ap_status find_held_stages(staging *s, const bool *is_model, int64_t *stages) {
  int64_t *weights, *last_users; /* by op: the argument that it is made of; by argument */
  AP_TRY_NEW(&s->program->arena, weights, s->graph.num_ops, &s->program->error);
  AP_TRY_NEW(&s->program->arena, last_users, s->graph.num_arguments, &s->program->error);
  memset(last_users, UNKNOWN, (size_t)s->graph.num_arguments * sizeof *last_users);
  for (int64_t i = 0; i < s->graph.num_ops; i++) {
    const ap_graph_op *node = &s->graph.ops[i];
    weights[i] = stages[i] = UNKNOWN;
    for (int j = 0; j < node->op.num_operands; j++) {
      const ap_graph_value *value = node->values[j];
      int64_t weight = value->born >= 0  ? weights[value->born]
                       : value->is_param ? mlirBlockArgumentGetArgNumber(value->handle)
                                         : UNKNOWN;
      const ap_layouts *copies = weight == UNKNOWN ? NULL : held_copies(s, weight);
      weights[i] = copies && !is_model[i] ? weight : weights[i];
      if (!copies || !is_model[i])
        continue;
      bool is_first = last_users[weight] == UNKNOWN;
      if (!is_first && copies->count > 1 &&
          stages[last_users[weight]] != stage_of(s, copies->items[0].mesh))
        stages[last_users[weight]] = UNKNOWN;
      stages[i] = stage_of(s, copies->items[is_first ? 0 : copies->count - 1].mesh);
      last_users[weight] = i;
    }
  }
  return AP_OK;
}

/* A session shares a tensor only between plans that have all its copies, in one order. */
static ap_status add_held_copies(staging *s) {
  for (int64_t i = 0; i < s->graph.num_arguments; i++) {
    const ap_layouts *copies = held_copies(s, i);
    MlirValue unused;
    for (int64_t j = 0; copies && j < copies->count; j++)
      AP_TRY(argument_on(s, s->graph.arguments[i], copies->items[j].mesh, &unused));
  }
  return AP_OK;
}

static ap_status rewrite(staging *s) {
  ap_program *program = s->program;
  AP_TRY(add_held_copies(s));
  for (int64_t chunk = 0; chunk < s->meshes.count; chunk++)
    for (int64_t i = 0; i < s->graph.num_ops; i++) {
      const ap_graph_op *node = &s->graph.ops[i];
      if (s->chunks[i] == chunk && s->rebuilt_depth[i] == 0)
        AP_TRY(settle(s, node, node->op.handle, chunk, mesh_of(s, i)));
    }
  AP_TRY(spread_updates(s));
  for (int64_t i = 0; i < s->graph.num_arguments; i++)
    if (!s->homes[i])
      AP_TRY(move_to_stage(s, s->graph.arguments[i]->handle, s->graph.arguments[i]->type,
                           s->meshes.items[0]));

  MlirAttribute *symbols;
  AP_TRY_NEW(&program->arena, symbols, s->meshes.count, &program->error);
  for (int64_t i = 0; i < s->meshes.count; i++)
    symbols[i] = mlirFlatSymbolRefAttrGet(program->context, ap_ref(s->meshes.items[i]->name));
  ap_set(s->function, "ap.chunks", mlirArrayAttrGet(program->context, s->meshes.count, symbols));
  if (s->axis != UNKNOWN)
    ap_program_erase_meshes(program, 1);
  ap_erase_unused(program, s->function, false);
  ap_stamp_roles(program, s->function);
  return ap_function_retype(program, s->function, &s->copies, NULL);
}

static ap_status check_options(ap_program *program, MlirOperation function,
                               const ap_option_values *options) {
  if (!options->pipeline_axis)
    return options->chunks == 1 ? AP_OK
                                : ap_fail(&program->error, AP_INVALID,
                                          "--chunks needs --pipeline-axis; a program on several "
                                          "meshes has the chunks that it is written with");
  AP_TRY(ap_require_axis(program, "pipeline-axis", options->pipeline_axis));
  if (program->meshes.count > 1)
    return ap_fail(&program->error, AP_INVALID,
                   "--pipeline-axis cuts one mesh, but this program is written on several");
  if (ap_function_progress(function) != AP_WRITTEN)
    return ap_fail(&program->error, AP_INVALID,
                   "--pipeline-axis comes too late: layouts are propagated");
  return AP_OK;
}

static ap_status cut_by_axis(staging *s, const ap_options *options, const bool *is_model) {
  ap_program *program = s->program;
  const ap_option_values *values = &options->values;
  ap_chunk_order placement = {.num_stages = program->meshes.items[0]->shape[s->axis],
                              .is_v =
                                  values->schedule && strcmp(values->schedule, AP_V_SCHEDULE) == 0};
  if (placement.is_v && values->chunks != 2 && ap_options_get(options, "chunks"))
    return ap_fail(&program->error, AP_INVALID,
                   "--schedule " AP_V_SCHEDULE
                   " has two chunks on each stage, but --chunks is %" PRId64,
                   values->chunks);
  placement.num_chunks = placement.num_stages * (placement.is_v ? 2 : values->chunks);
  AP_TRY(add_stage_meshes(s, placement));
  AP_TRY(ap_read_held_layouts(program, values, &s->held));
  int64_t *stages;
  AP_TRY_NEW(&program->arena, stages, s->graph.num_ops, &program->error);
  AP_TRY(find_held_stages(s, is_model, stages));
  return ap_balance_chunks(&s->graph, values, is_model, stages, placement, s->chunks);
}

AP_DEFINE_PASS(ap_cut_stages) {
  const ap_option_values *values = &options->values;
  staging s = {.program = program, .function = function, .axis = UNKNOWN};
  AP_TRY(check_options(program, function, values));
  if (values->pipeline_axis)
    s.axis = ap_mesh_axis(program->meshes.items[0], values->pipeline_axis,
                          strlen(values->pipeline_axis));
  else if (program->meshes.count < 2 || ap_function_progress(function) != AP_WRITTEN ||
           ap_get(function, "ap.chunks").ptr)
    return AP_OK;
  AP_FOR_EACH_OP (op, ap_body_of(function))
    if (ap_role_of(op) != AP_ROLE_FORWARD ||
        (ap_row_of(program, op) && mlirOperationGetNumResults(op) == 0 &&
         !ap_updates_buffers(program, op)))
      return s.axis == UNKNOWN
                 ? AP_OK
                 : ap_fail(&program->error, AP_INVALID,
                           "--pipeline-axis comes too late: the function has a backward pass");

  bool *is_model;
  ap_number_random_ops(program, function);
  ap_erase_unused(program, function, false);
  AP_TRY(ap_graph_build(program, function, &s.graph));
  AP_TRY_NEW(&program->arena, is_model, s.graph.num_ops, &program->error);
  AP_TRY_NEW(&program->arena, s.chunks, s.graph.num_ops, &program->error);
  AP_TRY_NEW(&program->arena, s.rebuilt_depth, s.graph.num_ops, &program->error);
  AP_TRY_NEW(&program->arena, s.homes, s.graph.num_arguments, &program->error);
  memset(s.chunks, UNKNOWN, (size_t)s.graph.num_ops * sizeof *s.chunks);
  find_rebuilt(&s);
  AP_TRY(find_model(&s, is_model));
  if (s.axis == UNKNOWN) {
    AP_TRY(chunks_from_meshes(&s, is_model));
    if (s.meshes.count < 2)
      return AP_OK;
  } else {
    AP_TRY(cut_by_axis(&s, options, is_model));
  }
  spread_chunks(&s, is_model);
  return rewrite(&s);
}
