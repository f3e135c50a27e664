/* Builds an update function's ops for one parameter. The builder places each under its rule, so a
 * norm over a split parameter is reduced like any other. */
#include "passes/train/update.h"

static const char dealt_reason[] = "the rank that multiplies this weight's update";

static MlirValue setting(ap_builder *b, const ap_update *u, int64_t column) {
  MlirValue cell =
      ap_build_slice(b, u->table, AP_DIMS(u->group, column), AP_DIMS(u->group + 1, column + 1));
  return ap_build_sum_all(b, cell);
}

static const ap_type *gradient_type(ap_builder *b, const ap_update *u) {
  return ap_type_of(b, u->values[AP_GRADIENT]);
}

/* The layout that `type` has beside the gradient, also where it is transposed. */
static ap_layout layout_beside(const ap_type *gradient, const ap_type *type) {
  ap_layout layout = {.mesh = gradient->layout.mesh};
  bool is_transposed = type->rank == 2 && !ap_type_same_shape(type, gradient) &&
                       type->shape[0] == gradient->shape[1] && type->shape[1] == gradient->shape[0];
  for (int dim = 0; type->rank == gradient->rank && dim < type->rank; dim++) {
    int own = is_transposed ? 1 - dim : dim;
    if (type->shape[dim] == gradient->shape[own])
      layout.dims[dim] = gradient->layout.dims[own];
  }
  return layout;
}

ap_type ap_state_type(const ap_update_function *function, int state, const ap_type *gradient) {
  const ap_type *written = function->types[AP_FIRST_STATE + state];
  ap_type type = ap_is_elementwise(function) ? *gradient : *written;
  type.dtype = written->dtype;
  type.layout = layout_beside(gradient, &type);
  return type;
}

static MlirValue build_op(ap_builder *b, ap_update *u, int index);

/* What all the parameters of a group share is built on first use. */
static MlirValue value_of(ap_builder *b, ap_update *u, int index) {
  const ap_update_function *f = u->function;
  if (!f->is_shared[index])
    return u->values[index];
  if (!u->shared[index].ptr) {
    const ap_mesh *mesh = b->mesh;
    b->mesh = u->home;
    u->shared[index] = index < f->num_arguments
                           ? setting(b, u, index - AP_FIRST_STATE - f->num_states)
                           : build_op(b, u, index - f->num_arguments);
    b->mesh = mesh;
  }
  return u->shared[index];
}

/* On the builder's mesh. A value that has moved stays moved, for its later users. */
static MlirValue operand_of(ap_builder *b, ap_update *u, int index, MlirValue *moved) {
  MlirValue value = value_of(b, u, index);
  const ap_type *type = ap_type_of(b, value);
  if (type->layout.mesh == b->mesh)
    return value;
  if (!moved[index].ptr) {
    ap_layout layout = b->mesh == u->home ? layout_beside(gradient_type(b, u), type)
                                          : (ap_layout){.mesh = b->mesh};
    moved[index] = ap_build_reshard(b, value, &layout, dealt_reason);
  }
  return moved[index];
}

static MlirValue *moved_values(const ap_update *u) {
  return u->values + u->function->num_arguments + u->function->num_ops;
}

static MlirValue build_op(ap_builder *b, ap_update *u, int index) {
  const ap_update_function *f = u->function;
  const ap_update_op *node = &f->ops[index];
  ap_op op = node->op;
  MlirValue operands[AP_MAX_OPERANDS] = {{0}}, result = {0};
  for (int i = 0; i < op.num_operands; i++)
    operands[i] = operand_of(b, u, node->operands[i], moved_values(u));
  ap_type like = *ap_result_of(&op);
  bool is_own = !f->is_shared[f->num_arguments + index];
  if (is_own && ap_is_elementwise(f)) {
    like = ap_type_in(gradient_type(b, u), &like.layout);
    like.dtype = ap_result_of(&op)->dtype;
  }
  /* An op that is told its result would otherwise make all of it on every rank. */
  if (is_own && b->mesh == u->home && op.def->form == AP_FORM_VIEW &&
      (!op.num_operands || op.def->repeats_operand))
    like.layout = layout_beside(gradient_type(b, u), &like);
  if (u->skipped.ptr && op.def->counts_updates) {
    operands[0] = op.num_operands > 0 ? AP_ADD(b, u->skipped, operands[0]) : u->skipped;
    op.num_operands += op.num_operands == 0;
  }
  return ap_build_again(b, &op, operands, &like, &result);
}

/* Sends the dealt ops' operands, before any rank starts on its own. */
static void send_operands(ap_builder *b, ap_update *u) {
  const ap_update_function *f = u->function;
  b->mesh = u->own;
  for (int i = f->first_dealt; i < f->after_dealt; i++)
    for (int j = 0; !f->is_shared[f->num_arguments + i] && j < f->ops[i].op.num_operands; j++) {
      int operand = f->ops[i].operands[j];
      if (f->is_shared[operand] || operand < f->num_arguments + f->first_dealt)
        operand_of(b, u, operand, moved_values(u));
    }
}

void ap_build_shared_values(ap_builder *b, ap_update *u) {
  for (int i = 0; i < u->function->num_ops; i++)
    for (int j = 0; j < u->function->ops[i].op.num_operands; j++)
      value_of(b, u, u->function->ops[i].operands[j]);
}

void ap_build_update_phase(ap_builder *b, ap_update *u, ap_update_phase phase) {
  const ap_update_function *f = u->function;
  const int bounds[] = {0, f->first_dealt, f->after_dealt, f->num_ops};
  b->mesh = phase == AP_DEALT && u->own ? u->own : u->home;
  for (int i = bounds[phase]; i < bounds[phase + 1]; i++)
    if (!f->is_shared[f->num_arguments + i])
      u->values[f->num_arguments + i] = build_op(b, u, i);
  if (phase == AP_BEFORE_DEALT && u->own)
    send_operands(b, u);
  b->mesh = u->home;
}

MlirValue ap_build_next(ap_builder *b, ap_update *u, int argument) {
  int index = u->function->next[argument == AP_WEIGHT ? 0 : argument - 1];
  const ap_type *type = ap_type_of(b, u->values[argument]);
  MlirValue next = operand_of(b, u, index, moved_values(u)), source = next;
  while (ap_has_form(b->program, ap_producer_of(source), AP_FORM_RESHAPE))
    source = mlirOperationGetOperand(ap_producer_of(source), 0);
  /* A broadcast is a copy, which an argument needs: another update may overwrite it first. */
  if (b->status == AP_OK && index != argument &&
      (!ap_producer_of(source).ptr || !ap_type_same_shape(ap_type_of(b, next), type)))
    next = AP_BUILD(b, "ap.broadcast", AP_OPERANDS(next), .like = type);
  return ap_build_reshard(b, next, &type->layout, "the optimizer's update");
}
