#include <inttypes.h>

#include "ir/route.h"
#include "passes/memory/micro_batch.h"

static ap_status set_state(ap_batch_states *s, MlirValue value, ap_batch_value state) {
  ap_batch_value *slot =
      ap_map_insert(&s->values, &s->program->arena, &value, sizeof value, sizeof state, NULL);
  if (!slot)
    return ap_out_of_memory(&s->program->error);
  *slot = state;
  return AP_OK;
}

static const ap_batch_value *operand_state(const ap_batch_states *s, const ap_op *op, int operand) {
  return ap_batch_value_of(s, mlirOperationGetOperand(op->handle, operand));
}

bool ap_follow_rows(const ap_batch_states *s, const ap_op *op, int tensor, int dim,
                    ap_trail *out_trail) {
  return ap_follow_dim(op, tensor, dim, out_trail) && !out_trail->is_positional &&
         out_trail->size > 0 && out_trail->size % s->rows == 0;
}

int ap_leading_operand(const ap_batch_states *s, const ap_op *op) {
  int leading = -1;
  for (int i = op->num_operands - 1; i >= 0; i--) {
    ap_batch_state state = operand_state(s, op, i)->state;
    if (state == AP_BATCH_ROWS ||
        (state == AP_BATCH_DATA &&
         (leading < 0 || operand_state(s, op, leading)->state == AP_BATCH_DATA)))
      leading = i;
  }
  return leading;
}

bool ap_is_linear(const ap_op *op) {
  if (ap_changes_layout(op->def))
    return op->tensors[1]->layout.reduction == AP_SUM;
  ap_rule rule;
  ap_describe_rule(op, 0, &rule);
  return rule.reduction == AP_SUM && rule.linear[0] == (UINT64_C(1) << op->num_operands) - 1;
}

bool ap_can_wait(ap_program *program, const ap_op *op) {
  return ap_changes_layout(op->def) && !ap_get(op->handle, AP_TRANSIENT).ptr &&
         ap_route_bytes(program, op->tensors[0], &op->tensors[0]->layout, &op->tensors[1]->layout) >
             0;
}

/* Terms go through a linear op before they are added up, unless that would repeat traffic. */
static bool takes_terms(ap_batch_states *s, const ap_op *op) {
  if (ap_role_of(op->handle) == AP_ROLE_OPTIMIZER)
    return false;
  for (int i = 0; i < op->num_operands; i++) {
    const ap_batch_value *operand = operand_state(s, op, i);
    if (operand->state != AP_BATCH_PARTIAL || operand->reduction != AP_SUM ||
        ap_origin_of(ap_producer_of(mlirOperationGetOperand(op->handle, i))).chunk.ptr !=
            ap_origin_of(op->handle).chunk.ptr)
      return false;
  }
  return ap_is_linear(op) && !ap_can_wait(s->program, op);
}

static ap_status refuse(ap_batch_states *s, const ap_op *op, const char *why) {
  return ap_fail_at(s->program, mlirOperationGetLocation(op->handle),
                    "the step cannot be cut into micro-batches: %s '%s' %s. With "
                    "--independent-micro-batches, each has a loss of its own",
                    ap_role_of(op->handle) == AP_ROLE_FORWARD ? "this" : "in the gradient here,",
                    op->def->name, why);
}

static ap_status classify_by_rows(ap_batch_states *s, const ap_op *op, int leading,
                                  bool needs_weights) {
  ap_trail trail;
  bool passes = ap_follow_rows(s, op, leading, operand_state(s, op, leading)->dim, &trail);
  for (int i = 0; passes && i < op->num_operands; i++)
    passes = operand_state(s, op, i)->state != AP_BATCH_ROWS ||
             operand_state(s, op, i)->dim == trail.dims[i];
  if (!passes && needs_weights)
    return refuse(s, op, "mixes rows of the batch");
  for (int i = 0; i < op->num_results; i++) {
    ap_batch_value result = {.dim = passes ? trail.dims[op->num_operands + i] : -1,
                             .needs_weights = needs_weights};
    if (result.dim >= 0) {
      result.state = needs_weights ? AP_BATCH_ROWS : AP_BATCH_DATA;
    } else if (needs_weights) {
      result.state = AP_BATCH_PARTIAL;
      result.reduction = trail.reduction;
    }
    AP_TRY(set_state(s, mlirOperationGetResult(op->handle, i), result));
  }
  return AP_OK;
}

static ap_status classify(ap_batch_states *s, const ap_op *op) {
  unsigned seen = 0;
  ap_batch_value result = {.dim = -1};
  for (int i = 0; i < op->num_operands; i++) {
    seen |= 1U << operand_state(s, op, i)->state;
    result.needs_weights |= operand_state(s, op, i)->needs_weights;
  }
  bool is_late = seen & (1U << AP_BATCH_PARTIAL | 1U << AP_BATCH_FINAL) ||
                 ap_role_of(op->handle) == AP_ROLE_OPTIMIZER;
  if (is_late && seen & 1U << AP_BATCH_ROWS && ap_role_of(op->handle) != AP_ROLE_OPTIMIZER)
    return refuse(s, op,
                  "needs a sum over the whole batch for each row. The loss must be linear in "
                  "such sums, and no row may depend on another");
  int leading = is_late ? -1 : ap_leading_operand(s, op);
  if (leading >= 0)
    return classify_by_rows(s, op, leading, result.needs_weights);

  if (is_late)
    result.state = op->num_operands > 0 && takes_terms(s, op) ? AP_BATCH_PARTIAL : AP_BATCH_FINAL;
  else if (seen & 1U << AP_BATCH_REPEATED || ap_get(op->handle, AP_TRANSIENT).ptr)
    result.state = AP_BATCH_REPEATED;
  for (int i = 0; i < op->num_results; i++)
    AP_TRY(set_state(s, mlirOperationGetResult(op->handle, i), result));
  return AP_OK;
}

ap_status ap_find_batch_states(ap_batch_states *s, MlirOperation function) {
  MlirBlock body = ap_body_of(function);
  /* Without training, nothing says which arguments are weights, so all but the batch count. */
  bool trains = ap_get(function, "ap.learning_rate").ptr;
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(body); i++) {
    MlirValue argument = mlirBlockGetArgument(body, i);
    const ap_type *type;
    AP_TRY(ap_value_type(s->program, argument, &type));
    bool is_batch = ap_argument_is(function, i, "ap.batch");
    if (is_batch && type->shape[0] != s->rows)
      return ap_fail_at(s->program, mlirValueGetLocation(argument),
                        "micro-batches need batches of one size, but this one has %" PRId64
                        " rows and the first %" PRId64,
                        type->shape[0], s->rows);
    AP_TRY(set_state(
        s, argument,
        (ap_batch_value){.state = is_batch ? AP_BATCH_DATA : AP_BATCH_INVARIANT,
                         .dim = is_batch ? 0 : -1,
                         .needs_weights =
                             !is_batch && (!trains || ap_argument_is(function, i, "ap.param"))}));
  }
  AP_FOR_EACH_OP (handle, body) {
    ap_op op;
    if (mlirOperationGetNumResults(handle) == 0)
      continue;
    AP_TRY(ap_read_op(s->program, handle, &op));
    AP_TRY(classify(s, &op));
  }
  return AP_OK;
}
