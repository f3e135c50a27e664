/* One rank's view of a function: without the ops, arguments, results and param-grad entries of the
 * meshes that it is not in. Where a collective's far side was, ap.elsewhere stands for what is sent
 * to the rank, and ap.sent keeps alive what it sends. */
#include <inttypes.h>

#include "passes/passes.h"

typedef struct selection {
  ap_program *program;
  MlirOperation function;
  int64_t rank;
} selection;

static bool is_here(const selection *s, const ap_type *type) {
  return ap_mesh_position(type->layout.mesh, s->rank) >= 0;
}

static ap_status cut_off_far_sides(const selection *s, const ap_op *op) {
  ap_builder b = ap_builder_at(s->program, op->handle);
  b.mesh = NULL;
  if (!is_here(s, op->tensors[0])) {
    MlirValue stand_in = AP_BUILD(&b, "ap.elsewhere", .like = op->tensors[0]);
    AP_TRY(b.status);
    mlirValueSetType(stand_in, mlirValueGetType(mlirOperationGetOperand(op->handle, 0)));
    mlirOperationSetOperand(op->handle, 0, stand_in);
  } else if (!is_here(s, op->tensors[1])) {
    b.before = mlirOperationGetNextInBlock(op->handle);
    AP_BUILD(&b, "ap.sent", AP_OPERANDS(mlirOperationGetResult(op->handle, 0)));
  }
  return b.status;
}

/* Lists the ops that the rank has no part in. The others stop depending on them. */
static ap_status find_others(const selection *s, ap_operations *others) {
  ap_operations ops;
  AP_TRY(ap_list_operations(ap_body_of(s->function), &s->program->arena, &s->program->error, &ops));
  for (int64_t i = 0; i < ops.count - 1; i++) {
    ap_op op;
    bool takes_part = false;
    AP_TRY(ap_read_op(s->program, ops.items[i], &op));
    for (int j = 0; j < op.num_operands + op.num_results; j++)
      takes_part |= is_here(s, op.tensors[j]);
    if (!takes_part)
      AP_TRY_PUSH(&s->program->arena, others, &s->program->error, op.handle);
    else if (ap_changes_layout(op.def))
      AP_TRY(cut_off_far_sides(s, &op));
  }
  return AP_OK;
}

/* Keeps the arguments or results that are here. Each gets its name, which its place no longer
 * gives. */
static ap_status keep_own(const selection *s, ap_side side, ap_attributes *kept) {
  ap_program *program = s->program;
  MlirBlock body = ap_body_of(s->function);
  MlirOperation exit = ap_return_of(s->function);
  MlirAttribute list = ap_get(s->function, side == AP_RESULTS ? "res_attrs" : "arg_attrs");
  intptr_t count =
      side == AP_RESULTS ? mlirOperationGetNumOperands(exit) : mlirBlockGetNumArguments(body);
  AP_VEC(MlirValue) values = {0};
  for (intptr_t i = 0; i < count; i++) {
    MlirValue value = side == AP_RESULTS ? mlirOperationGetOperand(exit, i)
                                         : mlirBlockGetArgument(body, values.count);
    const char *name = ap_function_name(program, s->function, side, i);
    const ap_type *type;
    AP_TRY(name ? ap_value_type(program, value, &type) : ap_out_of_memory(&program->error));
    if (!is_here(s, type)) {
      if (side == AP_ARGUMENTS)
        mlirBlockEraseArgument(body, (unsigned)values.count);
      continue;
    }
    bool has_marks =
        list.ptr && mlirDictionaryAttrGetNumElements(mlirArrayAttrGetElement(list, i)) > 0;
    AP_TRY_PUSH(&program->arena, &values, &program->error, value);
    AP_TRY_PUSH(&program->arena, kept, &program->error,
                has_marks ? mlirArrayAttrGetElement(list, i)
                          : ap_name_dictionary(program->context, name, NULL));
  }
  if (side == AP_RESULTS)
    mlirOperationSetOperands(exit, values.count, values.items);
  mlirOperationRemoveAttributeByName(s->function,
                                     ap_ref(side == AP_RESULTS ? "res_attrs" : "arg_attrs"));
  return AP_OK;
}

AP_DEFINE_PASS(ap_select_rank) {
  selection s = {program, function, options->values.rank};
  AP_TRY(ap_apply_placements(program, function));
  int64_t highest = ap_world_size(program) - 1;
  if (s.rank < 0 || s.rank > highest)
    return ap_fail(&program->error, AP_INVALID,
                   "name a rank from 0 to %" PRId64 " with the option rank", highest);
  if (ap_get(function, "ap.rank").ptr)
    return ap_fail(&program->error, AP_INVALID, "the function is already the view of one rank");

  ap_operations others = {0};
  ap_attributes arguments = {0}, results = {0};
  AP_TRY(find_others(&s, &others));
  AP_TRY(keep_own(&s, AP_RESULTS, &results));
  for (int64_t i = others.count - 1; i >= 0; i--)
    mlirOperationDestroy(others.items[i]);
  AP_TRY(keep_own(&s, AP_ARGUMENTS, &arguments));
  mlirOperationRemoveAttributeByName(function, ap_ref("ap.seeds"));
  ap_set(function, "ap.rank", ap_int_attr(program->context, s.rank));
  return ap_function_retype(program, function, &arguments, &results);
}
