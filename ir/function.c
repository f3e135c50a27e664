#include "ir/function.h"

#include <inttypes.h>

static const char *const progress_names[] = {"written", "propagated", "partitioned"};
static const char *const side_attributes[] = {"arg_attrs", "res_attrs"};

ap_progress ap_function_progress(MlirOperation function) {
  MlirStringRef name = ap_string_of(ap_get(function, "ap.progress"));
  ap_progress progress = AP_PARTITIONED;
  while (progress > AP_WRITTEN && !ap_ref_is(name, progress_names[progress]))
    progress--;
  return progress;
}

void ap_function_set_progress(MlirOperation function, ap_progress progress) {
  ap_set(function, "ap.progress",
         ap_string_attr(mlirOperationGetContext(function), progress_names[progress]));
}

bool ap_is_function(MlirOperation op) { return ap_is(op, "func.func") && ap_body_of(op).ptr; }

bool ap_is_straight_line(MlirOperation function) {
  return !mlirBlockGetNextInRegion(ap_body_of(function)).ptr &&
         ap_is(ap_return_of(function), "func.return");
}

ap_status ap_find_entry(ap_program *program, MlirOperation *out_function) {
  *out_function = (MlirOperation){0};
  AP_FOR_EACH_OP (op, ap_body_of(program->module)) {
    if (!ap_is_function(op) || ap_ref_is(ap_string_of(ap_get(op, "sym_visibility")), "private"))
      continue;
    if (out_function->ptr)
      return ap_fail_at(program, mlirOperationGetLocation(op),
                        "this is a second public func.func; a program has exactly one");
    *out_function = op;
  }
  if (!out_function->ptr)
    return ap_fail_at(program, mlirOperationGetLocation(program->module),
                      "the program has no public func.func");
  return AP_OK;
}

ap_status ap_read_chunks(ap_program *program, MlirOperation function, ap_chunk_meshes *out_meshes) {
  MlirAttribute list = ap_get(function, "ap.chunks");
  *out_meshes = (ap_chunk_meshes){0};
  if (list.ptr && !mlirAttributeIsAArray(list))
    return ap_fail(&program->error, AP_INVALID, "ap.chunks must list meshes");
  for (intptr_t i = 0; list.ptr && i < mlirArrayAttrGetNumElements(list); i++) {
    const ap_mesh *mesh;
    if (!mlirAttributeIsAFlatSymbolRef(mlirArrayAttrGetElement(list, i)))
      return ap_fail(&program->error, AP_INVALID, "ap.chunks must list meshes");
    AP_TRY(ap_find_mesh(program, mlirArrayAttrGetElement(list, i), &mesh));
    AP_TRY_PUSH(&program->arena, out_meshes, &program->error, mesh);
  }
  return AP_OK;
}

MlirAttribute ap_function_get(MlirOperation function, ap_side side, int64_t index,
                              const char *name) {
  MlirAttribute list = ap_get(function, side_attributes[side]);
  if (!list.ptr || index >= mlirArrayAttrGetNumElements(list))
    return mlirAttributeGetNull();
  return mlirDictionaryAttrGetElementByName(mlirArrayAttrGetElement(list, index), ap_ref(name));
}

const char *ap_function_name(ap_program *program, MlirOperation function, ap_side side,
                             int64_t index) {
  MlirStringRef name = ap_string_of(ap_function_get(function, side, index, "ap.name"));
  if (name.length > 0)
    return ap_arena_string(&program->arena, name.data, name.length);
  return ap_arena_printf(&program->arena, "%s%" PRId64, side == AP_RESULTS ? "out" : "arg", index);
}

static ap_status extend(ap_program *program, MlirOperation function, ap_side side, intptr_t count,
                        const ap_attributes *added) {
  if (!added || added->count == 0)
    return AP_OK;
  MlirAttribute before = ap_get(function, side_attributes[side]);
  MlirAttribute *all;
  AP_TRY_NEW(&program->arena, all, count, &program->error);
  intptr_t kept = count - added->count;
  for (intptr_t i = 0; i < count; i++)
    all[i] = i >= kept    ? added->items[i - kept]
             : before.ptr ? mlirArrayAttrGetElement(before, i)
                          : mlirDictionaryAttrGet(program->context, 0, NULL);
  ap_set(function, side_attributes[side], mlirArrayAttrGet(program->context, count, all));
  return AP_OK;
}

ap_status ap_function_retype(ap_program *program, MlirOperation function,
                             const ap_attributes *added_arguments,
                             const ap_attributes *added_results) {
  MlirBlock body = ap_body_of(function);
  MlirOperation exit = ap_return_of(function);
  intptr_t num_arguments = mlirBlockGetNumArguments(body);
  intptr_t num_results = mlirOperationGetNumOperands(exit);
  MlirType *types;
  AP_TRY_NEW(&program->arena, types, num_arguments + num_results, &program->error);
  for (intptr_t i = 0; i < num_arguments; i++)
    types[i] = mlirValueGetType(mlirBlockGetArgument(body, i));
  for (intptr_t i = 0; i < num_results; i++)
    types[num_arguments + i] = mlirValueGetType(mlirOperationGetOperand(exit, i));
  ap_set(function, "function_type",
         mlirTypeAttrGet(mlirFunctionTypeGet(program->context, num_arguments, types, num_results,
                                             types + num_arguments)));
  AP_TRY(extend(program, function, AP_ARGUMENTS, num_arguments, added_arguments));
  return extend(program, function, AP_RESULTS, num_results, added_results);
}

MlirAttribute ap_name_dictionary(MlirContext context, const char *name, const char *mark) {
  MlirNamedAttribute entries[2] = {ap_named(context, "ap.name", ap_string_attr(context, name))};
  if (mark)
    entries[1] = ap_named(context, mark, mlirUnitAttrGet(context));
  return mlirDictionaryAttrGet(context, mark ? 2 : 1, entries);
}
