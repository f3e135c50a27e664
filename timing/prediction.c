/* Each program runs until a collective that it shares with others. The plan's checker knows an
 * order of those that suits all programs, so no queue of events is needed. */
#include "timing/prediction.h"

#include <math.h>

#include "runtime/plan/check.h"
#include "runtime/plan/query.h"

typedef struct runner {
  const ap_plan_program *program;
  ap_program_times *times;
  double clocks[AP_NUM_STREAMS], *events;
  double contended_until; /* the end of the collectives that run beside compute */
  double bucket_start;
  int64_t job, done;
  bool has_started; /* the job in hand */
} runner;

typedef struct simulation {
  runner *runners;
  double contention;
  bool is_network_free;
} simulation;

static void compute(const simulation *s, runner *r, double seconds) {
  double *clock = &r->clocks[AP_STREAM_COMPUTE];
  if (!r->has_started)
    r->times->jobs[r->job].start = *clock;
  r->has_started = true;
  *clock += seconds + s->contention * fmin(fmax(r->contended_until - *clock, 0), seconds);
  r->times->jobs[r->job].end = *clock;
}

static double drain(runner *r) {
  double latest = 0;
  for (int i = 0; i < AP_NUM_STREAMS; i++)
    latest = fmax(latest, r->clocks[i]);
  for (int i = 0; i < AP_NUM_STREAMS; i++)
    r->clocks[i] = latest;
  return latest;
}

static void run_instruction(const simulation *s, runner *r, const ap_job *job, int64_t index) {
  const ap_instruction *instruction = &r->program->instructions[index];
  double *clock = &r->clocks[instruction->stream], seconds = r->times->prices[index].seconds;
  switch (instruction->opcode) {
  case AP_OP_RECORD:
    r->events[ap_event_of(instruction, job->micro_batch)] = *clock;
    break;
  case AP_OP_WAIT:
    *clock = fmax(*clock, r->events[ap_event_of(instruction, job->micro_batch)]);
    break;
  case AP_OP_COLLECTIVE:
    *clock += s->is_network_free ? 0 : seconds;
    r->contended_until = instruction->stream == AP_STREAM_COMPUTE ? 0 : *clock;
    break;
  case AP_OP_TEST:
  case AP_OP_ROUND:
    if (instruction->opcode == AP_OP_TEST || instruction->reads_counts)
      drain(r);
    break;
  default:
    compute(s, r, seconds);
  }
}

/* Up to, but without, that instruction of that job. */
static void run_until(const simulation *s, runner *r, int64_t last_job, int64_t instruction) {
  for (; r->job < r->program->num_jobs; r->job++, r->done = 0, r->has_started = false) {
    const ap_job *job = &r->program->jobs[r->job];
    if (r->done == 0)
      r->times->jobs[r->job].start = r->times->jobs[r->job].end = r->clocks[AP_STREAM_COMPUTE];
    for (int64_t end = r->job == last_job ? instruction - job->first : job->count; r->done < end;
         r->done++)
      run_instruction(s, r, job, job->first + r->done);
    if (r->job == last_job)
      return;
  }
}

/* A send holds its stream until the receiver has come. The members of a bucket go together. */
static ap_status meet(void *context, int64_t count, const ap_attendee *attendees, ap_error *err) {
  (void)err;
  const simulation *s = context;
  double start = 0, seconds = 0;
  for (const ap_attendee *a = attendees; a < attendees + count; a++) {
    runner *r = &s->runners[a->program];
    const ap_instruction *instruction = &r->program->instructions[a->instruction];
    run_until(s, r, a->job, a->instruction);
    if (a->instruction == 0 || !instruction[-1].joins_next)
      r->bucket_start = r->clocks[instruction->stream];
    start = fmax(start, r->bucket_start);
    seconds = s->is_network_free ? 0 : fmax(seconds, r->times->prices[a->instruction].seconds);
  }
  for (const ap_attendee *a = attendees; a < attendees + count; a++) {
    runner *r = &s->runners[a->program];
    double *clock = &r->clocks[r->program->instructions[a->instruction].stream];
    *clock = fmax(*clock, start + seconds);
    r->done++;
  }
  return AP_OK;
}

