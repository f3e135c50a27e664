/* A builder that owns its module: the public way to write a program. */
#include <stdlib.h>

#include "ir/buffers.h"
#include "ir/builder.h"
#include "ir/context.h"
#include "ir/diagnostics.h"
#include "ir/function.h"

typedef struct standalone {
  ap_builder builder; /* first, so that the two convert */
  ap_program program;
  bool owns_context;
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
  s->builder.is_standalone = true;
  return AP_OK;
}

static void release(standalone *s) {
  mlirOperationDestroy(s->program.module);
  ap_program_close(&s->program);
  if (s->owns_context)
    mlirContextDestroy(s->program.context);
  free(s);
}

/* With a context of its own if `context` is null. */
static ap_status create(MlirContext context, ap_error *err, ap_builder **out_builder) {
  standalone *s = calloc(1, sizeof *s);
  if (!s)
    return ap_out_of_memory(err);
  s->owns_context = !context.ptr;
  ap_status status = start(s, s->owns_context ? ap_context_create() : context);
  if (status == AP_OK) {
    *out_builder = &s->builder;
    return AP_OK;
  }
  *err = s->program.error;
  release(s);
  return status;
}

ap_status ap_builder_create(ap_error *err, ap_builder **out_builder) {
  *out_builder = NULL;
  return create((MlirContext){0}, err, out_builder);
}

ap_status ap_builder_create_in(MlirContext context, ap_error *err, ap_builder **out_builder) {
  *out_builder = NULL;
  AP_TRY(ap_load_dialects(context, err));
  return create(context, err, out_builder);
}

void ap_builder_destroy(ap_builder *builder) {
  if (builder && builder->is_standalone)
    release((standalone *)builder);
}

/* The builder that a pass lends to the gradient of a declared op can only add ops. */
static bool can_change_function(ap_builder *builder) {
  if (builder->status == AP_OK && !builder->is_standalone)
    ap_builder_check(builder,
                     ap_fail(&builder->program->error, AP_INVALID,
                             "a gradient cannot add arguments, results or updates, or finish"));
  return builder->status == AP_OK;
}

static bool can_add(ap_builder *builder, const char *name) {
  return can_change_function(builder) &&
         (name || ap_builder_check(builder, ap_fail(&builder->program->error, AP_INVALID,
                                                    "an argument or a result needs a name")));
}

static ap_status add_argument(standalone *s, const char *name, ap_argument_kind kind,
                              const ap_type *type, MlirValue *out_value) {
  ap_program *program = &s->program;
  const char *mark = kind == AP_ARGUMENT_PARAM    ? "ap.param"
                     : kind == AP_ARGUMENT_BATCH  ? "ap.batch"
                     : kind == AP_ARGUMENT_BUFFER ? AP_BUFFER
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
  if (can_add(builder, name) &&
      !ap_builder_check(builder, add_argument((standalone *)builder, name, kind, &type, &value)))
    ap_error_prefix(&builder->program->error, "argument '%s'", name);
  return value;
}

void ap_build_result(ap_builder *builder, const char *name, MlirValue value) {
  standalone *s = (standalone *)builder;
  ap_program *program = &s->program;
  (void)ap_type_of(builder, value);
  if (can_add(builder, name) &&
      !(AP_PUSH(&program->arena, &s->returned, value) &&
        AP_PUSH(&program->arena, &s->results, ap_name_dictionary(program->context, name, NULL))))
    ap_builder_check(builder, ap_out_of_memory(&program->error));
}

static ap_status check_update(standalone *s, MlirValue buffer, MlirValue next) {
  ap_error *err = &s->program.error;
  const ap_type *has = ap_type_of(&s->builder, buffer), *gets = ap_type_of(&s->builder, next);
  AP_TRY(s->builder.status);
  MlirAttribute marks = {0};
  if (mlirValueIsABlockArgument(buffer) &&
      mlirBlockEqual(mlirBlockArgumentGetOwner(buffer), s->builder.block))
    marks = s->arguments.items[mlirBlockArgumentGetArgNumber(buffer)];
  if (!marks.ptr || !mlirDictionaryAttrGetElementByName(marks, ap_ref(AP_BUFFER)).ptr)
    return ap_fail(err, AP_INVALID, "ap.update: needs an argument of the kind AP_ARGUMENT_BUFFER");
  MlirStringRef name = ap_string_of(mlirDictionaryAttrGetElementByName(marks, ap_ref("ap.name")));
  if (!ap_type_equal(has, gets))
    return ap_fail(err, AP_INVALID, "ap.update: '%.*s' is %s, but its next value is %s",
                   AP_REF_ARGS(name), ap_shape_phrase(has).text, ap_shape_phrase(gets).text);
  if (ap_is_updated(&s->program, buffer))
    return ap_fail(err, AP_INVALID, "ap.update: '%.*s' has its next value already",
                   AP_REF_ARGS(name));
  return AP_OK;
}

void ap_build_update(ap_builder *builder, MlirValue buffer, MlirValue next) {
  if (can_change_function(builder) &&
      ap_builder_check(builder, check_update((standalone *)builder, buffer, next)))
    AP_BUILD(builder, "ap.update", AP_OPERANDS(buffer, next));
}

void ap_builder_set_scope(ap_builder *builder, const char *scope) {
  builder->origin.scope =
      scope ? ap_string_attr(builder->program->context, scope) : mlirAttributeGetNull();
}

void ap_builder_set_location(ap_builder *builder, const char *file, unsigned line,
                             unsigned column) {
  builder->location =
      mlirLocationFileLineColGet(builder->program->context, ap_ref(file), line, column);
}

static ap_status finish(ap_builder *builder, ap_error *err) {
  if (can_change_function(builder)) {
    standalone *s = (standalone *)builder;
    mlirOperationSetOperands(ap_return_of(s->function), s->returned.count, s->returned.items);
    ap_builder_check(builder,
                     ap_function_retype(&s->program, s->function, &s->arguments, &s->results));
  }
  if (builder->status != AP_OK)
    ap_error_at(err, builder->program->error_location, &builder->program->error);
  return builder->status;
}

ap_status ap_builder_finish(ap_builder *builder, ap_error *err, char **out_text) {
  *out_text = NULL;
  AP_TRY(finish(builder, err));
  ap_text text = {0};
  mlirOperationPrint(builder->program->module, ap_append_ref, &text);
  if (text.failed) {
    ap_text_release(&text);
    return ap_out_of_memory(err);
  }
  *out_text = text.data;
  return AP_OK;
}

ap_status ap_builder_finish_module(ap_builder *builder, ap_error *err, MlirModule *out_module) {
  *out_module = (MlirModule){0};
  AP_TRY(finish(builder, err));
  if (((standalone *)builder)->owns_context)
    return ap_fail(err, AP_INVALID,
                   "a module cannot outlive the builder's own context: use ap_builder_create_in()");
  *out_module = mlirModuleFromOperation(mlirOperationClone(builder->program->module));
  return AP_OK;
}
