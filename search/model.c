#include "search/model.h"

#include <ctype.h>
#include <fnmatch.h>

#include "base/checked.h"
#include "ir/rule.h"

typedef struct reader {
  ap_model *model;
  ap_arena *arena;
  ap_error *err;
  ap_map values, layers;
} reader;

static ap_family *root_of(ap_family *family) {
  while (family && family->parent) {
    family->parent = family->parent->parent ? family->parent->parent : family->parent;
    family = family->parent;
  }
  return family;
}

int ap_dim_in(const ap_model_value *value, const ap_family *family) {
  for (int dim = 0; dim < value->type->rank; dim++)
    if (value->dims[dim] == family)
      return dim;
  return -1;
}

static ap_status add_value(reader *r, MlirValue handle, ap_model_value **out_value) {
  ap_model_value *value = *out_value =
      ap_map_insert(&r->values, r->arena, &handle, sizeof handle, sizeof *value, NULL);
  if (!value)
    return ap_out_of_memory(r->err);
  AP_TRY(ap_value_type(r->model->program, handle, &value->type));
  value->viewed = value;
  for (int dim = 0; dim < value->type->rank; dim++)
    if (value->type->shape[dim] > 1) {
      AP_TRY_NEW(r->arena, value->dims[dim], 1, r->err);
      value->dims[dim]->least_size = value->type->shape[dim];
    }
  AP_TRY_PUSH(r->arena, &r->model->values, r->err, value);
  return AP_OK;
}

static ap_status add_argument(reader *r, MlirOperation function, int64_t index) {
  ap_model *m = r->model;
  ap_model_value *value;
  AP_TRY(add_value(r, mlirBlockGetArgument(ap_body_of(function), index), &value));
  value->name = ap_function_name(m->program, function, AP_ARGUMENTS, index);
  if (!value->name)
    return ap_out_of_memory(r->err);
  value->is_batch = ap_argument_is(function, index, "ap.batch");
  value->is_weight = ap_is_weight(function, index);
  value->is_param = ap_argument_is(function, index, "ap.param");
  value->has_gradient = value->is_param && m->options->optimizer != AP_FORWARD_ONLY;
  for (int64_t i = 0; i < m->options->shards.count; i++) {
    const ap_shard_rule *rule = &m->options->shards.items[i];
    if (strcmp(rule->glob, value->name) == 0 || fnmatch(rule->glob, value->name, 0) == 0)
      value->rule = rule;
  }
  if (value->is_batch && m->rows == 0)
    m->rows = value->type->shape[0];
  return AP_OK;
}

/* Joins the dims that have the same factor as their major one. */
static void join_families(const ap_model_op *node, const ap_rule *rule) {
  ap_family *firsts[AP_MAX_FACTORS] = {0};
  for (int i = 0; i < node->op.num_operands + node->op.num_results; i++)
    for (int dim = 0; dim < node->op.tensors[i]->rank; dim++) {
      ap_family *own = root_of(node->values[i]->dims[dim]);
      if (!own || !rule->dims[i][dim])
        continue;
      int factor = __builtin_ctz(rule->dims[i][dim]);
      int64_t size = rule->sizes[factor];
      ap_family *first = root_of(firsts[factor]);
      first = firsts[factor] = first ? first : own;
      first->least_size = ap_min(ap_min(first->least_size, own->least_size), size);
      first->divisor = ap_gcd(ap_gcd(first->divisor, own->divisor),
                              size == node->op.tensors[i]->shape[dim] ? 0 : size);
      first->is_experts |= own->is_experts || rule->routed >> factor & 1;
      own->parent = own == first ? NULL : first;
    }
}

static ap_status find_layer(reader *r, MlirOperation op, int64_t *out_layer) {
  MlirStringRef name = ap_layer_of(op);
  *out_layer = -1;
  if (name.length == 0 || !isdigit((unsigned char)name.data[name.length - 1]))
    return AP_OK;
  bool is_new;
  int64_t *layer =
      ap_map_insert(&r->layers, r->arena, name.data, name.length, sizeof *layer, &is_new);
  const char *copy = is_new ? ap_arena_string(r->arena, name.data, name.length) : "";
  if (!layer || !copy || (is_new && !AP_PUSH(r->arena, &r->model->layers, copy)))
    return ap_out_of_memory(r->err);
  *out_layer = *layer = is_new ? r->model->layers.count - 1 : *layer;
  return AP_OK;
}

