/* Finds bytes that two streams use with no event between.
 *
 * Instructions are numbered from 1 in the order of the step. Each stream knows the latest number
 * of the other stream that it has waited for; an access is a race if the other stream touched the
 * same bytes later than that.
 *
 * A pipeline repeats a few runs of instructions thousands of times. So a job's accesses are looked
 * at only if its situation is new: the run, how far its streams lag, the runs within that lag, and
 * how far their micro-batches are from its own. Those distances say which jobs have the same slot
 * of a fixed ring, so a ring is drawn as one slot, with only the accesses of such jobs. Any two
 * jobs are taken to share their leased slots. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/checked.h"
#include "base/hash.h"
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

enum { RINGS_IN_ARENA, ALL_SLOTS, LEASED_SLOTS, NUM_ZONES };

typedef struct history {
  const ap_plan *plan;
  const ap_plan_program *program;
  ap_arena *arena;
  span *spans; /* by buffer */
  const span *zones;
  node *reads[AP_NUM_STREAMS], *writes[AP_NUM_STREAMS];
  int64_t epoch; /* added to the numbers in the trees, so that earlier situations need no erasing */
  record *events;
  int64_t known[AP_NUM_STREAMS], last_access[AP_NUM_STREAMS];
  int64_t *known_at; /* by instruction: what its stream knew, in the job in hand */
  int64_t *before;   /* by job: how many instructions come before it */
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
  ap_flat_memory flat;
  if (!ap_flatten(h->plan, program, scratch, &flat))
    return ap_out_of_memory(err);
  int64_t num_ranges = program->num_buffers + NUM_ZONES, num_bounds = 2 * num_ranges;
  int64_t *bounds, distinct = 0, leaves = 1;
  ap_range *ranges;
  AP_TRY_NEW(scratch, ranges, num_ranges, err);
  AP_TRY_NEW(scratch, bounds, num_bounds, err);
  for (int64_t i = 0; i < program->num_buffers; i++)
    ranges[i] = (ap_range){flat.offsets[i], program->buffers[i].bytes};
  ranges[program->num_buffers + RINGS_IN_ARENA] = ap_rings_range(program);
  ranges[program->num_buffers + ALL_SLOTS] = flat.rings;
  ranges[program->num_buffers + LEASED_SLOTS] = flat.leased_rings;
  for (int64_t i = 0; i < num_ranges; i++) {
    bounds[2 * i] = ranges[i].offset;
    bounds[2 * i + 1] = ranges[i].offset + ranges[i].extent;
  }
  qsort(bounds, (size_t)num_bounds, sizeof *bounds, compare_offsets);
  for (int64_t i = 0; i < num_bounds; i++)
    if (i == 0 || bounds[i] != bounds[distinct - 1])
      bounds[distinct++] = bounds[i];
  while (leaves < distinct)
    leaves *= 2;

  AP_TRY_NEW(scratch, h->spans, num_ranges, err);
  for (int64_t i = 0; i < num_ranges; i++)
    h->spans[i] =
        (span){leaves + count_below(bounds, distinct, ranges[i].offset),
               leaves + count_below(bounds, distinct, ranges[i].offset + ranges[i].extent)};
  h->zones = &h->spans[program->num_buffers];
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

