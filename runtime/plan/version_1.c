/* Reads a plan of version 1, and migrates it.
 *
 * That version kept the tensors that are fed in the arena, so each of them moves out to the
 * session, and the arena closes up. It had no rings: each micro-batch has instructions of its own,
 * which is still a valid plan. Its one library call was the product. */
#include <stdlib.h>

#include "runtime/plan/fields.h"
#include "runtime/plan/instructions.h"
#include "runtime/plan/query.h"

enum { LAUNCH, MATMUL, COLLECTIVE, RECORD, WAIT };

static const int64_t most_bytes = INT64_C(1) << 60;

static void buffer(ap_codec *c, ap_buffer *b) {
  AP_CODE_NUMBER(c, b->type);
  AP_CODE_SMALL(c, b->offset, most_bytes);
  AP_CODE_SMALL(c, b->bytes, most_bytes);
}

static void instruction(ap_codec *c, ap_instruction *i) {
  static const ap_opcode opcodes[] = {AP_OP_LAUNCH, AP_OP_CALL, AP_OP_COLLECTIVE, AP_OP_RECORD,
                                      AP_OP_WAIT};
  int64_t opcode = ap_code_bounded(c, 0, WAIT, "an opcode");
  *i = ap_blank_instruction(
      ap_instruction_def_of(&(ap_instruction){.opcode = opcodes[opcode], .name = AP_MATMUL}));
  AP_CODE_SMALL(c, i->stream, AP_NUM_STREAMS - 1);
  AP_CODE_LIST(c, i->buffers, i->num_buffers, ap_code_number);
  AP_CODE_SMALL(c, i->num_read, i->num_buffers);
  ap_code_string(c, &i->location);
  if (opcode == LAUNCH) {
    int64_t kernel = ap_code_word(c, 0);
    i->kernels = (ap_numbers){
        1, ap_codec_allocated(c, ap_arena_copy(&c->plan->arena, &kernel, 1, sizeof kernel))};
    AP_CODE_NUMBER(c, i->mesh);
    AP_CODE_LIST(c, i->cuts, i->num_cuts, ap_code_cut);
  } else if (opcode == MATMUL) {
    ap_code_string(c, &i->spec);
  } else if (opcode == COLLECTIVE) {
    AP_CODE_SMALL(c, i->collective, AP_NUM_COLLECTIVES - 1);
    AP_CODE_SMALL(c, i->joins_next, 1);
    ap_code_string(c, &i->cause);
  } else {
    AP_CODE_NUMBER(c, i->event);
  }
}

/* The part of the old arena that a fed tensor had. */
typedef struct hole {
  int64_t binding, offset, bytes;
  int64_t removed; /* by this hole and those below it */
} hole;

static int by_offset(const void *left, const void *right) {
  const hole *a = left, *b = right;
  return (a->offset > b->offset) - (a->offset < b->offset);
}

static int64_t list_holes(ap_codec *c, const ap_plan_program *p, hole *holes) {
  int64_t count = 0;
  for (int64_t i = 0; i < c->plan->num_bindings; i++) {
    int64_t index = p->bound_buffers[i];
    if (ap_role_is_held(c->plan->bindings[i].role) && index >= 0 && index < p->num_buffers)
      holes[count++] = (hole){i, p->buffers[index].offset, ap_room_for(p->buffers[index].bytes), 0};
  }
  qsort(holes, (size_t)count, sizeof *holes, by_offset);
  for (int64_t i = 0; i < count; i++) {
    if (i > 0 && holes[i].offset < holes[i - 1].offset + holes[i - 1].bytes) {
      ap_codec_refuse(c, "the offset of a tensor that is fed");
      return 0;
    }
    holes[i].removed = holes[i].bytes + (i > 0 ? holes[i - 1].removed : 0);
  }
  return count;
}

/* The last hole that starts at or before `offset`, or NULL. */
static const hole *hole_below(const hole *holes, int64_t count, int64_t offset) {
  int64_t low = 0;
  while (low < count) {
    int64_t middle = low + (count - low) / 2;
    if (holes[middle].offset <= offset)
      low = middle + 1;
    else
      count = middle;
  }
  return low > 0 ? &holes[low - 1] : NULL;
}

static void move_fed_tensors_out(ap_codec *c, ap_plan_program *p) {
  hole *holes =
      ap_codec_allocated(c, ap_arena_array(&c->plan->arena, c->plan->num_bindings, sizeof *holes));
  int64_t count = holes ? list_holes(c, p, holes) : 0;
  for (ap_buffer *b = p->buffers; b < p->buffers + p->num_buffers; b++) {
    const hole *below = hole_below(holes, count, b->offset);
    if (below && b->offset < below->offset + below->bytes)
      *b = (ap_buffer){b->type, AP_SPACE_HELD, below->binding, b->offset - below->offset, b->bytes};
    else if (below)
      b->offset -= below->removed;
  }
  p->arena_bytes -= count > 0 ? holes[count - 1].removed : 0;
}

/* Version 1 does not say what a kernel moves, so each of its buffers counts once. */
static void estimate_kernel_bytes(const ap_plan_program *p, ap_instruction *launch) {
  for (int i = 0; i < launch->num_buffers; i++)
    if (launch->buffers[i] >= 0 && launch->buffers[i] < p->num_buffers)
      launch->kernel_bytes =
          ap_min(launch->kernel_bytes + ap_operand(p, launch, i)->bytes, most_bytes);
}

static void program(ap_codec *c, ap_plan_program *p) {
  AP_CODE_LIST(c, p->meshes, p->num_meshes, ap_code_number);
  AP_CODE_SMALL(c, p->arena_bytes, most_bytes);
  AP_CODE_NUMBER(c, p->num_events);
  AP_CODE_LIST(c, p->buffers, p->num_buffers, buffer);
  ap_code_bound_buffers(c, p);
  AP_CODE_LIST(c, p->instructions, p->num_instructions, instruction);
  AP_CODE_LIST(c, p->jobs, p->num_jobs, ap_code_job);
  if (c->status != AP_OK)
    return;
  move_fed_tensors_out(c, p);
  for (int64_t i = 0; i < p->num_instructions; i++)
    if (p->instructions[i].opcode == AP_OP_LAUNCH)
      estimate_kernel_bytes(p, &p->instructions[i]);
}

void ap_read_version_1(ap_codec *c) {
  ap_code_shared_fields(c);
  /* Every plan of that version repeated bit for bit. */
  c->plan->switches.deterministic = true;
  AP_CODE_LIST(c, c->plan->programs, c->plan->num_programs, program);
}