static ap_status play(const ap_plan *plan, bool is_network_free, ap_prediction *p,
                      ap_arena *scratch, ap_error *err, double *out_seconds) {
  simulation s = {.contention = is_network_free ? 0 : p->cluster->contention,
                  .is_network_free = is_network_free};
  AP_TRY_NEW(scratch, s.runners, plan->num_programs, err);
  for (int64_t i = 0; i < plan->num_programs; i++) {
    s.runners[i] = (runner){.program = &plan->programs[i], .times = &p->programs[i]};
    AP_TRY_NEW(scratch, s.runners[i].events, plan->programs[i].num_events, err);
  }
  AP_TRY(ap_check_collectives(plan, meet, &s, scratch, err));
  *out_seconds = 0;
  for (int64_t i = 0; i < plan->num_programs; i++) {
    run_until(&s, &s.runners[i], plan->programs[i].num_jobs, 0);
    *out_seconds = fmax(*out_seconds, drain(&s.runners[i]));
  }
  return AP_OK;
}

/* `flops` is by precision. */
static ap_status add_program(const ap_plan *plan, int64_t index, ap_prediction *p, double *flops,
                             ap_arena *arena, ap_error *err) {
  const ap_plan_program *program = &plan->programs[index];
  ap_program_times *times = &p->programs[index];
  ap_price *prices;
  AP_TRY(ap_price_program(plan, program, p->cluster, arena, err, &prices));
  AP_TRY_NEW(arena, times->jobs, program->num_jobs, err);
  const int64_t *runs = ap_count_runs(program, arena);
  if (!runs)
    return ap_out_of_memory(err);
  times->prices = prices;
  for (int64_t i = 0; i < program->num_instructions; i++) {
    double share = (double)runs[i] / (double)plan->num_programs;
    p->work_seconds[prices[i].work.kind] += prices[i].seconds * share;
    flops[prices[i].work.precision] += prices[i].work.flops * share;
    times->busy +=
        prices[i].work.kind == AP_WORK_COLLECTIVE ? 0 : prices[i].seconds * (double)runs[i];
  }
  p->peak_bytes = ap_max(p->peak_bytes, ap_peak_bytes(plan, program));
  return AP_OK;
}

/* Against the peak of the precision that has the most of the work. */
static double utilisation(const ap_plan *plan, const ap_prediction *p, const double *flops) {
  int most = 0;
  for (int i = 1; i < AP_NUM_PRECISIONS; i++)
    most = flops[i] > flops[most] ? i : most;
  double useful =
      plan->model_flops > 0 ? plan->model_flops / (double)plan->world_size : flops[most];
  return p->step_seconds > 0 ? useful / p->cluster->peak_flops[most] / p->step_seconds : 0;
}

ap_status ap_predict(const ap_plan *plan, ap_arena *arena, ap_error *err,
                     ap_prediction *out_prediction) {
  ap_prediction *p = out_prediction;
  *p = (ap_prediction){.cluster = plan->cluster ? plan->cluster : ap_default_cluster(plan->target)};
  AP_TRY_NEW(arena, p->programs, plan->num_programs, err);
  double flops[AP_NUM_PRECISIONS] = {0}, busy = 0, unhindered;
  for (int64_t i = 0; i < plan->num_programs; i++) {
    AP_TRY(add_program(plan, i, p, flops, arena, err));
    busy += p->programs[i].busy / (double)plan->num_programs;
  }
  AP_TRY(play(plan, true, p, arena, err, &unhindered));
  AP_TRY(play(plan, false, p, arena, err, &p->step_seconds));
  p->bubble_seconds = plan->num_programs > 1 ? fmax(unhindered - busy, 0) : 0;
  p->exposed_seconds = fmax(p->step_seconds - unhindered, 0);
  p->mfu = utilisation(plan, p, flops);
  p->fits = ap_cluster_holds(p->cluster, (double)p->peak_bytes);
  return AP_OK;
}
