/* Recomputation op by op. The backward pass does not keep an activation that cheap ops can make
 * from others that it keeps anyway, such as a norm's result or a gated unit's product. Products and
 * attention never run again. */
#include "base/checked.h"
#include "passes/passes.h"

/* A chain along the residual stream would repeat whole layers of cheap ops for each one. */
enum { LONGEST_CHAIN = 12 };
/* A value this many times smaller than its user's result is kept for it, as a statistic is. */
enum { SMALL = 16 };

typedef struct forward_op {
  int chain; /* the most ops that lead to it from kept values; 0 if it cannot be made from them */
  bool makes[AP_MAX_OPERANDS]; /* whether that operand is made again too */
  MlirOperation copy;
} forward_op;

typedef struct recomputing {
  ap_program *program;
  ap_map ops;
} recomputing;

static forward_op *maker_of(const recomputing *r, MlirValue value) {
  MlirOperation producer = ap_producer_of(value);
  return ap_map_find(&r->ops, &producer, sizeof producer);
}

static bool is_saved(MlirValue value) {
  AP_FOR_EACH_USE (use, value)
    if (ap_role_of(mlirOpOperandGetOwner(use)) == AP_ROLE_BACKWARD)
      return true;
  return false;
}

static bool is_cheap(const ap_op *op) {
  ap_op_form form = op->def->form;
  return op->num_results > 0 && !op->def->flops &&
         (form == AP_FORM_ELEMENTS || form == AP_FORM_VIEW || form == AP_FORM_RESHAPE ||
          form == AP_FORM_COMPOSITE);
}

/* Views and casts of arguments get no entry: they are no activations. */
static ap_status add_op(recomputing *r, MlirOperation handle) {
  ap_op op;
  AP_TRY(ap_read_op(r->program, handle, &op));
  if (ap_only_moves_or_casts(&op) && !maker_of(r, ap_tensor_value(&op, 0)))
    return AP_OK;
  forward_op *own =
      ap_map_insert(&r->ops, &r->program->arena, &handle, sizeof handle, sizeof *own, NULL);
  if (!own)
    return ap_out_of_memory(&r->program->error);
  int64_t chain = 1;
  bool is_possible = is_cheap(&op);
  for (int i = 0; is_possible && i < op.num_operands; i++) {
    MlirValue operand = ap_tensor_value(&op, i);
    const forward_op *maker = maker_of(r, operand);
    if (!maker ||
        ap_type_whole_bytes(op.tensors[i]) <= ap_type_whole_bytes(ap_result_of(&op)) / SMALL)
      continue;
    own->makes[i] = maker->chain > 0;
    chain = ap_max(chain, maker->chain + 1);
    is_possible = (own->makes[i] || is_saved(operand)) &&
                  ap_origin_of(ap_producer_of(operand)).chunk.ptr == ap_origin_of(handle).chunk.ptr;
  }
  own->chain = is_possible && chain <= LONGEST_CHAIN ? (int)chain : 0;
  return AP_OK;
}

static MlirValue make_again(const recomputing *r, ap_builder *b, MlirValue value) {
  MlirOperation original = ap_producer_of(value);
  forward_op *maker = maker_of(r, value);
  if (!maker->copy.ptr) {
    MlirValue operands[AP_MAX_OPERANDS];
    intptr_t count = mlirOperationGetNumOperands(original);
    for (intptr_t i = 0; i < count; i++) {
      operands[i] = mlirOperationGetOperand(original, i);
      operands[i] = maker->makes[i] ? make_again(r, b, operands[i]) : operands[i];
    }
    ap_builder_inherit(b, original, AP_ROLE_BACKWARD);
    maker->copy = ap_build_copy(b, original);
    if (b->status != AP_OK)
      return value;
    mlirOperationSetOperands(maker->copy, count, operands);
  }
  return mlirOperationGetResult(maker->copy, mlirOpResultGetResultNumber(value));
}

static ap_status use_copies(const recomputing *r, MlirOperation user) {
  ap_builder b = ap_builder_at(r->program, user);
  for (intptr_t i = 0; b.status == AP_OK && i < mlirOperationGetNumOperands(user); i++) {
    MlirValue value = mlirOperationGetOperand(user, i);
    const forward_op *maker = maker_of(r, value);
    if (maker && maker->chain > 0 &&
        ap_origin_of(ap_producer_of(value)).chunk.ptr == ap_origin_of(user).chunk.ptr)
      mlirOperationSetOperand(user, i, make_again(r, &b, value));
  }
  return b.status;
}

AP_DEFINE_PASS(ap_recompute_cheap) {
  (void)options;
  recomputing r = {.program = program};
  ap_operations ops;
  ap_erase_unused(program, function, false);
  AP_TRY(ap_list_operations(ap_body_of(function), &program->arena, &program->error, &ops));
  for (int64_t i = 0; i < ops.count; i++)
    if (ap_row_of(program, ops.items[i]) && ap_role_of(ops.items[i]) == AP_ROLE_FORWARD)
      AP_TRY(add_op(&r, ops.items[i]));
  for (int64_t i = 0; i < ops.count; i++)
    if (ap_role_of(ops.items[i]) == AP_ROLE_BACKWARD)
      AP_TRY(use_copies(&r, ops.items[i]));
  return AP_OK;
}
