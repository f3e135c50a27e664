/* Finds bytes that two streams use with no event between.
 *
 * Instructions are numbered from 1 in the order of the step. Each stream knows the latest number
 * of the other stream that it has waited for; an access is a race if the other stream touched the
 * same bytes later than that.
 *
 * A pipeline repeats a few runs of instructions thousands of times. So a job's accesses are looked
 * at only if its situation is new: the run, how far its streams lag, and the runs within that lag.
 */
#include <inttypes.h>
#include <stdlib.h>

#include "base/checked.h"
#include "base/map.h"
#include "runtime/plan/check.h"
#include "runtime/plan/query.h"

_Static_assert(AP_NUM_STREAMS == 2, "each stream has one other");

/* A segment tree over the gaps between buffer boundaries, of the latest access to each. */
typedef struct node {
  int64_t whole; /* the latest that covered the node */
  int64_t part;  /* the latest that touched it */
} node;

typedef struct span {
  int64_t first, end; /* leaves */
} span;

static void raise_node(node *n, int64_t whole, int64_t part) {
  *n = (node){ap_max(n->whole, whole), ap_max(n->part, part)};
}

static void mark(node *tree, span s, int64_t number) {
  for (int64_t left = s.first, right = s.end; left < right; left /= 2, right /= 2) {
    if (left & 1)
      raise_node(&tree[left++], number, number);
    if (right & 1)
      raise_node(&tree[--right], number, number);
  }
  for (int64_t left = s.first, right = s.end - 1; left > 0; left /= 2, right /= 2) {
    raise_node(&tree[left], 0, number);
    raise_node(&tree[right], 0, number);
  }
}

static int64_t latest(const node *tree, span s) {
  int64_t number = 0;
  for (int64_t left = s.first, right = s.end; left < right; left /= 2, right /= 2) {
    if (left & 1)
      number = ap_max(number, tree[left++].part);
    if (right & 1)
      number = ap_max(number, tree[--right].part);
  }
  for (int64_t left = s.first, right = s.end - 1; left > 0; left /= 2, right /= 2)
    number = ap_max(number, ap_max(tree[left].whole, tree[right].whole));
  return number;
}

typedef struct record {
  int64_t number; /* 0 until the event is recorded */
  ap_stream stream;
} record;

typedef struct history {
  const ap_plan *plan;
  const ap_plan_program *program;
  ap_arena *arena;
  span *spans; /* by buffer */
  node *reads[AP_NUM_STREAMS], *writes[AP_NUM_STREAMS];
  record *events;
  int64_t known[AP_NUM_STREAMS], last_access[AP_NUM_STREAMS];
  int64_t *known_at;        /* by instruction: what its stream knew, in the job in hand */
  int64_t *before;          /* by job: how many instructions come before it */
  AP_VEC(int64_t) unmarked; /* the jobs whose accesses the trees lack, in order */
  AP_VEC(int64_t) situation;
  ap_map seen;
} history;

static int compare_offsets(const void *a, const void *b) {
  int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;
  return (x > y) - (x < y);
}

static int64_t count_below(const int64_t *sorted, int64_t count, int64_t offset) {
  int64_t low = 0;
  while (low < count) {
    int64_t middle = low + (count - low) / 2;
    if (sorted[middle] < offset)
      low = middle + 1;
    else
      count = middle;
  }
  return low;
}

static ap_status start_history(history *h, ap_error *err) {
  const ap_plan_program *program = h->program;
  ap_arena *scratch = h->arena;
  int64_t *bounds, num_bounds = 2 * program->num_buffers, distinct = 0, leaves = 1;
  AP_TRY_NEW(scratch, bounds, num_bounds, err);
  for (int64_t i = 0; i < program->num_buffers; i++) {
    bounds[2 * i] = program->buffers[i].offset;
    bounds[2 * i + 1] = program->buffers[i].offset + program->buffers[i].bytes;
  }
  qsort(bounds, (size_t)num_bounds, sizeof *bounds, compare_offsets);
  for (int64_t i = 0; i < num_bounds; i++)
    if (i == 0 || bounds[i] != bounds[distinct - 1])
      bounds[distinct++] = bounds[i];
  while (leaves < distinct)
    leaves *= 2;

  AP_TRY_NEW(scratch, h->spans, program->num_buffers, err);
  for (int64_t i = 0; i < program->num_buffers; i++) {
    const ap_buffer *buffer = &program->buffers[i];
    h->spans[i] = (span){leaves + count_below(bounds, distinct, buffer->offset),
                         leaves + count_below(bounds, distinct, buffer->offset + buffer->bytes)};
  }
  for (int stream = 0; stream < AP_NUM_STREAMS; stream++) {
    AP_TRY_NEW(scratch, h->reads[stream], 2 * leaves, err);
    AP_TRY_NEW(scratch, h->writes[stream], 2 * leaves, err);
  }
  AP_TRY_NEW(scratch, h->events, program->num_events, err);
  AP_TRY_NEW(scratch, h->known_at, program->num_instructions, err);
  AP_TRY_NEW(scratch, h->before, program->num_jobs + 1, err);
  return AP_OK;
}

