/* Decides which values get memory.
 *
 * Products, collectives and reductions read or write memory. Any other value is computed inside the
 * kernels that use it, unless that would read more memory than storing it or repeat it for a
 * broadcast. So silu(x) is computed again in the backward pass rather than kept. */
#include "codegen/schedule.h"

/* These bound a kernel's size, and the work that two kernels may both do. */
enum { MAX_FUSED_OPS = 64, MAX_REPEATED_ARITHMETIC = 8 };

bool ap_is_unit_reshape(const ap_op *op) {
  if (op->def->form != AP_FORM_RESHAPE)
    return false;
  const ap_type *from = op->tensors[0], *to = op->tensors[1];
  for (int i = 0, j = 0;; i++, j++) {
    while (i < from->rank && from->shape[i] == 1)
      i++;
    while (j < to->rank && to->shape[j] == 1)
      j++;
    if (i == from->rank || j == to->rank)
      return i == from->rank && j == to->rank;
    if (from->shape[i] != to->shape[j])
      return false;
  }
}

ap_status ap_add_storage(ap_schedule *schedule, int64_t bytes, const ap_mesh *mesh,
                         ap_storage **out_storage) {
  AP_TRY_NEW(schedule->arena, *out_storage, 1, schedule->err);
  **out_storage = (ap_storage){.id = schedule->num_storages++, .bytes = bytes, .mesh = mesh};
  return AP_OK;
}

/* NULL if memory ran out. */
static ap_value *add_value(ap_schedule *s, MlirValue handle, const ap_type *type, const ap_op *op) {
  ap_value *value =
      ap_map_insert(&s->values, s->arena, &handle, sizeof handle, sizeof *value, NULL);
  if (value)
    *value =
        (ap_value){.handle = handle, .type = type, .op = op, .is_stored = !op, .in_memory = !op};
  return value;
}

static ap_status add_op(ap_schedule *s, MlirOperation handle, int64_t index) {
  const ap_op *op = &s->ops[index];
  AP_TRY(ap_read_op(s->program, handle, &s->ops[index]));
  AP_TRY_NEW(s->arena, s->tensors[index], op->num_operands + op->num_results, s->err);
  for (int i = 0; i < op->num_operands + op->num_results; i++) {
    MlirValue value = ap_tensor_value(op, i);
    s->tensors[index][i] =
        i < op->num_operands ? ap_value_of(s, value) : add_value(s, value, op->tensors[i], op);
    if (!s->tensors[index][i])
      return ap_out_of_memory(s->err);
  }
  return AP_OK;
}

static ap_status read_function(ap_schedule *s) {
  MlirBlock body = ap_body_of(s->function);
  ap_operations handles;
  AP_TRY(ap_list_operations(body, s->arena, s->err, &handles));
  s->num_ops = handles.count - 1;
  AP_TRY_NEW(s->arena, s->ops, s->num_ops, s->err);
  AP_TRY_NEW(s->arena, s->tensors, s->num_ops, s->err);
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(body); i++) {
    const ap_type *type;
    AP_TRY(ap_value_type(s->program, mlirBlockGetArgument(body, i), &type));
    if (!add_value(s, mlirBlockGetArgument(body, i), type, NULL))
      return ap_out_of_memory(s->err);
  }
  for (int64_t i = 0; i < s->num_ops; i++)
    AP_TRY(add_op(s, handles.items[i], i));
  return AP_OK;
}

static bool fuses(const ap_op *op) {
  return op->def->form == AP_FORM_ELEMENTS || op->def->form == AP_FORM_VIEW ||
         ap_is_unit_reshape(op);
}

/* A reshape has no bytes of its own. One that is in memory has its operand there already. */
void ap_put_in_memory(const ap_schedule *s, ap_value *value) {
  for (; !value->in_memory && value->op && value->op->def->form == AP_FORM_RESHAPE;
       value = ap_operand_value(s, value->op, 0))
    value->is_stored = value->in_memory = true;
  value->is_stored = value->in_memory = value->is_read_dense = true;
}

