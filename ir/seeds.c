#include "ir/seeds.h"

#include <math.h>

#include "base/checked.h"
#include "ir/function.h"

/* For integers that no op uses as an index. */
enum { DEFAULT_BOUND = 8 };

typedef struct hints {
  ap_map by_value;
  int64_t least_bound;
} hints;

/* The tightest bound wins; otherwise the first use does, which is offered last. */
static ap_status offer(ap_program *program, hints *all, MlirValue value, ap_operand_hint hint) {
  ap_operand_hint *kept =
      ap_map_insert(&all->by_value, &program->arena, &value, sizeof value, sizeof hint, NULL);
  if (!kept)
    return ap_out_of_memory(&program->error);
  if (kept->index_bound == 0 || hint.index_bound < kept->index_bound)
    *kept = hint;
  if (hint.index_bound > 0)
    all->least_bound = ap_min(all->least_bound, hint.index_bound);
  return AP_OK;
}

static ap_status offer_to_operands(ap_program *program, hints *all, MlirOperation handle) {
  ap_op op;
  AP_TRY(ap_read_op(program, handle, &op));
  ap_op_form form = op.def->form;
  MlirValue result = op.num_results > 0 ? mlirOperationGetResult(handle, 0) : (MlirValue){0};
  const ap_operand_hint *of_result = ap_map_find(&all->by_value, &result, sizeof result);
  bool moves = form == AP_FORM_VIEW || form == AP_FORM_RESHAPE || ap_changes_layout(op.def);
  for (int i = 0; i < op.num_operands; i++) {
    ap_operand_hint hint = op.def->hint         ? op.def->hint(&op, i)
                           : moves && of_result ? *of_result
                                                : (ap_operand_hint){0};
    if (hint.is_known)
      AP_TRY(offer(program, all, mlirOperationGetOperand(handle, i), hint));
  }
  return AP_OK;
}

static ap_status choose(ap_program *program, MlirOperation function, const hints *all,
                        intptr_t index, MlirAttribute *out_range) {
  MlirValue argument = mlirBlockGetArgument(ap_body_of(function), index);
  const ap_type *type;
  AP_TRY(ap_value_type(program, argument, &type));
  bool is_param = ap_is_weight(function, index);
  const ap_operand_hint *hint = ap_map_find(&all->by_value, &argument, sizeof argument);
  double range[2] = {0, 1};
  if (!ap_dtype_is_float(type->dtype)) {
    int64_t bound = type->dtype == AP_I1 ? 2 : hint ? hint->index_bound : all->least_bound;
    *out_range = ap_int_attr(program->context, bound);
    return AP_OK;
  }
  if (hint && (is_param || !hint->weights_only)) {
    range[0] = hint->center;
    range[1] = hint->spread;
  } else if (is_param && type->rank > 0) {
    range[1] = sqrt(1.0 / (double)ap_max(type->shape[type->rank - 1], 1));
  }
  *out_range = mlirDenseF64ArrayGet(program->context, 2, range);
  return AP_OK;
}

ap_status ap_choose_seeds(ap_program *program, MlirOperation function) {
  MlirBlock body = ap_body_of(function);
  if (ap_get(function, "ap.seeds").ptr)
    return AP_OK;
  hints all = {.least_bound = DEFAULT_BOUND};
  ap_operations ops;
  AP_TRY(ap_list_operations(body, &program->arena, &program->error, &ops));
  for (int64_t i = ops.count - 1; i >= 0; i--)
    if (ap_row_of(program, ops.items[i]))
      AP_TRY(offer_to_operands(program, &all, ops.items[i]));

  MlirAttribute *ranges;
  intptr_t count = mlirBlockGetNumArguments(body);
  AP_TRY_NEW(&program->arena, ranges, count, &program->error);
  for (intptr_t i = 0; i < count; i++)
    AP_TRY(choose(program, function, &all, i, &ranges[i]));
  ap_set(function, "ap.seeds", mlirArrayAttrGet(program->context, count, ranges));
  return AP_OK;
}

ap_operand_hint ap_seeds_of(MlirOperation function, int64_t argument) {
  ap_operand_hint seeds = {.spread = 1, .index_bound = 1};
  MlirAttribute list = ap_get(function, "ap.seeds");
  if (!list.ptr || !mlirAttributeIsAArray(list) || argument >= mlirArrayAttrGetNumElements(list))
    return seeds;
  MlirAttribute range = mlirArrayAttrGetElement(list, argument);
  if (mlirAttributeIsAInteger(range) &&
      mlirTypeEqual(mlirAttributeGetType(range),
                    mlirIntegerTypeGet(mlirAttributeGetContext(range), 64)))
    seeds.index_bound = mlirIntegerAttrGetValueInt(range);
  if (mlirAttributeIsADenseF64Array(range) && mlirDenseArrayGetNumElements(range) == 2) {
    seeds.center = mlirDenseF64ArrayGetElement(range, 0);
    seeds.spread = mlirDenseF64ArrayGetElement(range, 1);
  }
  return seeds;
}
