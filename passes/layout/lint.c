/* Warns where the annotations cost more than their author is likely to expect. Repeated layers
 * share one warning. Only the forward pass is read: the backward pass mirrors it. */
#include <inttypes.h>

#include "dialects/bridge.h"
#include "passes/passes.h"

typedef struct finding {
  MlirLocation first;
  const char *text;
  int64_t count;
} finding;

typedef struct findings {
  ap_map by_text;
  AP_VEC(finding *) list;
  ap_map asked; /* by value and type: whether a reshard that was asked for gives it that type */
} findings;

static ap_status note(ap_program *program, findings *found, MlirOperation op, const char *text) {
  finding *entry = !text ? NULL
                         : ap_map_insert(&found->by_text, &program->arena, text, strlen(text),
                                         sizeof *entry, NULL);
  if (!entry)
    return ap_out_of_memory(&program->error);
  if (entry->count++ > 0)
    return AP_OK;
  entry->first = mlirOperationGetLocation(op);
  entry->text = text;
  AP_TRY_PUSH(&program->arena, &found->list, &program->error, entry);
  return AP_OK;
}

static ap_status check_repeated_work(ap_program *program, const ap_op *op, findings *found) {
  const ap_mesh *mesh = ap_result_of(op)->layout.mesh;
  ap_axis_set idle = ap_mesh_wide_axes(mesh);
  for (int i = 0; i < op->num_operands; i++)
    idle &= ~ap_layout_split_axes(&op->tensors[i]->layout);
  if (!idle)
    return AP_OK;
  ap_text text = {0};
  ap_text_printf(&text, "the %" PRId64 " ranks along ", ap_mesh_parts(mesh, ap_axes_of(idle)));
  ap_axes_print(&text, mesh, ap_axes_of(idle));
  ap_text_printf(&text, " repeat each other's work in %s: no operand is split there",
                 op->def->work);
  return note(program, found, op->handle, ap_text_finish(&text, &program->arena));
}

/* A reshard that the user wrote has no cause, and one for a written layout says so. */
static bool was_asked_for(MlirOperation reshard) {
  MlirStringRef cause = ap_location_cause(mlirOperationGetLocation(reshard));
  return cause.length < strlen("operand") || memcmp(cause.data, "operand", strlen("operand")) != 0;
}

static bool is_asked_for_as(ap_program *program, MlirValue value, MlirType type) {
  AP_FOR_EACH_USE (use, value) {
    MlirOperation user = mlirOpOperandGetOwner(use);
    if (ap_has_form(program, user, AP_FORM_RESHARD) && was_asked_for(user) &&
        mlirTypeEqual(mlirValueGetType(mlirOperationGetResult(user, 0)), type))
      return true;
  }
  return false;
}

/* Those are what the flag asks for. */
static bool gathers_sequence(const ap_type *from, const char *axis) {
  const ap_mesh *mesh = from->layout.mesh;
  int index = axis ? ap_mesh_axis(mesh, axis, strlen(axis)) : -1;
  return index >= 0 && from->rank > 2 && ap_axes_set(from->layout.dims[1]) >> index & 1;
}

static ap_status check_gather(ap_program *program, const ap_op *op, findings *found) {
  const ap_type *from = op->tensors[0], *to = op->tensors[1];
  if (was_asked_for(op->handle) || ap_type_block_elements(to) < ap_type_elements(to) ||
      ap_type_block_elements(from) == ap_type_elements(from) || to->layout.pending)
    return AP_OK;
  struct {
    MlirValue value;
    MlirType type;
  } key = {ap_tensor_value(op, 0), mlirValueGetType(ap_tensor_value(op, 1))};
  bool added;
  bool *asked =
      ap_map_insert(&found->asked, &program->arena, &key, sizeof key, sizeof *asked, &added);
  if (!asked)
    return ap_out_of_memory(&program->error);
  if (added)
    *asked = is_asked_for_as(program, key.value, key.type);
  if (*asked)
    return AP_OK;
  MlirStringRef cause = ap_location_cause(mlirOperationGetLocation(op->handle));
  return note(program, found, op->handle,
              ap_arena_printf(&program->arena,
                              "a whole %s tensor is gathered from %s for %.*s, though no "
                              "annotation asks for it whole",
                              ap_shape_phrase(from).text, ap_layout_phrase(from).text,
                              AP_REF_ARGS(cause)));
}

AP_DEFINE_PASS(ap_lint) {
  findings found = {0};
  AP_FOR_EACH_OP (handle, ap_body_of(function)) {
    const ap_op_def *def = ap_row_of(program, handle);
    bool multiplies = def && def->work;
    if (!def || ap_role_of(handle) != AP_ROLE_FORWARD ||
        (!multiplies && def->form != AP_FORM_RESHARD))
      continue;
    ap_op op;
    AP_TRY(ap_read_op(program, handle, &op));
    if (!multiplies && gathers_sequence(op.tensors[0], options->values.sequence_axis))
      continue;
    AP_TRY(multiplies ? check_repeated_work(program, &op, &found)
                      : check_gather(program, &op, &found));
  }
  for (int64_t i = 0; i < found.list.count; i++) {
    const finding *entry = found.list.items[i];
    const char *text = entry->count == 1
                           ? entry->text
                           : ap_arena_printf(&program->arena, "%s (%" PRId64 " places)",
                                             entry->text, entry->count);
    if (!text)
      return ap_out_of_memory(&program->error);
    ap_bridge_warn(entry->first, text);
  }
  return AP_OK;
}
