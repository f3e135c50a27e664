#include "ir/builder.h"

#include <math.h>
#include <stdio.h>

#include "ir/function.h"
#include "ir/placement.h"
#include "ir/route.h"

static void inherit(ap_builder *builder, MlirOperation op) {
  builder->location = mlirOperationGetLocation(op);
  builder->origin = ap_origin_of(op);
  if (mlirOperationGetNumResults(op) > 0)
    builder->mesh = ap_type_of(builder, mlirOperationGetResult(op, 0))->layout.mesh;
  if (ap_function_progress(mlirOperationGetParentOperation(op)) == AP_WRITTEN)
    builder->mesh = NULL;
}

ap_builder ap_builder_at(ap_program *program, MlirOperation op) {
  ap_builder builder = {.program = program, .block = mlirOperationGetBlock(op), .before = op};
  inherit(&builder, op);
  return builder;
}

void ap_builder_inherit(ap_builder *builder, MlirOperation op, ap_role role) {
  inherit(builder, op);
  builder->origin.role = ap_role_attr(builder->program->context, role);
}

bool ap_builder_check(ap_builder *builder, ap_status status) {
  if (builder->status == AP_OK)
    builder->status = ap_located(builder->program, builder->location, status);
  return builder->status == AP_OK;
}

const ap_type *ap_type_of(ap_builder *builder, MlirValue value) {
  static const ap_type scalar = {0};
  const ap_type *type = &scalar;
  if (builder->status == AP_OK)
    ap_builder_check(
        builder, value.ptr
                     ? ap_read_type(builder->program, mlirValueGetType(value), &type)
                     : ap_fail(&builder->program->error, AP_INVALID, "an operand is a null value"));
  return type;
}

/* Creates and inserts an op whose tensors are settled. */
static MlirOperation create(ap_builder *builder, const ap_op *op, const MlirValue *operands,
                            MlirLocation location) {
  MlirContext context = builder->program->context;
  MlirType results[AP_MAX_RESULTS];
  for (int i = 0; i < op->num_results && builder->status == AP_OK; i++)
    ap_builder_check(
        builder, ap_type_handle(builder->program, op->tensors[op->num_operands + i], &results[i]));
  if (builder->status != AP_OK)
    return (MlirOperation){0};

  MlirNamedAttribute attributes[AP_MAX_ATTRS + AP_ORIGIN_PARTS];
  int num_attributes = ap_origin_attributes(context, &builder->origin, attributes);
  for (int i = 0; i < AP_MAX_ATTRS && op->def->attrs[i].name; i++) {
    MlirAttribute value = op->attrs[i].name
                              ? ap_encode_attr(context, &op->def->attrs[i], &op->attrs[i])
                              : mlirAttributeGetNull();
    if (value.ptr)
      attributes[num_attributes++] = ap_named(context, op->attrs[i].name, value);
  }

  MlirOperationState state = mlirOperationStateGet(ap_ref(op->def->name), location);
  if (op->num_operands > 0)
    mlirOperationStateAddOperands(&state, op->num_operands, operands);
  if (op->num_results > 0)
    mlirOperationStateAddResults(&state, op->num_results, results);
  if (num_attributes > 0)
    mlirOperationStateAddAttributes(&state, num_attributes, attributes);
  MlirOperation created = mlirOperationCreate(&state);
  mlirBlockInsertOwnedOperationBefore(builder->block, builder->before, created);
  return created;
}

MlirValue ap_build_layout_op(ap_builder *builder, const char *name, MlirValue value,
                             const ap_layout *layout, const char *cause) {
  const ap_type *from = ap_type_of(builder, value);
  ap_type to = ap_type_in(from, layout);
  static const ap_attr unset[AP_MAX_ATTRS];
  ap_op op = {.def = ap_find_row(builder->program->op_table, ap_ref(name)),
              .num_operands = 1,
              .num_results = 1,
              .tensors = (const ap_type *[]){from, &to},
              .attrs = unset};
  MlirOperation created =
      create(builder, &op, &value,
             cause ? ap_location_with_cause(builder->location, cause) : builder->location);
  return created.ptr ? mlirOperationGetResult(created, 0) : (MlirValue){0};
}