static bool is_elementwise(const ap_model_op *node) {
  return node && node->op.def->form == AP_FORM_ELEMENTS && !node->op.def->stored_operands;
}

/* A guess at what the compiler keeps: a product's operands, and where other ops are not linear,
 * what no kernel can compute in passing. */
static void mark_saved(const ap_model_op *node, const ap_rule *rule, uint64_t wanted) {
  const ap_op *op = &node->op;
  for (int i = 0; wanted && op->def->gradient && i < op->num_operands; i++) {
    ap_model_value *value = node->values[i]->viewed;
    bool is_linear = false;
    for (int group = 0; group < AP_MAX_LINEAR_GROUPS; group++)
      is_linear |= rule->linear[group] >> i & 1 && !(wanted & ~rule->linear[group]);
    bool is_free = node->values[op->num_operands]->viewed == value || op->def->converts;
    if (is_linear || is_free || (is_elementwise(node) && is_elementwise(value->op)))
      continue;
    value->is_cheap = (value->is_cheap || !value->is_saved) && op->def->flops &&
                      !op->def->attends && value->op && !value->op->op.def->flops;
    value->is_saved = true;
  }
  if (wanted && op->def->attends)
    node->values[op->num_operands]->is_saved = true;
}

static void note_tokens(ap_model *m, const ap_op *op) {
  for (int64_t i = 0; op->def->attends && i < m->num_arguments; i++) {
    const ap_model_value *input = m->values.items[i];
    if (input->is_batch && input->type->rank >= 2 &&
        input->type->shape[1] == op->tensors[0]->shape[op->tensors[0]->rank - 2])
      m->tokens = input->type->shape[1];
  }
}

static ap_status add_op(reader *r, MlirOperation handle) {
  ap_model *m = r->model;
  ap_model_op *node;
  AP_TRY_NEW(r->arena, node, 1, r->err);
  AP_TRY(ap_read_op(m->program, handle, &node->op));
  const ap_op *op = &node->op;
  AP_TRY_NEW(r->arena, node->values, op->num_operands + op->num_results, r->err);
  AP_TRY(find_layer(r, handle, &node->layer));
  uint64_t wanted = 0;
  bool is_weight = op->num_operands > 0;
  for (int i = 0; i < op->num_operands; i++) {
    MlirValue operand = ap_tensor_value(op, i);
    ap_model_value *value = node->values[i] = ap_map_find(&r->values, &operand, sizeof operand);
    if (!value)
      return ap_fail_at(m->program, mlirOperationGetLocation(handle),
                        "an operand comes from an op that autopar does not know");
    wanted |= (uint64_t)value->has_gradient << i;
    is_weight &= value->is_weight;
    value->viewed->enters_layer |= !value->op || value->op->layer != node->layer;
  }
  for (int i = op->num_operands; i < op->num_operands + op->num_results; i++) {
    AP_TRY(add_value(r, ap_tensor_value(op, i), &node->values[i]));
    ap_model_value *value = node->values[i];
    value->op = node;
    value->is_weight = is_weight;
    value->has_gradient = wanted && op->def->gradient && ap_dtype_is_float(value->type->dtype);
    if (op->num_operands == 1 &&
        (op->def->form == AP_FORM_VIEW || op->def->form == AP_FORM_RESHAPE))
      value->viewed = node->values[0]->viewed;
  }
  node->work = ap_work_of(op, m->options);
  node->backward_factor = ap_backward_factor(op, wanted);
  m->heavy_ops += op->def->flops != NULL;
  if (op->def->picks_matrix)
    m->experts =
        m->experts ? ap_min(m->experts, op->tensors[1]->shape[0]) : op->tensors[1]->shape[0];
  if (m->tokens == 0)
    note_tokens(m, op);
  ap_rule rule;
  ap_describe_rule(op, 0, &rule);
  join_families(node, &rule);
  mark_saved(node, &rule, wanted);
  AP_TRY_PUSH(r->arena, &m->ops, r->err, node);
  return AP_OK;
}

