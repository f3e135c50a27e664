/* Holds the ragged instructions to their rounds, so that no counts can take one outside its buffers
 * and the ranks of a group derive the same messages from them. */
#include <inttypes.h>
#include <stdlib.h>

#include "runtime/plan/calls.h"
#include "runtime/plan/check.h"
#include "runtime/plan/rounds.h"

enum { MOST_COUNTS = 1 << 28, MOST_ROUNDS = 1 << 14 };

#define REQUIRE(holds, ...)                                                                        \
  do {                                                                                             \
    if (!(holds))                                                                                  \
      return ap_fail(err, AP_INVALID, __VA_ARGS__);                                                \
  } while (0)

typedef struct checker {
  const ap_plan *plan;
  const ap_plan_program *program;
  const ap_instruction *round;
  const ap_type *counts;
} checker;

/* NULL unless the operand is a tensor with rows, on the round's mesh. */
static const ap_type *rows_at(const checker *c, const ap_instruction *instruction, int operand) {
  if (operand >= instruction->num_buffers || ap_operand(c->program, instruction, operand)->type < 0)
    return NULL;
  const ap_type *type = ap_operand_type(c->plan, c->program, instruction, operand);
  return type->rank > 0 && type->layout.mesh == &c->plan->meshes[c->round->mesh] ? type : NULL;
}

static bool has_room(const ap_type *type, int64_t rows) {
  return type->shape[0] % ap_mesh_parts(type->layout.mesh, type->layout.dims[0]) == 0 &&
         ap_type_block_extent(type, 0) >= rows;
}

static ap_status check_round(checker *c, const ap_instruction *round, ap_error *err) {
  const int64_t *numbers = round->numbers.items;
  c->round = round;
  const ap_type *counts = c->counts = rows_at(c, round, 0);
  REQUIRE(round->num_buffers == 1 && round->num_read == 1 && round->num_cuts == 1 &&
              round->cuts->size >= 0 && round->numbers.count == AP_ROUND_NUMBERS && round->name &&
              counts,
          "a round reads counts, and has a cut of the experts and %d numbers", AP_ROUND_NUMBERS);
  REQUIRE(numbers[AP_ROUND_INDEX] >= AP_SENT_ROWS && numbers[AP_ROUND_INDEX] < MOST_ROUNDS &&
              numbers[AP_ROUND_CAPACITY] >= 0 && numbers[AP_ROUND_CAPACITY] <= AP_MAX_ELEMENTS &&
              numbers[AP_ROUND_ROUTED] >= 0 && numbers[AP_ROUND_ROUTED] <= AP_MAX_ELEMENTS,
          "the numbers of a round are out of range");
  const ap_layout *layout = &counts->layout;
  int64_t members = ap_mesh_parts(layout->mesh, round->cuts->axes);
  REQUIRE(counts->dtype == AP_I64 && counts->rank == 3 && counts->shape[2] == round->cuts->size &&
              counts->shape[0] == ap_mesh_parts(layout->mesh, layout->dims[0]) &&
              (counts->shape[1] == members || counts->shape[1] == 1) &&
              ap_type_block_elements(counts) <= MOST_COUNTS,
          "a round needs one i64 count for each sender and expert, not %s",
          ap_shape_phrase(counts).text);
  REQUIRE(!layout->dims[1] && !layout->dims[2] && !layout->pending &&
              !(ap_axes_set(layout->dims[0]) & ap_axes_set(round->cuts->axes)),
          "the ranks of a round need the same counts, not %s", ap_layout_phrase(counts).text);
  return AP_OK;
}

static ap_status check_exchange(const checker *c, const ap_instruction *exchange, ap_error *err) {
  const ap_type *sorted = rows_at(c, exchange, exchange->returns);
  const ap_type *ragged = rows_at(c, exchange, !exchange->returns);
  REQUIRE(exchange->num_buffers == 2 && exchange->num_read == 1 && sorted && ragged &&
              !exchange->joins_next,
          "a dispatch or a combine goes alone, from one tensor of rows to another");
  ap_axes group = c->round->cuts->axes;
  REQUIRE(c->round->numbers.items[AP_ROUND_INDEX] >= 0 &&
              c->counts->shape[1] == ap_mesh_parts(sorted->layout.mesh, group),
          "a dispatch or a combine needs a round with the counts of all senders");
  ap_type like = *sorted;
  like.shape[0] = ragged->shape[0];
  REQUIRE(ap_type_equal(&like, ragged) && has_room(sorted, 0) &&
              !(ap_axes_set(group) & ~ap_axes_set(sorted->layout.dims[0])),
          "a dispatch or a combine cannot move rows between %s %s and %s %s",
          ap_shape_phrase(sorted).text, ap_layout_phrase(sorted).text, ap_shape_phrase(ragged).text,
          ap_layout_phrase(ragged).text);
  REQUIRE(has_room(ragged, c->round->numbers.items[AP_ROUND_CAPACITY]),
          "%s has no room for the rows of its round", ap_shape_phrase(ragged).text);
  REQUIRE(
      !ap_buffers_overlap(ap_operand(c->program, exchange, 0), ap_operand(c->program, exchange, 1)),
      "the buffers of a dispatch or a combine overlap");
  return AP_OK;
}

