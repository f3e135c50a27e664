#include "runtime/executor/executor.h"

#include "base/checked.h"
#include "runtime/host/machine.h"
#include "runtime/plan/query.h"

static ap_status blame(const ap_executor *e, const ap_instruction *instruction, ap_status status,
                       ap_error *err) {
  ap_error_prefix(err, "%s", ap_instruction_phrase(e->plan, e->program, instruction).text);
  return status;
}

ap_status ap_executor_prepare(ap_executor *e, ap_error *err) {
  ap_preparation p = {.plan = e->plan,
                      .program = e->program,
                      .groupings = e->groupings,
                      .rank = e->rank,
                      .memory = e->device->arena,
                      .arena = &e->arena,
                      .calls = &e->calls,
                      .err = err};
  AP_TRY_NEW(&e->arena, e->first_call, e->program->num_instructions + 1, err);
  for (int64_t i = 0; i < e->program->num_instructions; i++) {
    p.instruction = &e->program->instructions[i];
    ap_status status = AP_OK;
    /* All the calls of a bucket belong to its first member. */
    if (i == 0 || !p.instruction[-1].joins_next)
      status = p.instruction->joins_next ? ap_prepare_bucket(&p) : ap_prepare_instruction(&p);
    if (status != AP_OK)
      return blame(e, p.instruction, status, err);
    e->first_call[i + 1] = e->calls.count;
  }
  return AP_OK;
}

void ap_executor_release(ap_executor *executor) { ap_arena_release(&executor->arena); }

ap_status ap_executor_start_timing(ap_executor *e, ap_error *err) {
  if (!e->times)
    AP_TRY_NEW(&e->arena, e->times, ap_step_length(e->program) + 1, err);
  return AP_OK;
}

static void count_segment(ap_executor *e, const ap_collective *call) {
  const ap_grouping *grouping = &e->groupings->list.items[call->grouping];
  int64_t members = ap_mesh_parts(grouping->mesh, grouping->axes);
  int64_t bytes = call->count * ap_dtype_bytes(call->dtype);
  if (call->kind == AP_STEP_ALL_REDUCE)
    e->counted.received_bytes += 2 * bytes - ap_ceil_div(2 * bytes, members);
  else if (call->kind == AP_STEP_BROADCAST)
    e->counted.received_bytes += call->source ? 0 : bytes;
  else
    e->counted.received_bytes += (members - 1) * bytes;
}

static void count_collective(ap_executor *e, int64_t num_segments, const ap_collective *segments) {
  e->counted.collectives[segments->kind]++;
  for (int64_t i = 0; i < num_segments; i++)
    count_segment(e, &segments[i]);
}

static void count_exchange(ap_executor *e, int64_t num_messages, const ap_message *messages) {
  e->counted.collectives[AP_STEP_EXCHANGE]++;
  for (int64_t i = 0; i < num_messages; i++)
    e->counted.received_bytes += messages[i].is_send ? 0 : messages[i].bytes;
}

static ap_status make_call(ap_executor *e, const ap_job *job, const ap_instruction *instruction,
                           const ap_call *call, ap_error *err) {
  const ap_device_table *device = e->device->table;
  const ap_endpoint_table *transport = e->endpoint->table;
  ap_stream stream = instruction->stream;
  switch (call->kind) {
  case AP_CALL_LAUNCH:
    for (uint32_t cuts = call->launch.micro_batch_cuts; cuts; cuts &= cuts - 1)
      call->launch.cuts[INT64_C(2) * __builtin_ctz(cuts)] = job->micro_batch;
    return device->launch(e->device, stream, instruction->kernel, instruction->num_buffers,
                          call->launch.buffers, instruction->num_cuts, call->launch.cuts, err);
  case AP_CALL_GEMM:
    e->counted.matmul_flops += 2 * call->gemm.m * call->gemm.n * call->gemm.k * call->gemm.batch;
    return device->gemm(e->device, stream, &call->gemm, err);
  case AP_CALL_COPY:
    return device->copy(e->device, stream, call->copy, err);
  case AP_CALL_ZERO:
    return device->zero(e->device, stream, call->zero.target, call->zero.bytes, err);
  case AP_CALL_COLLECTIVE:
    count_collective(e, call->collective.count, call->collective.segments);
    return transport->collective(e->endpoint, stream, call->collective.count,
                                 call->collective.segments, err);
  case AP_CALL_EXCHANGE:
    count_exchange(e, call->exchange.count, call->exchange.messages);
    return transport->exchange(e->endpoint, stream, call->exchange.count, call->exchange.messages,
                               err);
  case AP_CALL_RECORD:
    return device->record(e->device, stream, instruction->event, err);
  default:
    return device->wait(e->device, stream, instruction->event, err);
  }
}

static ap_status run_instruction(ap_executor *e, const ap_job *job, int64_t index, ap_error *err) {
  for (int64_t i = e->first_call[index]; i < e->first_call[index + 1]; i++)
    AP_TRY(make_call(e, job, &e->program->instructions[index], &e->calls.items[i], err));
  /* Waiting cannot deadlock: the plan was checked as if each collective blocked. */
  return e->times ? e->endpoint->table->drain(e->endpoint, err) : AP_OK;
}

static ap_status run_jobs(ap_executor *e, ap_error *err) {
  const ap_plan_program *program = e->program;
  double *time = e->times;
  if (time)
    *time = ap_seconds_now();
  for (int64_t i = 0; i < program->num_jobs; i++) {
    const ap_job *job = &program->jobs[i];
    for (int64_t index = job->first; index < job->first + job->count; index++) {
      ap_status status = run_instruction(e, job, index, err);
      if (status != AP_OK)
        return blame(e, &program->instructions[index], status, err);
      if (time)
        *++time = ap_seconds_now();
    }
  }
  return AP_OK;
}

ap_status ap_executor_step(ap_executor *e, ap_control *control, ap_error *err) {
  ap_device *device = e->device;
  e->counted = (ap_figures){0};
  AP_TRY(device->table->write(device, device->arena, control, sizeof *control, err));
  AP_TRY(run_jobs(e, err));
  AP_TRY(e->endpoint->table->drain(e->endpoint, err));
  return device->table->read(device, control, device->arena, sizeof *control, err);
}