static void store(const ap_schedule *s, ap_value *value) {
  while (value->op && ap_is_unit_reshape(value->op))
    value = ap_operand_value(s, value->op, 0);
  value->is_stored = true;
}

static ap_status add_term(ap_schedule *s, ap_value *term, ap_value *total) {
  if (term->total || !term->op)
    return ap_fail_at(s->program, mlirValueGetLocation(total->handle),
                      "ap.accumulate needs results of ops, each in no other ap.accumulate");
  term->total = total;
  return AP_OK;
}

static ap_status mark_needs(ap_schedule *s, const ap_op *op) {
  ap_op_form form = op->def->form;
  for (int i = 0; i < op->num_operands; i++) {
    ap_value *operand = ap_operand_value(s, op, i);
    operand->num_users += operand->last_user != op;
    operand->last_user = op;
    if (form == AP_FORM_ACCUMULATE)
      AP_TRY(add_term(s, operand, ap_result_value(s, op, 0)));
    else if (form == AP_FORM_UPDATE || op->def->stored_operands >> i % 32 & 1)
      store(s, operand);
    else if (!fuses(op) && form != AP_FORM_REDUCE && !ap_takes_strided(op, i))
      ap_put_in_memory(s, operand);
  }
  for (int i = 0; i < op->num_results && !fuses(op); i++) {
    ap_value *result = ap_result_value(s, op, i);
    result->is_stored = true;
    result->in_memory |= form != AP_FORM_REDUCE;
  }
  return AP_OK;
}

static bool add_leaf(ap_value *value, const ap_value *leaf) {
  for (int i = 0; i < value->num_leaves; i++)
    if (value->leaves[i] == leaf)
      return true;
  if (value->num_leaves == AP_MAX_LEAVES)
    return false;
  value->leaves[value->num_leaves++] = leaf;
  return true;
}

/* False if computing the value in one kernel is over the limits. */
static bool measure(const ap_schedule *s, ap_value *value) {
  const ap_op *op = value->op;
  bool fits = true;
  value->num_leaves = 0;
  value->num_ops = 1;
  value->arithmetic = op->def->form == AP_FORM_ELEMENTS;
  for (int i = 0; i < op->num_operands; i++) {
    const ap_value *operand = ap_operand_value(s, op, i);
    while (operand->op && ap_is_unit_reshape(operand->op))
      operand = ap_operand_value(s, operand->op, 0);
    if (operand->is_stored) {
      fits &= add_leaf(value, operand);
      continue;
    }
    for (int j = 0; j < operand->num_leaves; j++)
      fits &= add_leaf(value, operand->leaves[j]);
    value->num_ops += operand->num_ops;
    value->arithmetic += operand->arithmetic;
  }
  return fits && value->num_ops <= MAX_FUSED_OPS;
}

/* Stored, it is written once, and all users but the one that makes it read it. Its leaves may be
 * kept for a later job only if they are no larger. */
static bool moves_less_unstored(const ap_value *value, double leaf_bytes) {
  double bytes = (double)ap_type_block_bytes(value->type), users = (double)value->num_users;
  ap_job_key job = ap_job_of(value->op->handle);
  return leaf_bytes <= bytes ||
         (ap_is_in_job(value->last_user->handle, &job) && (users - 1) * leaf_bytes < users * bytes);
}

static bool is_cheap_to_repeat(const ap_value *value) {
  int large = 0;
  double bytes = 0;
  for (int i = 0; i < value->num_leaves; i++) {
    const ap_type *leaf = value->leaves[i]->type;
    if (ap_type_block_elements(leaf) > ap_type_block_elements(value->type) / 2) {
      large++;
      bytes += (double)ap_type_block_bytes(leaf);
    }
  }
  return value->arithmetic == 0 ||
         ((large <= 1 || moves_less_unstored(value, bytes)) &&
          value->arithmetic <= MAX_REPEATED_ARITHMETIC && !value->op->def->stored_operands);
}