static ap_status follow_wait(history *h, const ap_instruction *wait, int64_t micro_batch,
                             ap_error *err) {
  const record *event = &h->events[ap_event_of(wait, micro_batch)];
  if (event->number == 0 && wait->slots == 0)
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
      h->events[ap_event_of(instruction, job->micro_batch)] = (record){number, instruction->stream};
    } else if (instruction->opcode == AP_OP_WAIT) {
      AP_TRY(follow_wait(h, instruction, job->micro_batch, err));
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

/* The bytes that a job's buffer may share with those of `now`: its own, and perhaps a zone. */
static void spans_seen_from(const history *h, const ap_job *now, const ap_job *job, int64_t index,
                            span out_spans[2]) {
  const ap_buffer *buffer = &h->program->buffers[index];
  const ap_ring *ring = buffer->space == AP_SPACE_RING ? &h->program->rings[buffer->index] : NULL;
  span own = out_spans[0] = h->spans[index], rings = h->zones[RINGS_IN_ARENA];
  out_spans[1] = (span){0};
  if (job == now || own.first == own.end)
    return;
  if (!ring && ap_max(own.first, rings.first) < ap_min(own.end, rings.end))
    out_spans[1] = h->zones[ALL_SLOTS];
  else if (ring && ap_job_runs_once(now))
    out_spans[0] = rings;
  else if (ring && ring->is_leased)
    out_spans[0] = h->zones[LEASED_SLOTS];
  else if (ring && (now->micro_batch - job->micro_batch) % ring->slots != 0)
    out_spans[0] = (span){0};
}

/* Marks the accesses of job `index` after number `since`, and holds those of job `now` to them. */
static ap_status mark_job(history *h, int64_t index, int64_t now, int64_t since, ap_error *err) {
  const ap_job *job = &h->program->jobs[index];
  for (int64_t at = ap_max(since - h->before[index], 0); at < job->count; at++) {
    const ap_instruction *instruction = &h->program->instructions[job->first + at];
    int own = (int)instruction->stream, other = 1 - own;
    for (int i = 0; i < instruction->num_buffers; i++) {
      span spans[2];
      spans_seen_from(h, &h->program->jobs[now], job, instruction->buffers[i], spans);
      bool writes = i >= instruction->num_read;
      for (const span *s = spans; s < spans + AP_COUNT(spans) && s->first < s->end; s++) {
        int64_t rival = index != now ? 0
                                     : ap_max(latest(h->writes[other], *s),
                                              writes ? latest(h->reads[other], *s) : 0) -
                                           h->epoch;
        if (index == now && rival > h->known_at[job->first + at])
          return report_race(h->plan, h->program, instruction, i, rival, err);
        mark(writes ? h->writes[own] : h->reads[own], *s, h->epoch + h->before[index] + at + 1);
      }
    }
  }
  return AP_OK;
}

static ap_status check_job(history *h, int64_t index, ap_error *err) {
  const ap_job *jobs = h->program->jobs;
  int64_t lag = 0, oldest = index;
  h->situation.count = 0;
  AP_TRY(follow_events(h, index, err, &lag));
  while (h->before[oldest] > h->before[index] - lag)
    oldest--;
  for (int64_t i = oldest; i <= index; i++) {
    AP_TRY(note(h, jobs[i].first, jobs[i].count, err));
    AP_TRY(note(h, jobs[i].kind, jobs[index].micro_batch - jobs[i].micro_batch, err));
  }
  AP_TRY_PUSH(h->arena, &h->situation, err, index - oldest);
  ap_digest key = ap_digest_of(h->situation.items, (size_t)h->situation.count * sizeof(int64_t));
  bool is_new;
  if (!ap_map_insert(&h->seen, h->arena, &key, sizeof key, 1, &is_new))
    return ap_out_of_memory(err);
  if (!is_new)
    return AP_OK;
  h->epoch += h->before[index + 1];
  for (int64_t i = oldest; i <= index; i++)
    AP_TRY(mark_job(h, i, index, h->before[index] - lag, err));
  return AP_OK;
}

static bool has_one_stream(const ap_plan_program *program) {
  for (int64_t i = 0; i < program->num_instructions; i++)
    if (program->instructions[i].stream != AP_STREAM_COMPUTE ||
        program->instructions[i].opcode == AP_OP_WAIT)
      return false;
  return true;
}

ap_status ap_check_streams(const ap_plan *plan, const ap_plan_program *program, ap_arena *scratch,
                           ap_error *err) {
  history h = {.plan = plan, .program = program, .arena = scratch};
  if (has_one_stream(program))
    return AP_OK;
  AP_TRY(start_history(&h, err));
  for (int64_t i = 0; i < program->num_jobs; i++)
    AP_TRY(check_job(&h, i, err));
  return AP_OK;
}
