#include "runtime/executor/executor.h"

#include <string.h>

#include "base/checked.h"
#include "runtime/host/machine.h"
#include "runtime/plan/query.h"

static ap_status blame(const ap_executor *e, const ap_instruction *instruction, ap_status status,
                       ap_error *err) {
  ap_error_prefix(err, "%s", ap_instruction_phrase(e->plan, e->program, instruction).text);
  return status;
}

ap_status ap_executor_load(ap_executor *e, const ap_binary *binary, ap_error *err) {
  AP_TRY_NEW(&e->arena, e->is_recorded, e->program->num_events, err);
  AP_TRY(e->device->table->load(e->device, binary, e->program->num_events, err, &e->module));
  return ap_library_calls_prepare(&e->libraries, e->device, e->plan, e->program, e->rank, err);
}

void ap_executor_drop_graph(ap_executor *e) {
  if (e->graph)
    e->device->table->gpu->drop_graph(e->device, e->graph);
  e->graph = NULL;
}

static void forget_calls(ap_executor *e) {
  ap_executor_drop_graph(e);
  ap_arena_release(&e->call_arena);
  e->calls = (ap_calls){0};
  e->addresses = (ap_slotted_addresses){0};
  e->round = (ap_running_round){0};
}

void ap_executor_release(ap_executor *e) {
  forget_calls(e);
  if (e->module)
    e->device->table->unload(e->device, e->module);
  ap_library_calls_release(&e->libraries, e->device);
  ap_arena_release(&e->arena);
}

/* All the calls of a bucket belong to its first member. */
static ap_status prepare_bucket(ap_executor *e, const ap_preparation *p) {
  int64_t first = e->calls.count;
  AP_TRY(p->instruction->joins_next ? ap_prepare_bucket(p) : ap_prepare_instruction(p));
  return ap_find_slotted_addresses(p, first, &e->addresses);
}

ap_status ap_executor_prepare(ap_executor *e, ap_error *err) {
  ap_preparation p = {.plan = e->plan,
                      .program = e->program,
                      .groupings = e->groupings,
                      .grouped_steps = e->grouped_steps,
                      .libraries = &e->libraries,
                      .rank = e->rank,
                      .memory = &e->memory,
                      .arena = &e->call_arena,
                      .calls = &e->calls,
                      .err = err};
  forget_calls(e);
  const ap_job **jobs; /* by instruction: one that runs it, if any does */
  AP_TRY_NEW(p.arena, jobs, e->program->num_instructions, err);
  for (const ap_job *job = e->program->jobs; job < e->program->jobs + e->program->num_jobs; job++)
    for (int64_t i = job->first; i < job->first + job->count; i++)
      jobs[i] = job;
  AP_TRY_NEW(p.arena, e->starts, e->program->num_instructions + 1, err);
  for (int64_t i = 0; i < e->program->num_instructions; i++) {
    p.instruction = &e->program->instructions[i];
    p.micro_batch = jobs[i] ? jobs[i]->micro_batch : 0;
    ap_status status =
        !jobs[i] || (i > 0 && p.instruction[-1].joins_next) ? AP_OK : prepare_bucket(e, &p);
    if (status != AP_OK)
      return blame(e, p.instruction, status, err);
    e->starts[i + 1] = (ap_call_index){e->calls.count, e->addresses.count,
                                       e->starts[i].tally + ap_tally_room(e->plan, p.instruction)};
  }
  return AP_OK;
}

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

static ap_status launch(ap_executor *e, const ap_job *job, const ap_instruction *instruction,
                        const ap_call *call, ap_error *err) {
  if (instruction->is_ragged && e->round.rows == 0)
    return AP_OK;
  for (uint32_t cuts = call->compute.ragged_cuts; cuts; cuts &= cuts - 1)
    call->compute.cuts[INT64_C(2) * __builtin_ctz(cuts) + 1] = e->round.rows;
  e->counted.launches += instruction->kernels.count;
  e->counted.kernel_bytes += instruction->kernel_bytes;
  for (uint32_t cuts = call->compute.micro_batch_cuts; cuts; cuts &= cuts - 1)
    call->compute.cuts[INT64_C(2) * __builtin_ctz(cuts)] = job->micro_batch;
  for (int64_t i = 0; i < instruction->kernels.count; i++)
    AP_TRY(e->device->table->launch(e->device, instruction->stream, e->module,
                                    instruction->kernels.items[i], instruction->num_buffers,
                                    call->compute.buffers, instruction->num_cuts,
                                    call->compute.cuts, err));
  return AP_OK;
}