MlirValue ap_build_reshard(ap_builder *builder, MlirValue value, const ap_layout *layout,
                           const char *reason) {
  if (!layout->mesh || ap_layout_equal(&ap_type_of(builder, value)->layout, layout))
    return value;
  return ap_build_layout_op(builder, "ap.reshard", value, layout, reason);
}

MlirValue ap_build_resolved(ap_builder *builder, MlirValue value, const char *reason) {
  ap_layout resolved = ap_layout_resolved(ap_type_of(builder, value)->layout);
  return ap_build_reshard(builder, value, &resolved, reason);
}

MlirValue ap_build_operand(ap_builder *builder, const ap_op *op, int operand, MlirValue value,
                           const ap_layout *layout) {
  if (ap_layout_equal(&ap_type_of(builder, value)->layout, layout))
    return value;
  ap_phrase reason;
  snprintf(reason.text, sizeof reason.text, "operand %d of %s", operand, op->def->name);
  return ap_build_reshard(builder, value, layout, reason.text);
}

typedef struct choice {
  ap_program *program;
  const ap_op *op;
  const ap_layout *aim; /* may be NULL */
  ap_layout layouts[AP_MAX_TENSORS];
  int64_t heavy_parts;
  double bytes;
  bool carries;
} choice;

/* A placement that takes the operands as they lie is the one that the caller meant. */
static bool weigh(void *context, const ap_placement *placement) {
  choice *c = context;
  const ap_op *op = c->op;
  const ap_layout *result = &placement->layouts[op->num_operands];
  ap_layout resolved = ap_layout_resolved(*result);
  bool fits = !c->aim || ap_layout_equal(&resolved, c->aim);
  double bytes = (double)placement->statistic_bytes;
  for (int i = 0; i < op->num_operands; i++) {
    fits &= ap_layout_equal(&op->tensors[i]->layout, &placement->layouts[i]);
    bytes +=
        ap_route_bytes(c->program, op->tensors[i], &op->tensors[i]->layout, &placement->layouts[i]);
  }
  if (!fits)
    bytes += ap_route_bytes(c->program, ap_result_of(op), result, c->aim ? c->aim : &resolved);
  int64_t heavy_parts = placement->is_heavy ? placement->parts : 1;
  bool cheaper = bytes < c->bytes || (bytes == c->bytes && c->carries && !placement->carries);
  if (fits || heavy_parts > c->heavy_parts || (heavy_parts == c->heavy_parts && cheaper)) {
    memcpy(c->layouts, placement->layouts,
           (size_t)(op->num_operands + op->num_results) * sizeof(ap_layout));
    c->heavy_parts = heavy_parts;
    c->bytes = bytes;
    c->carries = placement->carries;
  }
  return !fits;
}

static void place(ap_builder *builder, const ap_op *op, const ap_type *like, MlirValue *operands,
                  ap_type *results) {
  ap_layout aim = like ? ap_layout_resolved(like->layout) : (ap_layout){0};
  ap_suggestion suggestions[AP_MAX_TENSORS];
  int count = 0;
  for (; count < op->num_operands; count++)
    suggestions[count] = (ap_suggestion){count, &op->tensors[count]->layout};
  if (aim.mesh)
    suggestions[count++] = (ap_suggestion){op->num_operands, &aim};

  choice c;
  c.program = builder->program;
  c.op = op;
  c.aim = aim.mesh ? &aim : NULL;
  c.heavy_parts = 0;
  c.bytes = INFINITY;
  c.carries = false;
  ap_visit_placements(op, count > 0 ? suggestions[0].layout->mesh : builder->mesh, count,
                      suggestions, weigh, &c);
  for (int i = 0; i < op->num_operands; i++)
    operands[i] = ap_build_operand(builder, op, i, operands[i], &c.layouts[i]);
  for (int i = 0; i < op->num_results; i++)
    results[i].layout = c.layouts[op->num_operands + i];
}

/* An op that is not built yet, and what it points to. */
typedef struct draft {
  ap_op op;
  const ap_type *tensors[AP_MAX_TENSORS];
  ap_attr attrs[AP_MAX_ATTRS];
  ap_type results[AP_MAX_RESULTS];
} draft;

