#include "ir/marks.h"

#include <stdio.h>
#include <strings.h>

#include "ir/op.h"

typedef struct marks {
  const char *takes; /* for messages */
  bool is_complete;  /* no pass adds other ap.* names */
  const char *names[11];
} marks;

static const marks of_arguments = {
    "an argument takes ap.name, ap.param, ap.frozen, ap.buffer, ap.batch, ap.group, "
    "ap.optimizer and ap.tied",
    true,
    {"ap.param", "ap.name", "ap.buffer", "ap.batch", "ap.group", "ap.tied", "ap.state", "ap.copy",
     "ap.frozen", "ap.optimizer"}};
static const marks of_results = {"a result takes ap.name", false, {"ap.name"}};
static const marks of_ops = {
    "an op takes ap.scope and ap.keep_f32", false, {"ap.scope", AP_KEEP_F32}};

/* A name that may be a pass's is wrong only if it is one slip away from a listed one. Another
 * dialect's is wrong only if that one is ap.param. */
static ap_status check_mark(MlirNamedAttribute mark, const marks *known, ap_error *err) {
  MlirStringRef name = mlirIdentifierStr(mark.name);
  for (int i = 0; known->names[i]; i++)
    if (ap_ref_is(name, known->names[i]))
      return AP_OK;
  ap_phrase given;
  snprintf(given.text, sizeof given.text, "%.*s", AP_REF_ARGS(name));
  ap_nearest nearest = {.wanted = given.text};
  for (int i = 0; known->names[i]; i++)
    ap_nearest_offer(&nearest, known->names[i]);
  bool is_slip = nearest.best && nearest.distance <= 1;
  if (strncasecmp(given.text, "ap.", 3) == 0 ? !is_slip && !known->is_complete
                                             : !is_slip || strcmp(nearest.best, "ap.param") != 0)
    return AP_OK;
  ap_error_set(err, "%s, not %s", known->takes, given.text);
  ap_nearest_suggest(&nearest, err);
  return AP_INVALID;
}

static ap_status check_entry(MlirAttribute list, intptr_t index, const marks *known,
                             ap_error *err) {
  MlirAttribute entry = mlirArrayAttrGetElement(list, index);
  for (intptr_t i = 0; i < mlirDictionaryAttrGetNumElements(entry); i++)
    AP_TRY(check_mark(mlirDictionaryAttrGetElement(entry, i), known, err));
  return AP_OK;
}

static ap_status check_op(MlirOperation op, ap_error *err) {
  MlirAttribute scope = ap_get(op, "ap.scope");
  if (ap_string_of(scope).length > AP_MAX_NAME_BYTES)
    return ap_fail(err, AP_INVALID, "ap.scope is over the limit of %d bytes", AP_MAX_NAME_BYTES);
  if (scope.ptr && mlirOperationGetNumDiscardableAttributes(op) == 1)
    return AP_OK;
  for (intptr_t i = mlirOperationGetNumDiscardableAttributes(op) - 1; i >= 0; i--) {
    MlirNamedAttribute mark = mlirOperationGetDiscardableAttribute(op, i);
    MlirStringRef name = mlirIdentifierStr(mark.name);
    if (memchr(name.data, '.', name.length))
      AP_TRY(check_mark(mark, &of_ops, err));
  }
  return AP_OK;
}

ap_status ap_check_marks(ap_program *program, MlirOperation function) {
  ap_error *err = &program->error;
  MlirBlock body = ap_body_of(function);
  MlirAttribute arguments = ap_get(function, "arg_attrs"), results = ap_get(function, "res_attrs");
  for (intptr_t i = 0; arguments.ptr && i < mlirBlockGetNumArguments(body); i++)
    AP_TRY(ap_located(program, mlirValueGetLocation(mlirBlockGetArgument(body, i)),
                      check_entry(arguments, i, &of_arguments, err)));
  for (intptr_t i = 0; results.ptr && i < mlirArrayAttrGetNumElements(results); i++)
    AP_TRY(check_entry(results, i, &of_results, err));
  AP_FOR_EACH_OP (op, body)
    AP_TRY(ap_located(program, mlirOperationGetLocation(op), check_op(op, err)));
  return AP_OK;
}

const char *ap_nearest_known(MlirContext context, const char *message) {
  static const char *const leads[] = {"custom op '", "unregistered operation '"};
  static const char *const others[] = {"ap.mesh", "func.func", "func.return", "builtin.module"};
  if (strstr(message, "unknown attribute `") && strstr(message, "in dialect `ap`"))
    return "#ap.dist";
  const char *name = NULL;
  for (int i = 0; i < AP_COUNT(leads); i++)
    if (strstr(message, leads[i]))
      name = strstr(message, leads[i]) + strlen(leads[i]);
  if (!name)
    return NULL;
  ap_phrase given;
  snprintf(given.text, sizeof given.text, "%.*s", (int)strcspn(name, "'"), name);
  ap_nearest nearest = {.wanted = given.text};
  const ap_op_table *table = ap_op_table_of(context);
  for (int group = 0; group < table->num_groups; group++)
    for (const ap_op_def *def = table->groups[group]; def->name; def++)
      ap_nearest_offer(&nearest, def->name);
  for (int i = 0; i < AP_COUNT(others); i++)
    ap_nearest_offer(&nearest, others[i]);
  /* A known op's own parser starts its complaints in the same way. */
  return nearest.best && strcmp(nearest.best, given.text) != 0 ? nearest.best : NULL;
}