/* ap_read_call() has seen that dims with the same letter agree. */
static ap_status check_product(const checker *c, const ap_instruction *product, ap_error *err) {
  REQUIRE(product->is_ragged && strcmp(product->name, AP_RAGGED_MATMUL) == 0 &&
              product->num_buffers == 3 && product->num_read == 2 && rows_at(c, product, 0) &&
              rows_at(c, product, 1) && rows_at(c, product, 2) &&
              c->round->numbers.items[AP_ROUND_INDEX] >= 0,
          "only a " AP_RAGGED_MATMUL " of three tensors is called in a round");
  ap_library_call call;
  AP_TRY(ap_read_call(c->plan, c->program, product, ap_mesh_rank(c->counts->layout.mesh, 0), err,
                      &call));
  int stack = call.tensors[2].letters[0] == 'e' ? 2 : 1;
  const ap_type *matrices = rows_at(c, product, stack);
  ap_dtype dtype = call.tensors[0].dtype;
  REQUIRE(strcmp(call.tensors[stack].letters, "emn") == 0 &&
              matrices->shape[0] == c->round->cuts->size &&
              matrices->layout.dims[0] == c->round->cuts->axes && ap_dtype_is_float(dtype) &&
              matrices->dtype == (stack == 2 ? AP_F32 : dtype),
          "its stack is not that of its round's experts");
  char widths[] = {0, 0, 0};
  for (int i = 0; i < 2; i++) {
    int operand = i * (3 - stack);
    const ap_type *rows = rows_at(c, product, operand);
    const ap_strided *letters = &call.tensors[operand];
    REQUIRE(rows->rank >= 2 && rows->dtype == dtype && letters->letters[0] == 'r' &&
                has_room(rows, c->round->numbers.items[AP_ROUND_CAPACITY]),
            "%s has no room for the rows of its round", ap_shape_phrase(rows).text);
    for (int dim = 1; dim < rows->rank - 1; dim++)
      REQUIRE(rows->shape[dim] == 1 && !rows->layout.dims[dim], "its rows have more than a width");
    widths[i] = letters->letters[rows->rank - 1];
  }
  REQUIRE(strcmp(widths, "mn") == 0 || (stack == 1 && strcmp(widths, "nm") == 0),
          "its rows do not fit its matrices");
  return AP_OK;
}

static ap_status check_instruction(checker *c, const ap_instruction *instruction, ap_error *err) {
  if (instruction->opcode == AP_OP_ROUND)
    return check_round(c, instruction, err);
  bool is_product =
      instruction->opcode == AP_OP_CALL && strcmp(instruction->name, AP_RAGGED_MATMUL) == 0;
  bool needs_round = instruction->is_ragged || is_product;
  for (int i = 0; i < instruction->num_cuts; i++)
    REQUIRE(instruction->cuts[i].size != AP_RAGGED_CUT || instruction->is_ragged,
            "it has a ragged cut, but is in no round");
  if (!needs_round)
    return AP_OK;
  REQUIRE(c->round, "it is ragged, but follows no round in its job");
  if (instruction->opcode == AP_OP_COLLECTIVE)
    return check_exchange(c, instruction, err);
  return instruction->opcode == AP_OP_CALL ? check_product(c, instruction, err) : AP_OK;
}

ap_status ap_check_rounds(const ap_plan *plan, const ap_plan_program *program,
                          const bool *starts_job, ap_error *err) {
  checker c = {.plan = plan, .program = program};
  for (int64_t i = 0; i < program->num_instructions; i++) {
    c.round = starts_job[i] ? NULL : c.round;
    ap_status status = check_instruction(&c, &program->instructions[i], err);
    if (status != AP_OK) {
      ap_error_prefix(err, "instruction %" PRId64, i);
      return status;
    }
  }
  return AP_OK;
}