static ap_status call_library(ap_executor *e, const ap_job *job, ap_stream stream,
                              const ap_call *call, ap_error *err) {
  const ap_prepared_call *p = call->compute.library;
  e->counted.matmul_flops += p->matmul_flops;
  if (p->family >= 0)
    e->counted.library_calls[p->family]++;
  return p->library->run(e->device, stream, p->prepared, call->compute.buffers, job->micro_batch,
                         err);
}

static ap_status drain(void *executor, ap_error *err) {
  ap_endpoint *endpoint = ((ap_executor *)executor)->endpoint;
  return endpoint->table->drain(endpoint, err);
}

static ap_status call_ragged(ap_executor *e, ap_stream stream, const ap_call *call, ap_error *err) {
  const ap_prepared_call *p = call->compute.library;
  e->counted.matmul_flops += p->matmul_flops * e->round.rows;
  e->counted.library_calls[p->family] += e->round.rows > 0;
  return p->library->run_ragged(e->device, stream, p->prepared, call->compute.buffers,
                                &(ap_ragged_work){e->round.expert_rows.items, drain, e}, err);
}

static ap_status start_round(ap_executor *e, const ap_instruction *round, const ap_call *call,
                             ap_error *err) {
  const ap_call_index *start = &e->starts[round - e->program->instructions];
  return ap_start_round(e, round, call->compute.buffers[0],
                        start[0].tally < start[1].tally ? &e->tally[start->tally] : NULL, err);
}

/* Waiting cannot deadlock: the plan was checked as if each collective blocked. */
static ap_status test(ap_executor *e, const ap_instruction *instruction, const ap_call *call,
                      ap_error *err) {
  unsigned char value = 0;
  AP_TRY(e->endpoint->table->drain(e->endpoint, err));
  AP_TRY(e->device->table->read(e->device, &value, call->compute.buffers[0], sizeof value, err));
  e->skips = (value != 0) == instruction->is_negated;
  return AP_OK;
}

static ap_status make_call(ap_executor *e, const ap_job *job, const ap_instruction *instruction,
                           const ap_call *call, ap_error *err) {
  const ap_device_table *device = e->device->table;
  const ap_endpoint_table *transport = e->endpoint->table;
  ap_stream stream = instruction->stream;
  int64_t event = ap_event_of(instruction, job->micro_batch);
  switch (call->kind) {
  case AP_CALL_LAUNCH:
    return launch(e, job, instruction, call, err);
  case AP_CALL_LIBRARY:
    return instruction->is_ragged ? call_ragged(e, stream, call, err)
                                  : call_library(e, job, stream, call, err);
  case AP_CALL_ROUND:
    return start_round(e, instruction, call, err);
  case AP_CALL_EXCHANGE_ROWS:
    return ap_exchange_rows(e, instruction, call->compute.buffers, err);
  case AP_CALL_TEST:
    return test(e, instruction, call, err);
  case AP_CALL_COPY:
    return device->copy(e->device, stream, call->copy, err);
  case AP_CALL_COLLECTIVE:
    count_collective(e, call->collective.count, call->collective.segments);
    return transport->collective(e->endpoint, stream, call->collective.count,
                                 call->collective.segments, err);
  case AP_CALL_EXCHANGE:
    count_exchange(e, call->exchange.count, call->exchange.messages);
    return transport->exchange(e->endpoint, stream, call->exchange.count, call->exchange.messages,
                               err);
  case AP_CALL_RECORD:
    e->is_recorded[event] = true;
    return device->record(e->device, stream, event, err);
  default:
    /* A capture refuses to wait for a record from before it. */
    return e->is_recorded[event] ? device->wait(e->device, stream, event, err) : AP_OK;
  }
}

