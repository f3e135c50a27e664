/* Makes a row of an op that an embedder declares, and builds such ops. */
#include "autopar/embed.h"
#include "dialects/bridge.h"
#include "ir/builder.h"
#include "ir/declared/declared.h"
#include "ir/ops/rows.h"

_Static_assert((int)AP_MAX_OP_ATTRIBUTES <= (int)AP_MAX_ATTRS, "a row holds a spec's attributes");

static void call_gradient(ap_backward *g) {
  const ap_op_spec *spec = &ap_declared_of(g->op)->spec;
  ap_builder *b = g->builder;
  spec->gradient(&(ap_gradient){b, g->op->handle, g->operands, g->result, g->grad, g->wanted,
                                g->grads, spec->user_data, g->results, g->result_grads});
  for (int i = 0; i < g->op->num_operands && b->status == AP_OK; i++) {
    if (!(g->wanted >> i & 1) || !g->grads[i].ptr)
      continue;
    const ap_type *operand = g->op->tensors[i], *given = ap_type_of(b, g->grads[i]);
    if (!ap_dtype_is_float(given->dtype) || !ap_broadcasts_to(operand, given))
      ap_builder_check(b, ap_fail(&b->program->error, AP_INVALID,
                                  "it gives %s for operand %d, which is %s",
                                  ap_shape_phrase(given).text, i, ap_shape_phrase(operand).text));
    g->grads[i] = ap_build_cast(b, ap_build_sum_to(b, g->grads[i], operand), operand->dtype);
  }
  if (b->status != AP_OK)
    ap_error_prefix(&b->program->error, "in the gradient of '%s'", spec->name);
}

static bool is_plain_name(const char *name, size_t length) {
  static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";
  return length > 0 && strspn(name, allowed) == length && (name[0] < '0' || name[0] > '9');
}

static ap_status check_names(MlirContext context, const ap_op_spec *spec, ap_error *err) {
  for (const char *part = spec->name; part; part = strchr(part, '.')) {
    part += part != spec->name;
    if (!strchr(spec->name, '.') || !is_plain_name(part, strcspn(part, ".")))
      return ap_fail(err, AP_INVALID, "a name has the form dialect.op, in letters and digits");
  }
  if (strncmp(spec->name, "ap.", 3) == 0 || strncmp(spec->name, "plan.", 5) == 0 ||
      strncmp(spec->name, "func.", 5) == 0 || strncmp(spec->name, "builtin.", 8) == 0)
    return ap_fail(err, AP_INVALID, "that dialect is autopar's or MLIR's own");
  if (ap_find_row(ap_op_table_of(context), ap_ref(spec->name)))
    return ap_fail(err, AP_INVALID, "it is declared already");
  for (int i = 0; i < AP_MAX_OP_ATTRIBUTES && spec->attributes[i]; i++) {
    bool is_new = is_plain_name(spec->attributes[i], strlen(spec->attributes[i]));
    for (int j = 0; j < i; j++)
      is_new &= strcmp(spec->attributes[i], spec->attributes[j]) != 0;
    if (!is_new)
      return ap_fail(err, AP_INVALID, "the attribute '%.100s' is listed twice, or is no plain name",
                     spec->attributes[i]);
  }
  return AP_OK;
}

static ap_status check_spec(ap_declared *d, ap_error *err) {
  const ap_op_spec *spec = &d->spec;
  if (!spec->rule)
    return ap_fail(err, AP_INVALID, "it needs a rule");
  if (ap_parse_rule(d, err) != AP_OK) {
    ap_error_prefix(err, "the rule \"%.200s\"", spec->rule);
    return AP_INVALID;
  }
  if ((spec->linear[0] | spec->linear[1]) >> d->num_operands)
    return ap_fail(err, AP_INVALID, "`linear` names an operand that it lacks");
  if (spec->formula && spec->kernel)
    return ap_fail(err, AP_INVALID, "it has both a formula and a kernel");
  if (spec->formula &&
      (d->num_results > 1 || d->num_operands > AP_MAX_NODE_ARGS || d->whole || d->summed))
    return ap_fail(err, AP_INVALID,
                   "a formula has one result, at most %d operands, and no whole or summed letter; "
                   "write a kernel",
                   AP_MAX_NODE_ARGS);
  return ap_check_text(d, err);
}

static bool keep_string(ap_arena *arena, const char **string) {
  return !*string || (*string = ap_arena_string(arena, *string, strlen(*string)));
}

