/* A bucket's members are packed, moved and unpacked together, so they must be alike, and no order
 * holds among them. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/checked.h"
#include "runtime/plan/check.h"
#include "runtime/plan/query.h"

/* What the members of a bucket share. An exchange is messages of bytes, so any two will do. */
typedef struct likeness {
  const ap_mesh *mesh;
  ap_axes group;
  ap_dtype dtype;
  ap_reduction reduction;
} likeness;

static likeness likeness_of(const ap_plan *plan, const ap_plan_program *program,
                            const ap_instruction *member) {
  if (member->collective == AP_STEP_EXCHANGE)
    return (likeness){0};
  const ap_type *from = ap_operand_type(plan, program, member, 0);
  const ap_type *to = ap_operand_type(plan, program, member, 1);
  ap_step step;
  ap_step_match(member->collective, from, to, &step);
  return (likeness){to->layout.mesh, step.group, to->dtype, from->layout.reduction};
}

static bool can_join(const ap_plan *plan, const ap_plan_program *program,
                     const ap_instruction *member) {
  const ap_instruction *next = member + 1;
  if (member->opcode != AP_OP_COLLECTIVE ||
      next == program->instructions + program->num_instructions ||
      next->opcode != AP_OP_COLLECTIVE || next->is_ragged ||
      next->collective != member->collective || next->stream != member->stream)
    return false;
  likeness a = likeness_of(plan, program, member), b = likeness_of(plan, program, next);
  return a.mesh == b.mesh && a.group == b.group && a.dtype == b.dtype && a.reduction == b.reduction;
}

typedef struct use {
  int64_t start, end;
  bool writes;
} use;

static int compare_uses(const void *a, const void *b) {
  int64_t x = ((const use *)a)->start, y = ((const use *)b)->start;
  return (x > y) - (x < y);
}

/* `uses` has room for three a member. */
static bool members_collide(const ap_plan_program *program, const int64_t *offsets,
                            const ap_instruction *first, int64_t size, use *uses) {
  int64_t count = 0, used_until = 0, written_until = 0;
  for (const ap_instruction *member = first; member < first + size; member++) {
    bool in_place = member->collective == AP_STEP_ALL_REDUCE &&
                    offsets[member->buffers[0]] == offsets[member->buffers[1]];
    for (int i = in_place; i < member->num_buffers; i++) {
      int64_t start = offsets[member->buffers[i]], bytes = ap_operand(program, member, i)->bytes;
      if (bytes > 0)
        uses[count++] = (use){start, start + bytes, i > 0};
    }
  }
  qsort(uses, (size_t)count, sizeof *uses, compare_uses);
  for (const use *u = uses; u < uses + count; u++) {
    if (u->start < (u->writes ? used_until : written_until))
      return true;
    used_until = ap_max(used_until, u->end);
    written_until = u->writes ? u->end : written_until;
  }
  return false;
}

static bool is_inside_bucket(const ap_plan_program *program, int64_t boundary) {
  return boundary > 0 && program->instructions[boundary - 1].joins_next;
}

ap_status ap_check_buckets(const ap_plan *plan, const ap_plan_program *program, ap_arena *scratch,
                           ap_error *err) {
  const ap_instruction *instructions = program->instructions;
  ap_flat_memory flat;
  if (!ap_flatten(plan, program, scratch, &flat))
    return ap_out_of_memory(err);
  for (int64_t i = 0; i < program->num_instructions; i++)
    if (instructions[i].joins_next && !can_join(plan, program, &instructions[i]))
      return ap_fail(
          err, AP_INVALID,
          "program %td: instruction %" PRId64 " (%s) is in a bucket with the next, which "
          "is not a collective of the same kind, stream, group, dtype and reduction",
          program - plan->programs, i, ap_instruction_phrase(plan, program, &instructions[i]).text);
  for (int64_t i = 0, size; i < program->num_instructions; i += size) {
    size = ap_bucket_size(&instructions[i]);
    if (size == 1)
      continue;
    use *uses;
    AP_TRY_NEW(scratch, uses, 3 * size, err);
    if (members_collide(program, flat.offsets, &instructions[i], size, uses))
      return ap_fail(err, AP_INVALID,
                     "program %td: in the bucket of instructions %" PRId64 " to %" PRId64
                     ", one member writes bytes that another uses",
                     program - plan->programs, i, i + size - 1);
  }
  for (const ap_job *job = program->jobs; job < program->jobs + program->num_jobs; job++)
    if (is_inside_bucket(program, job->first) || is_inside_bucket(program, job->first + job->count))
      return ap_fail(err, AP_INVALID, "program %td: job %td starts or ends inside a bucket",
                     program - plan->programs, job - program->jobs);
  return AP_OK;
}