static ap_status run_instruction(ap_executor *e, const ap_job *job, int64_t index, bool is_in_vain,
                                 ap_error *err) {
  const ap_instruction *instruction = &e->program->instructions[index];
  bool computes = instruction->opcode == AP_OP_LAUNCH || instruction->opcode == AP_OP_CALL ||
                  instruction->opcode == AP_OP_TEST;
  if ((is_in_vain && computes) || (e->skips && instruction->is_conditional))
    return AP_OK;
  for (int64_t i = e->starts[index].address; i < e->starts[index + 1].address; i++)
    ap_move_to_slot(&e->addresses.items[i], job->micro_batch);
  for (int64_t i = e->starts[index].call; i < e->starts[index + 1].call; i++)
    AP_TRY(make_call(e, job, instruction, &e->calls.items[i], err));
  /* Waiting cannot deadlock: the plan was checked as if each collective blocked. */
  return e->times ? e->endpoint->table->drain(e->endpoint, err) : AP_OK;
}

static ap_status run_jobs(ap_executor *e, ap_step_gate *gate, ap_error *err) {
  const ap_plan_program *program = e->program;
  double *time = e->times;
  int64_t to_commit = gate ? e->commit_point : -1;
  bool stops = false;
  e->counted = (ap_figures){0};
  memset(e->is_recorded, 0, (size_t)program->num_events);
  for (int64_t i = 0; i < e->starts[program->num_instructions].tally; i++)
    e->tally[i] = 0;
  if (time)
    *time = ap_seconds_now();
  for (int64_t i = 0; i < program->num_jobs; i++) {
    const ap_job *job = &program->jobs[i];
    for (int64_t index = job->first; index < job->first + job->count; index++) {
      if (to_commit == 0)
        AP_TRY(gate->arrive(gate, e, false, err, &stops));
      if (stops)
        return AP_OK;
      bool is_in_vain = to_commit-- > 0 && gate->gives_up(gate);
      ap_status status = run_instruction(e, job, index, is_in_vain, err);
      if (status != AP_OK)
        return blame(e, &program->instructions[index], status, err);
      if (time)
        *++time = ap_seconds_now();
    }
  }
  return to_commit == 0 ? gate->arrive(gate, e, true, err, &stops) : AP_OK;
}

/* A call that accumulates may run another kernel from the second micro-batch on. */
ap_status ap_executor_warm_up(ap_executor *e, ap_error *err) {
  if (!e->device->table->gpu)
    return AP_OK;
  for (int64_t i = 0; i < e->libraries.distinct.count; i++) {
    const ap_prepared_call *p = e->libraries.distinct.items[i];
    const ap_instruction *instruction = &e->program->instructions[p->instruction];
    bool accumulates = strcmp(instruction->name, AP_MATMUL) == 0 && instruction->numbers.count > 0;
    bool is_made = p->library && !instruction->is_ragged &&
                   e->starts[p->instruction].call < e->starts[p->instruction + 1].call;
    for (int64_t micro_batch = 0; is_made && micro_batch <= accumulates; micro_batch++) {
      ap_status status = call_library(e, &(ap_job){.micro_batch = micro_batch}, AP_STREAM_COMPUTE,
                                      &e->calls.items[e->starts[p->instruction].call], err);
      if (status != AP_OK)
        return blame(e, instruction, status, err);
    }
  }
  ap_control drained;
  return e->device->table->read(e->device, &drained, e->device->control, sizeof drained, err);
}

ap_status ap_executor_capture(ap_executor *e, ap_error *err) {
  const ap_gpu_table *gpu = e->device->table->gpu;
  ap_error later;
  ap_status status = gpu->begin_capture(e->device, err);
  if (status == AP_OK)
    status = run_jobs(e, NULL, err);
  ap_status ended = gpu->end_capture(e->device, status == AP_OK ? err : &later, &e->graph);
  return status == AP_OK ? ended : status;
}

ap_status ap_executor_step(ap_executor *e, ap_control *control, ap_error *err) {
  ap_device *device = e->device;
  AP_TRY(device->table->write(device, device->control, control, sizeof *control, err));
  AP_TRY(e->graph && !e->times ? device->table->gpu->replay(device, e->graph, err)
                               : run_jobs(e, e->gate, err));
  AP_TRY(e->endpoint->table->drain(e->endpoint, err));
  return device->table->read(device, control, device->control, sizeof *control, err);
}
