#include "ir/rule.h"

ap_factors ap_rule_factor(ap_rule *rule, int64_t size) {
  rule->sizes[rule->num_factors] = size;
  return 1U << rule->num_factors++;
}

void ap_rule_each_dim(ap_rule *rule, const ap_op *op, int tensor) {
  for (int dim = 0; dim < op->tensors[tensor]->rank; dim++)
    rule->dims[tensor][dim] = ap_rule_factor(rule, op->tensors[tensor]->shape[dim]);
}

void ap_rule_broadcast(ap_rule *rule, const ap_op *op, int tensor, int whole) {
  const ap_type *part = op->tensors[tensor], *full = op->tensors[whole];
  int missing = full->rank - part->rank;
  for (int dim = 0; dim < part->rank; dim++)
    if (part->shape[dim] == full->shape[missing + dim])
      rule->dims[tensor][dim] = rule->dims[whole][missing + dim];
}

void ap_rule_all_but(ap_rule *rule, const ap_op *op, int tensor, int whole_dim) {
  for (int dim = 0; dim < op->tensors[tensor]->rank; dim++)
    if (dim != whole_dim)
      rule->dims[tensor][dim] = ap_rule_factor(rule, op->tensors[tensor]->shape[dim]);
  for (int i = 0; i < op->num_operands + op->num_results; i++)
    ap_rule_broadcast(rule, op, i, tensor);
}

void ap_elementwise_rule(const ap_op *op, ap_rule *rule) {
  ap_rule_each_dim(rule, op, op->num_operands);
  for (int i = 0; i < op->num_operands; i++)
    ap_rule_broadcast(rule, op, i, op->num_operands);
}

void ap_describe_rule(const ap_op *op, int variant, ap_rule *out_rule) {
  memset(out_rule->dims, 0,
         (size_t)(op->num_operands + op->num_results) * sizeof out_rule->dims[0]);
  memset(out_rule->linear, 0, sizeof out_rule->linear);
  out_rule->variant = variant;
  out_rule->has_another = out_rule->is_heavy = false;
  out_rule->num_factors = 0;
  out_rule->unread = 0;
  out_rule->statistics = out_rule->positional = out_rule->routed = 0;
  out_rule->reduction = AP_SUM;
  (op->def->rule ? op->def->rule : ap_elementwise_rule)(op, out_rule);
}

bool ap_follow_dim(const ap_op *op, int tensor, int dim, ap_trail *out_trail) {
  ap_rule rule;
  ap_describe_rule(op, 0, &rule);
  ap_factors factor = rule.dims[tensor][dim] & -rule.dims[tensor][dim];
  if (!factor || factor & rule.statistics)
    return false;
  out_trail->size = rule.sizes[__builtin_ctz(factor)];
  out_trail->is_positional = factor & rule.positional;
  out_trail->reduction = rule.reduction;
  for (int other = 0; other < op->num_operands + op->num_results; other++) {
    out_trail->dims[other] = -1;
    for (int at = 0; at < op->tensors[other]->rank; at++) {
      if (rule.dims[other][at] & factor && rule.dims[other][at] & (factor - 1))
        return false;
      if (rule.dims[other][at] & factor)
        out_trail->dims[other] = at;
    }
  }
  return true;
}