static ap_status report_race(const ap_plan *plan, const ap_plan_program *program,
                             const ap_instruction *later, int operand, int64_t earlier_number,
                             ap_error *err) {
  ap_step_cursor cursor = {.program = program};
  const ap_instruction *earlier = later;
  while (earlier_number-- > 0)
    earlier = ap_next_instruction(&cursor);
  return ap_fail(err, AP_INVALID,
                 "program %td: instructions %td (%s) and %td (%s) use the bytes of buffer %" PRId64
                 " on two streams with no event between",
                 program - plan->programs, earlier - program->instructions,
                 ap_instruction_phrase(plan, program, earlier).text, later - program->instructions,
                 ap_instruction_phrase(plan, program, later).text, later->buffers[operand]);
}

static ap_status note(history *h, int64_t a, int64_t b, ap_error *err) {
  AP_TRY_PUSH(h->arena, &h->situation, err, a);
  AP_TRY_PUSH(h->arena, &h->situation, err, b);
  return AP_OK;
}

static ap_status follow_wait(history *h, const ap_instruction *wait, ap_error *err) {
  const record *event = &h->events[wait->event];
  if (event->number == 0)
    return ap_fail(err, AP_INVALID,
                   "program %td: instruction %td waits for event %" PRId64
                   ", which is not recorded before it",
                   h->program - h->plan->programs, wait - h->program->instructions, wait->event);
  if (event->stream != wait->stream)
    h->known[wait->stream] = ap_max(h->known[wait->stream], event->number);
  return AP_OK;
}

/* Follows a job's events, and notes each change of lag: how far before the job an access of the
 * other stream may still be running. */
static ap_status follow_events(history *h, int64_t index, ap_error *err, int64_t *out_longest_lag) {
  const ap_job *job = &h->program->jobs[index];
  const int64_t before = h->before[index], earlier[] = {h->last_access[0], h->last_access[1]};
  int64_t lags[AP_NUM_STREAMS] = {0}, number = before;
  for (int64_t i = job->first; i < job->first + job->count; i++) {
    const ap_instruction *instruction = &h->program->instructions[i];
    int own = (int)instruction->stream;
    number++;
    if (instruction->opcode == AP_OP_RECORD) {
      h->events[instruction->event] = (record){number, instruction->stream};
    } else if (instruction->opcode == AP_OP_WAIT) {
      AP_TRY(follow_wait(h, instruction, err));
    } else {
      h->known_at[i] = h->known[own];
      h->last_access[own] = number;
      int64_t lag = h->known[own] < earlier[1 - own] ? before - h->known[own] : 0;
      if (lag == lags[own])
        continue;
      AP_TRY(note(h, i, lag, err));
      lags[own] = lag;
      *out_longest_lag = ap_max(*out_longest_lag, lag);
    }
  }
  h->before[index + 1] = number;
  return AP_OK;
}

static ap_status mark_job(history *h, int64_t index, bool looks_for_races, ap_error *err) {
  const ap_job *job = &h->program->jobs[index];
  for (int64_t at = 0; at < job->count; at++) {
    const ap_instruction *instruction = &h->program->instructions[job->first + at];
    int own = (int)instruction->stream, other = 1 - own;
    for (int i = 0; i < instruction->num_buffers; i++) {
      span s = h->spans[instruction->buffers[i]];
      bool writes = i >= instruction->num_read;
      if (s.first == s.end)
        continue;
      if (looks_for_races) {
        int64_t rival =
            ap_max(latest(h->writes[other], s), writes ? latest(h->reads[other], s) : 0);
        if (rival > h->known_at[job->first + at])
          return report_race(h->plan, h->program, instruction, i, rival, err);
      }
      mark(writes ? h->writes[own] : h->reads[own], s, h->before[index] + at + 1);
    }
  }
  return AP_OK;
}

static ap_status check_job(history *h, int64_t index, ap_error *err) {
  enum { MOST_JOBS_REMEMBERED = 64 };
  int64_t lag = 0, oldest = index;
  h->situation.count = 0;
  AP_TRY(follow_events(h, index, err, &lag));
  while (h->before[oldest] > h->before[index] - lag && index - oldest < MOST_JOBS_REMEMBERED)
    oldest--;
  if (index - oldest < MOST_JOBS_REMEMBERED) {
    for (int64_t i = oldest; i <= index; i++)
      AP_TRY(note(h, h->program->jobs[i].first, h->program->jobs[i].count, err));
    AP_TRY_PUSH(h->arena, &h->situation, err, index - oldest);
    bool is_new;
    if (!ap_map_insert(&h->seen, h->arena, h->situation.items,
                       (size_t)h->situation.count * sizeof(int64_t), 1, &is_new))
      return ap_out_of_memory(err);
    if (!is_new)
      return AP_PUSH(h->arena, &h->unmarked, index) ? AP_OK : ap_out_of_memory(err);
  }
  while (h->unmarked.count > 0) {
    int64_t latest_job = h->unmarked.items[h->unmarked.count - 1];
    if (h->before[latest_job + 1] <= h->before[index] - lag)
      break;
    h->unmarked.count--;
    AP_TRY(mark_job(h, latest_job, false, err));
  }
  return mark_job(h, index, true, err);
}

ap_status ap_check_streams(const ap_plan *plan, const ap_plan_program *program, ap_arena *scratch,
                           ap_error *err) {
  history h = {.plan = plan, .program = program, .arena = scratch};
  AP_TRY(start_history(&h, err));
  for (int64_t i = 0; i < program->num_jobs; i++)
    AP_TRY(check_job(&h, i, err));
  return AP_OK;
}
