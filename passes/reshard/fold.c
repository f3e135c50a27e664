/* Removes the reshards that change nothing, undo an earlier one or repeat one, and merges two steps
 * where a single step does their work for no more. */
#include "passes/reshard/reshards.h"

/* Bounds the look back along a chain. */
enum { MAX_CHAIN = 16 };

static MlirOperation reshard_behind(ap_program *program, MlirValue value, MlirOperation reshard) {
  MlirOperation producer = ap_producer_of(value);
  return ap_has_form(program, producer, AP_FORM_RESHARD) && ap_may_look_through(producer, reshard)
             ? producer
             : (MlirOperation){0};
}

/* The operand, or a value that it was resharded from, in the result's type. Null if there is none.
 */
static MlirValue earlier_in_chain(ap_program *program, MlirOperation reshard) {
  MlirType wanted = mlirValueGetType(mlirOperationGetResult(reshard, 0));
  MlirOperation link = reshard;
  for (int i = 0; link.ptr && i < MAX_CHAIN; i++) {
    MlirValue value = mlirOperationGetOperand(link, 0);
    if (mlirTypeEqual(mlirValueGetType(value), wanted))
      return value;
    link = reshard_behind(program, value, reshard);
  }
  return (MlirValue){0};
}

static ap_status merge_with_producer(ap_program *program, MlirOperation reshard) {
  MlirValue middle = mlirOperationGetOperand(reshard, 0);
  MlirOperation producer = reshard_behind(program, middle, reshard);
  if (!ap_is_laid_out_reshard(program, producer) || !ap_is_laid_out_reshard(program, reshard) ||
      !ap_only_user(middle).ptr ||
      !mlirBlockEqual(mlirOperationGetBlock(producer), mlirOperationGetBlock(reshard)))
    return AP_OK;
  const ap_type *from, *to;
  ap_route direct;
  AP_TRY(ap_value_type(program, mlirOperationGetOperand(producer, 0), &from));
  AP_TRY(ap_value_type(program, mlirOperationGetResult(reshard, 0), &to));
  ap_find_route(program, from, &to->layout, &direct);
  if (direct.num_steps == 1)
    mlirOperationSetOperand(reshard, 0, mlirOperationGetOperand(producer, 0));
  return AP_OK;
}

/* An equal reshard that dominates this one, or null after remembering this one. */
static ap_status find_twin(ap_program *program, ap_map *seen, MlirOperation reshard,
                           MlirValue *out_twin) {
  MlirValue result = mlirOperationGetResult(reshard, 0);
  struct {
    ap_reshard_key source;
    MlirType type;
  } key = {ap_reshard_key_of(mlirOperationGetOperand(reshard, 0), reshard),
           mlirValueGetType(result)};
  MlirOperation *twin = ap_map_insert(seen, &program->arena, &key, sizeof key, sizeof *twin, NULL);
  if (!twin)
    return ap_out_of_memory(&program->error);
  if (twin->ptr && ap_block_encloses(mlirOperationGetBlock(*twin), reshard))
    *out_twin = mlirOperationGetResult(*twin, 0);
  else
    *twin = reshard;
  return AP_OK;
}

/* Twins go first, in a round of their own: only then is it known which steps have a single user. */
static ap_status fold_round(ap_program *program, MlirOperation function, bool merges) {
  ap_operations reshards = {0};
  ap_map seen = {0};
  AP_TRY(ap_list_reshards(program, function, &reshards));
  for (int64_t i = 0; i < reshards.count; i++) {
    MlirOperation reshard = reshards.items[i];
    MlirValue same = earlier_in_chain(program, reshard);
    if (!same.ptr && merges)
      AP_TRY(merge_with_producer(program, reshard));
    if (!same.ptr)
      AP_TRY(find_twin(program, &seen, reshard, &same));
    if (same.ptr)
      mlirValueReplaceAllUsesOfWith(mlirOperationGetResult(reshard, 0), same);
  }
  ap_erase_unused(program, function, true);
  return AP_OK;
}

static bool add_up_alike(MlirOperation a, MlirOperation b) {
  intptr_t count = mlirOperationGetNumOperands(a);
  bool alike = count == mlirOperationGetNumOperands(b) &&
               mlirAttributeEqual(ap_get(a, "kind"), ap_get(b, "kind"));
  for (intptr_t i = 0; alike && i < count; i++)
    alike = mlirValueEqual(mlirOperationGetOperand(a, i), mlirOperationGetOperand(b, i));
  return alike;
}

/* Where twins were terms, their totals are now twins too, and a term can go into only one. */
static ap_status merge_totals(ap_program *program, MlirOperation function) {
  ap_map seen = {0};
  for (MlirOperation op = mlirBlockGetFirstOperation(ap_body_of(function)), next; op.ptr;
       op = next) {
    next = mlirOperationGetNextInBlock(op);
    if (!ap_has_form(program, op, AP_FORM_ACCUMULATE))
      continue;
    MlirValue term = mlirOperationGetOperand(op, 0);
    MlirOperation *twin =
        ap_map_insert(&seen, &program->arena, &term, sizeof term, sizeof *twin, NULL);
    if (!twin)
      return ap_out_of_memory(&program->error);
    if (twin->ptr && add_up_alike(*twin, op)) {
      mlirValueReplaceAllUsesOfWith(mlirOperationGetResult(op, 0),
                                    mlirOperationGetResult(*twin, 0));
      mlirOperationDestroy(op);
    } else {
      *twin = op;
    }
  }
  return AP_OK;
}

AP_DEFINE_PASS(ap_fold_reshard) {
  (void)options;
  AP_TRY(fold_round(program, function, false));
  AP_TRY(fold_round(program, function, true));
  AP_FOR_EACH_OP (op, ap_body_of(function))
    if (ap_is_function(op) && ap_get(op, "ap.micro_batches").ptr)
      AP_TRY(merge_totals(program, op));
  return AP_OK;
}