/* NULL if memory ran out. */
static const ap_op_def *make_row(ap_arena *arena, const ap_declared *checked) {
  ap_declared *d = ap_arena_copy(arena, checked, 1, sizeof *d);
  if (!d)
    return NULL;
  ap_op_spec *spec = &d->spec;
  bool kept = keep_string(arena, &spec->name) && keep_string(arena, &spec->rule) &&
              keep_string(arena, &spec->formula) && keep_string(arena, &spec->kernel);
  spec->whole = spec->summed = NULL;
  d->group[0] = (ap_op_def){.name = spec->name,
                            .form = spec->formula ? AP_FORM_ELEMENTS : AP_FORM_KERNEL,
                            AP_TAKES(d->num_operands),
                            .shape = ap_declared_shape,
                            .max_results = d->num_results,
                            .rule = ap_declared_rule,
                            .gradient = spec->gradient ? call_gradient : NULL,
                            .element = spec->formula ? ap_declared_element : NULL,
                            .kernel = spec->kernel ? ap_declared_kernel : NULL,
                            .amp = AP_AMP_WIDE_IF_REDUCING,
                            .is_declared = true};
  for (int i = 0; kept && i < AP_MAX_OP_ATTRIBUTES && spec->attributes[i]; i++) {
    kept = keep_string(arena, &spec->attributes[i]);
    d->group[0].attrs[i] = (ap_attr_spec){spec->attributes[i], AP_ATTR_RAW, .optional = true};
  }
  return kept ? d->group : NULL;
}

static ap_status declare(MlirContext context, const ap_op_spec *spec, ap_error *err) {
  ap_declared checked = {.spec = *spec};
  AP_TRY(check_names(context, spec, err));
  AP_TRY(check_spec(&checked, err));
  ap_arena *arena = ap_op_table_reserve(context);
  const ap_op_def *row = arena ? make_row(arena, &checked) : NULL;
  if (!row)
    return ap_out_of_memory(err);
  if (!ap_bridge_define_op(context, row->name))
    return ap_fail(err, AP_INVALID, "its dialect has no such op, and takes no new ones");
  ap_op_table_append(context, row);
  return AP_OK;
}

ap_status ap_declare_op(MlirContext context, const ap_op_spec *spec, ap_error *err) {
  AP_TRY(ap_load_dialects(context, err));
  if (!spec || !spec->name)
    return ap_fail(err, AP_INVALID, "a declared op needs a name");
  ap_status status = declare(context, spec, err);
  if (status != AP_OK)
    ap_error_prefix(err, "cannot declare '%.200s'", spec->name);
  return status;
}

static ap_status take_attributes(const ap_op_def *def, int count, const MlirNamedAttribute *given,
                                 ap_request *request, ap_error *err) {
  if (count < 0 || count > AP_MAX_OP_ATTRIBUTES)
    return ap_fail(err, AP_INVALID, "%s cannot have %d attributes", def->name, count);
  for (int i = 0; i < count; i++) {
    MlirStringRef name = mlirIdentifierStr(given[i].name);
    for (int j = 0; j < AP_MAX_ATTRS && def->attrs[j].name; j++)
      if (ap_ref_is(name, def->attrs[j].name))
        request->attrs[i] = (ap_attr){def->attrs[j].name, .raw = given[i].attribute};
    if (!request->attrs[i].name)
      return ap_fail(err, AP_INVALID, "%s has no attribute '%.*s'", def->name, AP_REF_ARGS(name));
  }
  return AP_OK;
}

MlirValue ap_build_op(ap_builder *builder, const char *name, int num_operands,
                      const MlirValue *operands, int num_attributes,
                      const MlirNamedAttribute *attributes, MlirValue *out_results) {
  ap_program *program = builder->program;
  program->op_table = ap_op_table_of(program->context);
  const ap_op_def *def = ap_find_row(program->op_table, ap_ref(name));
  MlirValue results[AP_MAX_RESULTS];
  ap_request request = {.name = name,
                        .num_operands = num_operands,
                        .operands = operands,
                        .num_results = def && def->is_declared ? def->max_results : 1,
                        .results = out_results ? out_results : results};
  if (builder->status == AP_OK)
    ap_builder_check(
        builder, def && def->is_declared
                     ? take_attributes(def, num_attributes, attributes, &request, &program->error)
                     : ap_fail(&program->error, AP_INVALID,
                               "'%.200s' is not declared in the builder's context", name));
  return ap_build(builder, &request);
}