static void decide(const ap_schedule *s, const ap_op *op) {
  ap_value *value = ap_result_value(s, op, 0);
  bool repeats = op->def->form == AP_FORM_ELEMENTS || op->def->repeats_operand;
  for (int i = 0; repeats && i < op->num_operands; i++) {
    ap_value *operand = ap_operand_value(s, op, i);
    if (operand->arithmetic > 0 &&
        ap_type_block_elements(operand->type) < ap_type_block_elements(value->type))
      store(s, operand);
  }
  if (!measure(s, value)) {
    for (int i = 0; i < op->num_operands; i++)
      store(s, ap_operand_value(s, op, i));
    if (!measure(s, value))
      store(s, value);
  }
  if (value->num_users > 1 && !is_cheap_to_repeat(value))
    store(s, value);
}

/* A parameter that is gathered after its update arrives in its own bytes. */
static ap_status give_storage(ap_schedule *s, ap_value *value) {
  if (!value->is_stored || value->storage)
    return AP_OK;
  bool reshapes = value->op && value->op->def->form == AP_FORM_RESHAPE;
  ap_value *whole = reshapes ? ap_operand_value(s, value->op, 0) : value->part_of;
  if (whole) {
    AP_TRY(give_storage(s, whole));
    value->storage = whole->storage;
    value->offset += whole->offset;
    return AP_OK;
  }
  const ap_op *user = value->num_users == 1 && !value->is_returned ? value->last_user : NULL;
  for (int i = 1; user && user->def->form == AP_FORM_UPDATE && i < user->num_operands; i += 2)
    if (value->op && value->op->def->form == AP_FORM_COLLECTIVE &&
        ap_operand_value(s, user, i) == value) {
      value->storage = ap_operand_value(s, user, i - 1)->storage;
      return AP_OK;
    }
  AP_TRY(ap_add_storage(s, ap_type_block_bytes(value->type), value->type->layout.mesh,
                        &value->storage));
  value->storage->is_argument = !value->op;
  value->storage->argument = value->op ? -1 : mlirBlockArgumentGetArgNumber(value->handle);
  value->storage->is_per_micro_batch = value->op && ap_origin_of(value->op->handle).micro.ptr;
  return AP_OK;
}

ap_status ap_choose_stored_values(ap_schedule *s) {
  AP_TRY(read_function(s));
  MlirOperation exit = ap_return_of(s->function);
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(exit); i++) {
    ap_value *result = ap_value_of(s, mlirOperationGetOperand(exit, i));
    result->is_returned = true;
    ap_put_in_memory(s, result);
  }
  for (int64_t i = 0; i < s->num_ops; i++)
    AP_TRY(mark_needs(s, &s->ops[i]));
  ap_find_conditions(s);
  AP_TRY(ap_find_rounds(s));
  for (int64_t i = 0; i < s->num_ops; i++)
    if (s->ops[i].def->form == AP_FORM_CONTRACT)
      ap_choose_epilogue(s, &s->ops[i]);
  ap_choose_aliases(s);
  for (int64_t i = 0; i < s->num_ops; i++)
    if (fuses(&s->ops[i]) && !ap_result_value(s, &s->ops[i], 0)->needs_no_stage)
      decide(s, &s->ops[i]);

  MlirBlock body = ap_body_of(s->function);
  for (intptr_t i = 0; i < mlirBlockGetNumArguments(body); i++)
    AP_TRY(give_storage(s, ap_value_of(s, mlirBlockGetArgument(body, i))));
  for (int64_t i = 0; i < s->num_ops; i++) {
    const ap_op *op = &s->ops[i];
    for (int j = 0; j < op->num_results; j++)
      AP_TRY(give_storage(s, ap_result_value(s, op, j)));
    for (int j = 0; op->def->form == AP_FORM_UPDATE && j < op->num_operands; j += 2)
      ap_operand_value(s, op, j)->storage->is_updated = true;
  }
  return AP_OK;
}
