#include "explain/schedule.h"

#include "base/map.h"
#include "runtime/plan/check.h"
#include "runtime/plan/query.h"

typedef struct runner {
  lane *lane;
  bool *feeds; /* by job: whether it is a transfer that brings a job its input */
} runner;

static ap_status add_up_work(lane *l, ap_arena *arena, ap_error *err) {
  AP_TRY_NEW(arena, l->work_before, l->program->num_instructions + 1, err);
  for (int64_t i = 0; i < l->program->num_instructions; i++) {
    const ap_price *price = &l->times->prices[i];
    l->work_before[i + 1] =
        l->work_before[i] + (price->work.kind == AP_WORK_COLLECTIVE ? 0 : price->seconds);
  }
  return AP_OK;
}

/* The buffer that a transfer ends by filling, or -1 if it ends by sending. */
static int64_t delivery_of(const ap_plan_program *program, const ap_job *job) {
  for (int64_t i = job->first + job->count - 1; i >= job->first; i--) {
    const ap_instruction *last = &program->instructions[i];
    if (last->num_read < last->num_buffers)
      return ap_operand(program, last, last->num_read)->bytes > 0 ? last->buffers[last->num_read]
                                                                  : -1;
  }
  return -1;
}

static bool reads(const ap_plan_program *program, const ap_job *job, const ap_buffer *buffer) {
  for (int64_t i = job->first; i < job->first + job->count; i++)
    for (int j = 0; j < program->instructions[i].num_read; j++)
      if (ap_buffers_overlap(ap_operand(program, &program->instructions[i], j), buffer))
        return true;
  return false;
}

static ap_status find_fed_job(runner *r, int64_t transfer, ap_map *answers, ap_arena *arena,
                              ap_error *err) {
  const ap_plan_program *program = r->lane->program;
  int64_t buffer = delivery_of(program, &program->jobs[transfer]);
  for (int64_t i = transfer + 1; buffer >= 0 && i < program->num_jobs; i++) {
    const ap_job *job = &program->jobs[i];
    int64_t question[] = {buffer, job->first, job->count};
    bool is_new, *answer = ap_map_insert(answers, arena, question, sizeof question, 1, &is_new);
    if (!answer)
      return ap_out_of_memory(err);
    if (is_new)
      *answer = reads(program, job, &program->buffers[buffer]);
    if (*answer) {
      r->feeds[transfer] = true;
      r->lane->roles[transfer] = r->lane->roles[i];
      break;
    }
  }
  return AP_OK;
}

/* A transfer that feeds no job keeps the role of the job before it. */
static ap_status find_roles(runner *r, ap_arena *arena, ap_error *err) {
  const ap_plan_program *program = r->lane->program;
  AP_TRY_NEW(arena, r->lane->roles, program->num_jobs, err);
  AP_TRY_NEW(arena, r->feeds, program->num_jobs, err);
  char role = 'F';
  for (int64_t i = 0; i < program->num_jobs; i++) {
    if (program->jobs[i].kind != 'T')
      role = program->jobs[i].kind;
    r->lane->roles[i] = role;
  }
  ap_map answers = {0};
  for (int64_t i = program->num_jobs - 1; i >= 0; i--)
    if (program->jobs[i].kind == 'T')
      AP_TRY(find_fed_job(r, i, &answers, arena, err));
  return AP_OK;
}

/* A send has the role of the job that it feeds at the other end. */
static ap_status meet(void *context, int64_t count, const ap_attendee *attendees, ap_error *err) {
  (void)err;
  const runner *runners = context;
  char role = 0;
  for (const ap_attendee *a = attendees; a < attendees + count; a++)
    if (a->receives)
      role = runners[a->program].lane->roles[a->job];
  for (const ap_attendee *a = attendees; role && a < attendees + count; a++) {
    const runner *r = &runners[a->program];
    if (!a->receives && !r->feeds[a->job] && r->lane->program->jobs[a->job].kind == 'T')
      r->lane->roles[a->job] = role;
  }
  return AP_OK;
}

ap_status schedule_simulate(const ap_plan *plan, ap_arena *arena, ap_error *err,
                            schedule *out_schedule) {
  runner *runners;
  AP_TRY(ap_predict(plan, arena, err, &out_schedule->prediction));
  out_schedule->length = out_schedule->prediction.step_seconds;
  AP_TRY_NEW(arena, out_schedule->lanes, plan->num_programs, err);
  AP_TRY_NEW(arena, runners, plan->num_programs, err);
  for (int64_t i = 0; i < plan->num_programs; i++) {
    lane *l = runners[i].lane = &out_schedule->lanes[i];
    *l = (lane){.program = &plan->programs[i], .times = &out_schedule->prediction.programs[i]};
    AP_TRY(add_up_work(l, arena, err));
    AP_TRY(find_roles(&runners[i], arena, err));
  }
  return ap_check_collectives(plan, meet, runners, arena, err);
}
