/* Partitioned ops, as work for the model of time. */
#include "ir/rule.h"
#include "passes/pipeline/overlap.h"

static double block_flops(const ap_op *product) {
  ap_rule rule;
  ap_factors kept = 0;
  ap_describe_rule(product, 0, &rule);
  for (int dim = 0; dim < ap_result_of(product)->rank; dim++)
    kept |= rule.dims[2][dim];
  double flops = 2 * (double)ap_type_block_elements(ap_result_of(product));
  for (int dim = 0; dim < product->tensors[0]->rank; dim++)
    if (rule.dims[0][dim] & ~kept)
      flops *= (double)ap_type_block_extent(product->tensors[0], dim);
  return flops;
}

/* Each piece reads the second operand again, which is usually the weight. */
double ap_product_seconds(const ap_ordering *o, const ap_op *product, int64_t num_pieces) {
  double pieces = (double)num_pieces;
  ap_work piece = {.kind = AP_WORK_PRODUCT,
                   .precision = ap_precision_of(product->tensors[0]->dtype, o->switches),
                   .flops = block_flops(product) / pieces};
  for (int i = 0; i <= product->num_operands; i++)
    piece.bytes += (double)ap_type_block_bytes(product->tensors[i]) / (i == 1 ? 1 : pieces);
  return pieces * ap_work_seconds(o->cluster, piece);
}

int64_t ap_received_bytes(const ap_op *collective, const ap_type *from, const ap_type *to) {
  ap_step step;
  ap_step_match(collective->def->step, from, to, &step);
  return ap_step_received_bytes(&step, from, to, ap_mesh_rank(to->layout.mesh, 0));
}

double ap_collective_seconds(const ap_ordering *o, const ap_op *collective, int64_t num_pieces) {
  const ap_type *from = collective->tensors[0], *to = collective->tensors[1];
  double pieces = (double)num_pieces;
  double bytes = (double)ap_received_bytes(collective, from, to) / pieces;
  ap_step step;
  ap_step_match(collective->def->step, from, to, &step);
  if (step.kind == AP_STEP_EXCHANGE)
    return pieces * ap_messages_time(o->cluster, bytes, 0);
  ap_spread spread = ap_spread_of(o->cluster, to->layout.mesh, step.group);
  return pieces * ap_collective_time(o->cluster, step.kind, spread, bytes);
}

double ap_copy_seconds(const ap_ordering *o, const ap_type *type, int64_t num_pieces) {
  double pieces = (double)num_pieces;
  ap_work piece = {.kind = AP_WORK_KERNEL, .bytes = 2 * (double)ap_type_block_bytes(type) / pieces};
  return pieces * ap_work_seconds(o->cluster, piece);
}
