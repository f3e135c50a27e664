#include "passes/reshard/reshards.h"

ap_status ap_list_reshards(ap_program *program, MlirOperation parent, ap_operations *reshards) {
  AP_FOR_EACH_BLOCK (block, parent)
    AP_FOR_EACH_OP (op, block) {
      const ap_op_def *def = ap_row_of(program, op);
      if (def && def->form == AP_FORM_RESHARD)
        AP_TRY_PUSH(&program->arena, reshards, &program->error, op);
      else if (!def && !ap_is_module(op))
        AP_TRY(ap_list_reshards(program, op, reshards));
    }
  return AP_OK;
}

static bool has_layout(MlirValue value) {
  return mlirRankedTensorTypeGetEncoding(mlirValueGetType(value)).ptr;
}

bool ap_is_laid_out_reshard(ap_program *program, MlirOperation op) {
  return ap_has_form(program, op, AP_FORM_RESHARD) && has_layout(mlirOperationGetOperand(op, 0)) &&
         has_layout(mlirOperationGetResult(op, 0));
}

ap_reshard_key ap_reshard_key_of(MlirValue value, MlirOperation reshard) {
  ap_reshard_key key = {value, ap_origin_of(reshard)};
  key.origin.scope = mlirAttributeGetNull();
  return key;
}

bool ap_may_look_through(MlirOperation reshard, MlirOperation other) {
  ap_reshard_key a = ap_reshard_key_of((MlirValue){0}, reshard);
  ap_reshard_key b = ap_reshard_key_of((MlirValue){0}, other);
  return memcmp(&a, &b, sizeof a) == 0;
}

bool ap_block_encloses(MlirBlock block, MlirOperation op) {
  for (; op.ptr; op = mlirOperationGetParentOperation(op))
    if (mlirBlockEqual(mlirOperationGetBlock(op), block))
      return true;
  return false;
}

/* Completes the reshard's cause with its two layouts, which its steps no longer show. */
static const char *full_cause(ap_builder *builder, MlirOperation reshard) {
  MlirStringRef cause = ap_location_cause(builder->location);
  const ap_type *from = ap_type_of(builder, mlirOperationGetOperand(reshard, 0));
  const ap_type *to = ap_type_of(builder, mlirOperationGetResult(reshard, 0));
  ap_text text = {0};
  ap_append_ref(cause.length > 0 ? cause : ap_ref("ap.reshard"), &text);
  for (int side = 0; side < 2 && !memmem(cause.data, cause.length, " -> ", 4); side++) {
    const ap_type *type = side ? to : from;
    ap_text_puts(&text, side ? " -> " : ": ");
    if (builder->status == AP_OK && from->layout.mesh != to->layout.mesh)
      ap_text_printf(&text, "@%s", type->layout.mesh->name);
    ap_layout_print(&text, type);
  }
  return ap_text_finish(&text, &builder->program->arena);
}

ap_status ap_build_route(ap_program *program, MlirOperation reshard, MlirValue source,
                         const ap_route *route, bool as_steps, MlirValue *out_stops) {
  ap_builder builder = ap_builder_at(program, reshard);
  const char *cause = full_cause(&builder, reshard);
  if (!cause)
    return ap_out_of_memory(&program->error);
  for (int i = 0; i < route->num_steps && builder.status == AP_OK; i++) {
    const ap_type *from = ap_type_of(&builder, source);
    ap_type to = ap_type_in(from, &route->stops[i]);
    ap_step step;
    const char *name = as_steps && ap_step_classify(from, &to, &step)
                           ? ap_step_row(program->op_table, step.kind)->name
                           : "ap.reshard";
    source = out_stops[i] = ap_build_layout_op(&builder, name, source, &route->stops[i], cause);
  }
  return builder.status;
}
