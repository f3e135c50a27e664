/* A layer's shared experts need nothing from its routed ones, so their products can run while rows
 * travel. In the forward pass they come later and are moved up; in the backward pass they come
 * earlier, and the exchange is moved up instead. */
#include "dialects/access.h"
#include "dialects/bridge.h"
#include "passes/experts/experts.h"

/* A dispatch and a combine divide the three products of a gated layer between them. */
enum { PRODUCTS_BESIDE = 2, MOST_OPS_AWAY = 1024 };

static bool is_near(ap_program *program, MlirOperation exchange, MlirOperation op, int distance) {
  ap_job_key job = ap_job_of(exchange);
  return distance < MOST_OPS_AWAY && ap_row_of(program, op) && ap_is_in_job(op, &job) &&
         !ap_has_form(program, op, AP_FORM_UPDATE) &&
         mlirStringRefEqual(ap_layer_of(op), ap_layer_of(exchange));
}

static bool feeds(const ap_map *ops, MlirOperation op) {
  for (intptr_t i = 0; i < mlirOperationGetNumResults(op); i++)
    AP_FOR_EACH_USE (use, mlirOperationGetResult(op, i))
      if (ap_is_in(ops, mlirOpOperandGetOwner(use)))
        return true;
  return false;
}

/* Moves the exchange, and the light ops that it needs, before products that it does not need. */
static ap_status start_early(ap_program *program, MlirOperation exchange, int *products) {
  ap_map needed = {0};
  ap_operations moved = {0}; /* the last first */
  AP_TRY(ap_put_in(program, &needed, exchange));
  AP_TRY_PUSH(&program->arena, &moved, &program->error, exchange);
  MlirOperation op = ap_bridge_previous_op(exchange), place = {0};
  int64_t count = 0;
  for (int distance = 0; *products < PRODUCTS_BESIDE && is_near(program, exchange, op, distance);
       distance++, op = ap_bridge_previous_op(op)) {
    const ap_op_def *def = ap_row_of(program, op);
    bool is_needed = feeds(&needed, op);
    if ((is_needed && def->is_step) ||
        ((is_needed || def->is_routed) && ap_is_heavy_op(program, op)))
      break;
    if (is_needed) {
      AP_TRY(ap_put_in(program, &needed, op));
      AP_TRY_PUSH(&program->arena, &moved, &program->error, op);
    } else if (def->form == AP_FORM_CONTRACT) {
      ++*products;
      place = op;
      count = moved.count;
    }
  }
  while (count > 0)
    mlirOperationMoveBefore(moved.items[--count], place);
  return AP_OK;
}

/* Moves later products that do not need the exchange, and the ops before them, to just after it. */
static ap_status fill_behind(ap_program *program, MlirOperation exchange) {
  int products = 0;
  ap_map staying = {0};
  ap_operations moved = {0};
  int64_t count = 0;
  AP_TRY(ap_put_in(program, &staying, exchange));
  MlirOperation op = mlirOperationGetNextInBlock(exchange);
  for (int distance = 0; products < PRODUCTS_BESIDE && is_near(program, exchange, op, distance);
       distance++, op = mlirOperationGetNextInBlock(op)) {
    const ap_op_def *def = ap_row_of(program, op);
    if (def->is_step || def->is_routed || ap_reads_from(&staying, op)) {
      AP_TRY(ap_put_in(program, &staying, op));
      continue;
    }
    AP_TRY_PUSH(&program->arena, &moved, &program->error, op);
    products += def->form == AP_FORM_CONTRACT;
    count = def->form == AP_FORM_CONTRACT ? moved.count : count;
  }
  while (count > 0)
    mlirOperationMoveAfter(moved.items[--count], exchange);
  return AP_OK;
}

ap_status ap_overlap_exchange(ap_program *program, MlirOperation exchange) {
  int products = 0;
  AP_TRY(start_early(program, exchange, &products));
  return products > 0 ? AP_OK : fill_behind(program, exchange);
}
