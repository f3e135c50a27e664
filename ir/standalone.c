/* A builder that owns its context and its module: the public way to write a program. */
#include <stdlib.h>

#include "ir/builder.h"
#include "ir/function.h"
#include "ir/verify.h"

typedef struct standalone {
  ap_builder builder; /* first, so that the two convert */
  ap_program program;
  MlirOperation function;
  ap_attributes arguments, results;
  AP_VEC(MlirValue) returned;
} standalone;

static ap_status start(standalone *s, MlirContext context) {
  MlirLocation nowhere = mlirLocationUnknownGet(context);
  MlirModule module = mlirModuleCreateEmpty(nowhere);
  AP_TRY(ap_program_open(&s->program, mlirModuleGetOperation(module)));
  s->function =
      mlirOperationCreateParse(context, ap_ref("func.func @main() { return }"), ap_ref(""));
  mlirBlockAppendOwnedOperation(mlirModuleGetBody(module), s->function);
  s->builder = ap_builder_at(&s->program, ap_return_of(s->function));
  s->builder.location = nowhere;
  return AP_OK;
}

ap_status ap_builder_create(ap_error *err, ap_builder **out_builder) {
  standalone *s = calloc(1, sizeof *s);
  *out_builder = NULL;
  if (!s)
    return ap_out_of_memory(err);
  ap_status status = start(s, ap_context_create());
  if (status == AP_OK) {
    *out_builder = &s->builder;
    return AP_OK;
  }
  *err = s->program.error;
  ap_builder_destroy(&s->builder);
  return status;
}

void ap_builder_destroy(ap_builder *builder) {
  standalone *s = (standalone *)builder;
  if (!s)
    return;
  mlirOperationDestroy(s->program.module);
  mlirContextDestroy(s->program.context);
  ap_program_close(&s->program);
  free(s);
}

static ap_status add_argument(standalone *s, const char *name, ap_argument_kind kind,
                              const ap_type *type, MlirValue *out_value) {
  ap_program *program = &s->program;
  const char *mark = kind == AP_ARGUMENT_PARAM   ? "ap.param"
                     : kind == AP_ARGUMENT_BATCH ? "ap.batch"
                                                 : NULL;
  MlirType handle;
  AP_TRY(ap_type_handle(program, type, &handle));
  AP_TRY_PUSH(&program->arena, &s->arguments, &program->error,
              ap_name_dictionary(program->context, name, mark));
  *out_value = mlirBlockAddArgument(s->builder.block, handle, s->builder.location);
  return AP_OK;
}

MlirValue ap_build_argument(ap_builder *builder, const char *name, ap_argument_kind kind,
                            ap_dtype dtype, ap_dims shape) {
  ap_type type = {.dtype = dtype, .rank = shape.count};
  for (int dim = 0; dim < shape.count && dim < AP_MAX_DIMS; dim++)
    type.shape[dim] = shape.at[dim];
  MlirValue value = {0};
  if (builder->status == AP_OK &&
      !ap_builder_check(builder, add_argument((standalone *)builder, name, kind, &type, &value)))
    ap_error_prefix(&builder->program->error, "argument '%s'", name);
  return value;
}

void ap_build_result(ap_builder *builder, const char *name, MlirValue value) {
  standalone *s = (standalone *)builder;
  ap_program *program = &s->program;
  (void)ap_type_of(builder, value);
  if (builder->status == AP_OK &&
      !(AP_PUSH(&program->arena, &s->returned, value) &&
        AP_PUSH(&program->arena, &s->results, ap_name_dictionary(program->context, name, NULL))))
    ap_builder_check(builder, ap_out_of_memory(&program->error));
}

void ap_builder_set_scope(ap_builder *builder, const char *scope) {
  builder->origin.scope =
      scope ? ap_string_attr(builder->program->context, scope) : mlirAttributeGetNull();
}

static ap_status finish(standalone *s, char **out_text) {
  AP_TRY(s->builder.status);
  mlirOperationSetOperands(ap_return_of(s->function), s->returned.count, s->returned.items);
  AP_TRY(ap_function_retype(&s->program, s->function, &s->arguments, &s->results));
  ap_text text = {0};
  mlirOperationPrint(s->program.module, ap_append_ref, &text);
  if (!text.failed) {
    *out_text = text.data;
    return AP_OK;
  }
  ap_text_release(&text);
  return ap_out_of_memory(&s->program.error);
}

ap_status ap_builder_finish(ap_builder *builder, ap_error *err, char **out_text) {
  *out_text = NULL;
  ap_status status = finish((standalone *)builder, out_text);
  if (status != AP_OK)
    *err = builder->program->error;
  return status;
}