static ap_status describe(ap_builder *builder, const ap_request *request, draft *d) {
  ap_error *err = &builder->program->error;
  ap_op *op = &d->op;
  ap_type *results = d->results;
  *op = (ap_op){.tensors = d->tensors, .attrs = d->attrs};
  op->def = ap_find_row(builder->program->op_table, ap_ref(request->name));
  if (!op->def || ap_changes_layout(op->def))
    return ap_fail(err, AP_INVALID, "is not a compute op");
  op->num_operands = request->num_operands;
  op->num_results = request->results ? request->num_results : op->def->shape != NULL;
  AP_TRY(ap_check_arity(op->def, op->num_operands, op->num_results, err));
  for (int i = 0; i < op->num_operands; i++)
    d->tensors[i] = ap_type_of(builder, request->operands[i]);
  AP_TRY(builder->status);

  for (int i = 0; i < AP_MAX_ATTRS && op->def->attrs[i].name; i++) {
    d->attrs[i] = (ap_attr){0};
    for (int j = 0; j < AP_MAX_ATTRS; j++)
      if (request->attrs[j].name && strcmp(request->attrs[j].name, op->def->attrs[i].name) == 0)
        d->attrs[i] = request->attrs[j];
    if (!op->attrs[i].name && !op->def->attrs[i].optional)
      return ap_fail(err, AP_INVALID, "needs the attribute '%s'", op->def->attrs[i].name);
  }
  for (int i = 0; i < op->num_results; i++) {
    results[i] = request->like ? ap_type_in(request->like, &(ap_layout){0}) : (ap_type){0};
    d->tensors[op->num_operands + i] = &results[i];
  }
  if (op->num_results == 0)
    return AP_OK;
  AP_TRY(ap_type_check(&results[0], err));
  AP_TRY(op->def->shape(op, results, err));
  for (int i = 0; i < op->num_results; i++) {
    results[i].layout = (ap_layout){0};
    AP_TRY(ap_type_check(&results[i], err));
  }
  return AP_OK;
}

MlirValue ap_build(ap_builder *builder, const ap_request *request) {
  for (int i = 0; request->results && i < request->num_results; i++)
    request->results[i] = (MlirValue){0};
  if (builder->status != AP_OK)
    return (MlirValue){0};
  draft d;
  const ap_op *op = &d.op;
  if (!ap_builder_check(builder, describe(builder, request, &d))) {
    ap_error_prefix(&builder->program->error, "%s", request->name);
    return (MlirValue){0};
  }
  MlirValue operands[AP_MAX_OPERANDS] = {{0}};
  for (int i = 0; i < op->num_operands; i++)
    operands[i] = request->operands[i];
  if (builder->mesh && op->def->rule)
    place(builder, op, request->like, operands, d.results);
  else if (builder->mesh && op->num_results > 0)
    d.results[0].layout = op->tensors[0]->layout;

  MlirOperation created = create(builder, op, operands, builder->location);
  for (int i = 0; created.ptr && request->results && i < op->num_results; i++)
    request->results[i] = mlirOperationGetResult(created, i);
  return created.ptr && op->num_results > 0 ? mlirOperationGetResult(created, 0) : (MlirValue){0};
}

MlirValue ap_build_again(ap_builder *builder, const ap_op *op, const MlirValue *operands,
                         const ap_type *like, MlirValue *out_results) {
  if (ap_changes_layout(op->def)) {
    out_results[0] = ap_build_layout_op(builder, "ap.reshard", operands[0], &like->layout, NULL);
  } else {
    ap_request request = {.name = op->def->name,
                          .num_operands = op->num_operands,
                          .operands = operands,
                          .like = like,
                          .num_results = op->num_results,
                          .results = out_results};
    for (int i = 0, given = 0; i < AP_MAX_ATTRS && op->def->attrs[i].name; i++)
      if (op->attrs[i].name)
        request.attrs[given++] = op->attrs[i];
    ap_build(builder, &request);
  }
  return out_results[0];
}

MlirOperation ap_build_copy(ap_builder *builder, MlirOperation op) {
  MlirOperation copy = mlirOperationClone(op);
  ap_set_origin(copy, &builder->origin);
  mlirBlockInsertOwnedOperationBefore(builder->block, builder->before, copy);
  return copy;
}