static ap_status settle_value(reader *r, ap_model_value *value) {
  for (int dim = 0; dim < value->type->rank; dim++) {
    ap_family *family = value->dims[dim] = root_of(value->dims[dim]);
    if (!family)
      continue;
    family->is_twice_in_a_tensor |= ap_dim_in(value, family) != dim;
    family->is_in_input |= value->is_batch;
    family->is_batch |= value->is_batch && dim == 0;
    if (value->op || !value->is_weight)
      continue;
    if (family->weights.count == 0)
      AP_TRY_PUSH(r->arena, &r->model->families, r->err, family);
    AP_TRY_PUSH(r->arena, &family->weights, r->err, value);
    family->weight_bytes += ap_value_bytes(value);
  }
  return AP_OK;
}

static bool is_major_in(const ap_rule *rule, const ap_op *op, int tensor, ap_factors factor,
                        bool *out_is_minor) {
  bool is_major = false;
  for (int dim = 0; dim < op->tensors[tensor]->rank; dim++)
    if (rule->dims[tensor][dim] & factor)
      *(rule->dims[tensor][dim] & (factor - 1) ? out_is_minor : &is_major) = true;
  return is_major;
}

/* What the op costs and moves if the family of that dim is split. Gathering a tensor moves half as
 * much as summing it, but happens in both passes. Returns whether the op is divided. */
static bool weigh_dim(ap_model *m, const ap_model_op *node, const ap_rule *rule, int tensor,
                      int dim) {
  const ap_op *op = &node->op;
  ap_family *family = node->values[tensor]->dims[dim];
  ap_factors factor = rule->dims[tensor][dim] & -rule->dims[tensor][dim];
  bool is_minor = false, has[AP_MAX_TENSORS];
  for (int i = 0; i < op->num_operands + op->num_results; i++)
    has[i] = is_major_in(rule, op, i, factor, &is_minor);
  if (!factor || is_minor) {
    family->traffic_bytes += ap_value_bytes(node->values[tensor]);
    return false;
  }
  if (op->def->flops)
    family->seconds += ap_least_seconds(m->cluster, node->work) * (1 + node->backward_factor);
  for (int i = 0; i < op->num_operands + op->num_results && !(factor & rule->statistics); i++) {
    ap_model_value *value = node->values[i];
    bool is_summed = i >= op->num_operands || (value->has_gradient && !value->is_weight &&
                                               value->viewed->summed_over != family);
    if (has[i] || !is_summed)
      continue;
    value->viewed->summed_over = i < op->num_operands ? family : NULL;
    family->traffic_bytes += ap_value_bytes(value);
  }
  return true;
}

static ap_status weigh_op(reader *r, ap_model_op *node) {
  ap_rule rule;
  ap_describe_rule(&node->op, 0, &rule);
  for (int i = 0; i < node->op.num_operands + node->op.num_results; i++)
    for (int dim = 0; dim < node->op.tensors[i]->rank; dim++) {
      ap_family *family = node->values[i]->dims[dim];
      if (!family || family->weights.count == 0 || family->last_weighed == node)
        continue;
      family->last_weighed = node;
      if (weigh_dim(r->model, node, &rule, i, dim))
        AP_TRY_PUSH(r->arena, &family->ops, r->err, node);
    }
  return AP_OK;
}

ap_status ap_read_model(ap_program *program, MlirOperation function,
                        const ap_option_values *options, ap_model *out_model) {
  ap_model *m = out_model;
  *m = (ap_model){.program = program,
                  .options = options,
                  .cluster = ap_cluster_in(options),
                  .num_arguments = mlirBlockGetNumArguments(ap_body_of(function))};
  reader r = {.model = m, .arena = &program->arena, .err = &program->error};
  for (int64_t i = 0; i < m->num_arguments; i++)
    AP_TRY(add_argument(&r, function, i));
  AP_FOR_EACH_OP (op, ap_body_of(function))
    if (ap_row_of(program, op) && mlirOperationGetNumResults(op) > 0)
      AP_TRY(add_op(&r, op));
  for (int64_t i = 0; i < m->values.count; i++)
    AP_TRY(settle_value(&r, m->values.items[i]));
  for (int64_t i = 0; i < m->ops.count; i++)
    AP_TRY(weigh_op(&r, m->ops.items[i]));
  return AP_OK;
}
