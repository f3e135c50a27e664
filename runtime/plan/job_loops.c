#include "runtime/plan/job_loops.h"

#include "base/checked.h"

/* An interleaved schedule repeats after one micro-batch for each stage has passed every chunk. */
enum { LONGEST_BODY = 1 << 14, LONGEST_STEP = 1 << 10 };

static bool same_work(const ap_job *a, const ap_job *b) {
  return a->first == b->first && a->count == b->count && a->kind == b->kind && a->chunk == b->chunk;
}

/* The loop from the first job on that covers the most jobs. */
static ap_job_loop longest_loop(const ap_job *jobs, int64_t count) {
  ap_job_loop best = {.turns = 1, .num_jobs = 1, .jobs = jobs};
  for (int64_t body = 1; body <= ap_min(count / 2, LONGEST_BODY); body++) {
    int64_t step = jobs[body].micro_batch - jobs[0].micro_batch, end = body;
    bool only_unrolls_best = body % best.num_jobs == 0 && body < best.turns * best.num_jobs;
    if (only_unrolls_best || step < 1 || step > LONGEST_STEP)
      continue;
    while (end < count && same_work(&jobs[end], &jobs[end - body]) &&
           jobs[end].micro_batch - jobs[end - body].micro_batch == step)
      end++;
    if (end / body > 1 && end / body * body > best.turns * best.num_jobs)
      best = (ap_job_loop){end / body, step, body, jobs};
  }
  return best;
}

bool ap_roll_jobs(const ap_job *jobs, int64_t count, ap_arena *arena, ap_job_loops *out_loops) {
  *out_loops = (ap_job_loops){0};
  for (int64_t at = 0; at < count;) {
    ap_job_loop loop = longest_loop(jobs + at, count - at);
    at += loop.turns * loop.num_jobs;
    ap_job_loop *last = out_loops->count > 0 ? &out_loops->items[out_loops->count - 1] : NULL;
    if (loop.turns == 1 && last && last->turns == 1)
      last->num_jobs++;
    else if (!AP_PUSH(arena, out_loops, loop))
      return false;
  }
  return true;
}

ap_status ap_unroll_jobs(const ap_job_loops *loops, int64_t *total_jobs, ap_arena *arena,
                         ap_error *err, ap_plan_program *program) {
  int64_t count = 0;
  for (int64_t i = 0; i < loops->count; i++) {
    const ap_job_loop *loop = &loops->items[i];
    if (loop->turns < 1 || loop->num_jobs < 1 || loop->step < 0 || loop->step > AP_MAX_JOBS)
      return ap_fail(err, AP_INVALID, "a loop has no turn, no job or a step out of range");
    if (loop->turns > (AP_MAX_JOBS - *total_jobs - count) / loop->num_jobs)
      return ap_fail(err, AP_INVALID, "the programs are over the limit of %d jobs", AP_MAX_JOBS);
    count += loop->turns * loop->num_jobs;
  }
  *total_jobs += count;
  AP_TRY_NEW(arena, program->jobs, count, err);
  for (int64_t i = 0; i < loops->count; i++) {
    const ap_job_loop *loop = &loops->items[i];
    for (int64_t j = 0; j < loop->turns * loop->num_jobs; j++) {
      ap_job *job = &program->jobs[program->num_jobs++];
      *job = loop->jobs[j % loop->num_jobs];
      if (!ap_checked_add(job->micro_batch, j / loop->num_jobs * loop->step, &job->micro_batch))
        return ap_fail(err, AP_INVALID, "a job's micro-batch is out of range");
    }
  }
  return AP_OK;
}
