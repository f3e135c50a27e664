/* Finds bytes that two streams use with no event between.
 *
 * Instructions are numbered from 1 in the order of the step. Each stream knows the latest number
 * of the other stream that it has waited for; an access is a race if the other stream touched the
 * same bytes later than that. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/checked.h"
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

/* Numbers only grow, so storing one is taking a maximum. */
static void mark(node *tree, span s, int64_t number) {
  for (int64_t left = s.first, right = s.end; left < right; left /= 2, right /= 2) {
    if (left & 1)
      tree[left++] = (node){number, number};
    if (right & 1)
      tree[--right] = (node){number, number};
  }
  for (int64_t left = s.first, right = s.end - 1; left > 0; left /= 2, right /= 2)
    tree[left].part = tree[right].part = number;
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

/* By stream, the latest instruction that is known to be done. */
typedef struct knowledge {
  int64_t done[AP_NUM_STREAMS];
} knowledge;

typedef struct history {
  span *spans; /* by buffer */
  node *reads[AP_NUM_STREAMS], *writes[AP_NUM_STREAMS];
  knowledge streams[AP_NUM_STREAMS];
  knowledge *events;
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

static ap_status start_history(const ap_plan_program *program, ap_arena *scratch, history *h,
                               ap_error *err) {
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

ap_status ap_check_streams(const ap_plan *plan, const ap_plan_program *program, ap_arena *scratch,
                           ap_error *err) {
  history h = {0};
  AP_TRY(start_history(program, scratch, &h, err));
  ap_step_cursor cursor = {.program = program};
  int64_t number = 0;
  for (const ap_instruction *instruction; (instruction = ap_next_instruction(&cursor));) {
    int own = (int)instruction->stream, other = 1 - own;
    knowledge *known = &h.streams[own];
    known->done[own] = ++number;
    if (instruction->opcode == AP_OP_RECORD)
      h.events[instruction->event] = *known;
    if (instruction->opcode == AP_OP_WAIT) {
      const knowledge *event = &h.events[instruction->event];
      if (!event->done[own] && !event->done[other])
        return ap_fail(err, AP_INVALID,
                       "program %td: instruction %td waits for event %" PRId64
                       ", which is not recorded before it",
                       program - plan->programs, instruction - program->instructions,
                       instruction->event);
      known->done[other] = ap_max(known->done[other], event->done[other]);
    }
    for (int i = 0; i < instruction->num_buffers; i++) {
      span s = h.spans[instruction->buffers[i]];
      bool writes = i >= instruction->num_read;
      if (s.first == s.end)
        continue;
      int64_t rival = ap_max(latest(h.writes[other], s), writes ? latest(h.reads[other], s) : 0);
      if (rival > known->done[other])
        return report_race(plan, program, instruction, i, rival, err);
      mark(writes ? h.writes[own] : h.reads[own], s, number);
    }
  }
  return AP_OK;
}
