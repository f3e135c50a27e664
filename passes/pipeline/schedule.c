/* Sorts the ops into jobs, and names the schedule that lowering will run them by.
 *
 * A job is the ops of one role and chunk. The transfers that bring it values from other meshes
 * become an inbound job before it, which both ends run at the same point of the step. The updates
 * of buffers come last of all, so that every op reads the old values. */
#include <stdlib.h>

#include "codegen/schedules.h"
#include "ir/buffers.h"
#include "passes/pipeline/pipeline.h"

typedef struct sorted_op {
  ap_job_key job;
  int64_t place;
  MlirOperation handle;
} sorted_op;

static int by_job(const void *left, const void *right) {
  const sorted_op *a = left, *b = right;
  int order = ap_compare_jobs(&a->job, &b->job);
  return order ? order : (a->place > b->place) - (a->place < b->place);
}

/* A sum, as for a norm's weight, fills no bubble, and to put it off would keep its operand. */
static bool is_worth_putting_off(ap_program *program, MlirOperation op) {
  bool worth = ap_is_heavy_op(program, op) && !ap_has_form(program, op, AP_FORM_REDUCE);
  for (intptr_t i = 0; !worth && i < mlirOperationGetNumOperands(op); i++) {
    MlirOperation producer = ap_producer_of(mlirOperationGetOperand(op, i));
    worth = producer.ptr && ap_role_of(producer) == AP_ROLE_WEIGHT_GRAD;
  }
  return worth;
}

static ap_status put_off_weight_gradients(ap_program *program, const ap_operations *ops) {
  ap_map set;
  AP_TRY(ap_find_weight_gradients(program, ops, &set));
  for (int64_t i = 0; i < ops->count; i++)
    if (ap_is_in(&set, ops->items[i]) && is_worth_putting_off(program, ops->items[i]))
      ap_set_role(ops->items[i], AP_ROLE_WEIGHT_GRAD);
  return AP_OK;
}

/* Lowering lets a collective write straight into the argument that it updates, and lets a reshape
 * share its operand's bytes. Either would mix old values with new ones. */
static bool needs_own_bytes(ap_program *program, MlirValue next) {
  if (ap_has_form(program, ap_producer_of(next), AP_FORM_COLLECTIVE))
    return true;
  while (ap_has_form(program, ap_producer_of(next), AP_FORM_RESHAPE))
    next = mlirOperationGetOperand(ap_producer_of(next), 0);
  return !ap_producer_of(next).ptr;
}

/* A broadcast to the same shape is a copy. */
static ap_status copy_next_values(ap_program *program, MlirOperation update) {
  ap_builder b = ap_builder_at(program, update);
  for (intptr_t i = 1; i < mlirOperationGetNumOperands(update); i += 2) {
    MlirValue next = mlirOperationGetOperand(update, i);
    if (!needs_own_bytes(program, next))
      continue;
    b.mesh = ap_type_of(&b, next)->layout.mesh;
    next = AP_BUILD(&b, "ap.broadcast", AP_OPERANDS(next), .like = ap_type_of(&b, next));
    AP_TRY(b.status);
    mlirOperationSetOperand(update, i, next);
  }
  return AP_OK;
}

static ap_status put_off_buffer_updates(ap_program *program, MlirOperation function) {
  ap_operations updates;
  AP_TRY(ap_list_buffer_updates(program, function, &updates));
  if (updates.count > 0)
    ap_stamp_roles(program, function);
  for (int64_t i = 0; i < updates.count; i++) {
    ap_set_role(updates.items[i], AP_ROLE_OPTIMIZER);
    AP_TRY(copy_next_values(program, updates.items[i]));
    mlirOperationMoveBefore(updates.items[i], ap_return_of(function));
  }
  return AP_OK;
}

/* An op that involves another mesh is inbound, unless it has to wait for its own job. */
static ap_status settle_job(ap_program *program, const ap_chunk_meshes *chunks,
                            MlirOperation handle, ap_job_key *out_job) {
  ap_op op;
  AP_TRY(ap_read_op(program, handle, &op));
  MlirLocation location = mlirOperationGetLocation(handle);
  ap_job_key job = ap_job_of(handle);
  if (job.chunk > 0 && job.chunk >= chunks->count)
    return ap_fail_at(program, location, "its ap.chunk is not among the function's ap.chunks");
  bool is_piped = chunks->count > 0 && !ap_runs_once(job.role);
  job.is_inbound = false;
  for (int i = 0; is_piped && i < op.num_operands + op.num_results; i++)
    job.is_inbound |= op.tensors[i]->layout.mesh != chunks->items[job.chunk];
  for (int i = 0; i < op.num_operands; i++) {
    MlirOperation producer = ap_producer_of(mlirOperationGetOperand(handle, i));
    ap_job_key source = producer.ptr ? ap_job_of(producer) : job;
    if (ap_compare_jobs(&source, &job) > 0)
      job.is_inbound = false;
    if (ap_compare_jobs(&source, &job) > 0)
      return ap_fail_at(program, location, "this op needs a value from a later role or chunk");
  }
  if (job.is_inbound)
    ap_set(handle, AP_INBOUND, mlirUnitAttrGet(program->context));
  *out_job = job;
  return AP_OK;
}

AP_DEFINE_PASS(ap_schedule_jobs) {
  if (ap_get(function, "ap.schedule").ptr)
    return AP_OK;
  ap_operations ops;
  ap_chunk_meshes chunks;
  AP_TRY(put_off_buffer_updates(program, function));
  AP_TRY(ap_read_chunks(program, function, &chunks));
  AP_TRY(ap_list_operations(ap_body_of(function), &program->arena, &program->error, &ops));
  ops.count--;
  const ap_job_schedule *schedule = ap_find_job_schedule(
      ap_ref(options->values.schedule ? options->values.schedule : AP_DEFAULT_SCHEDULE));
  if (schedule->splits_backward)
    AP_TRY(put_off_weight_gradients(program, &ops));

  sorted_op *sorted;
  AP_TRY_NEW(&program->arena, sorted, ops.count, &program->error);
  for (int64_t i = 0; i < ops.count; i++) {
    sorted[i] = (sorted_op){.place = i, .handle = ops.items[i]};
    AP_TRY(settle_job(program, &chunks, ops.items[i], &sorted[i].job));
  }
  qsort(sorted, (size_t)ops.count, sizeof *sorted, by_job);
  for (int64_t i = 0; i < ops.count; i++)
    mlirOperationMoveBefore(sorted[i].handle, ap_return_of(function));
  ap_set(function, "ap.schedule", ap_string_attr(program->context, schedule->name));
  return AP_OK;
}
