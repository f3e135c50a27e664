/* A rough model of an H100 in a machine of eight. It only has to tell which of two orders is
 * quicker. docs/strategies.md states these numbers. */
#include <math.h>

#include "ir/rule.h"
#include "passes/pipeline/overlap.h"

static const double bf16_flops = 798e12, f32_flops = 400e12; /* a second; f32 as if in TF32 */
static const double memory_bytes = 3e12, link_bytes = 360e9; /* a second */
static const double launch_seconds = 5e-6, call_seconds = 10e-6;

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
double ap_product_seconds(const ap_op *product, int64_t num_pieces) {
  double bytes = 0;
  for (int i = 0; i <= product->num_operands; i++)
    bytes += (double)ap_type_block_bytes(product->tensors[i]) * (double)(i == 1 ? num_pieces : 1);
  double rate = product->tensors[0]->dtype == AP_BF16 ? bf16_flops : f32_flops;
  return fmax(block_flops(product) / rate, bytes / memory_bytes) +
         (double)num_pieces * launch_seconds;
}

int64_t ap_received_bytes(const ap_op *collective, const ap_type *from, const ap_type *to) {
  ap_step step;
  ap_step_match(collective->def->step, from, to, &step);
  return ap_step_received_bytes(&step, from, to, ap_mesh_rank(to->layout.mesh, 0));
}

double ap_collective_seconds(const ap_op *collective, int64_t num_pieces) {
  int64_t bytes = ap_received_bytes(collective, collective->tensors[0], collective->tensors[1]);
  return (double)bytes / link_bytes + (double)num_pieces * call_seconds;
}

double ap_copy_seconds(const ap_type *type, int64_t num_pieces) {
  return 2 * (double)ap_type_block_bytes(type) / memory_bytes + (double)num_pieces * launch_seconds;
}
