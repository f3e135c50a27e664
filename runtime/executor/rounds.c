#include "runtime/executor/rounds.h"

#include "runtime/executor/executor.h"

typedef struct ap_counts {
  int64_t senders, experts, members, own; /* `own` is this rank's index among the members */
  int64_t own_sent, most_sent, most_served;
  int64_t at[]; /* by sender and expert */
} ap_counts;

static int64_t rows_of_expert(const ap_counts *counts, int64_t expert) {
  int64_t rows = 0;
  for (int64_t sender = 0; sender < counts->senders; sender++)
    rows += counts->at[sender * counts->experts + expert];
  return rows;
}

/* A step that has been given up, or the side of a choice that is not taken, leaves any bytes for
 * counts. All members see the same ones, so all take them for no rows. */
static void discard_if_impossible(ap_counts *counts) {
  int64_t total = 0, size = counts->senders * counts->experts;
  for (int64_t i = 0; i < size; total += counts->at[i++])
    if (counts->at[i] < 0 || counts->at[i] > AP_MAX_ELEMENTS - total) {
      memset(counts->at, 0, (size_t)size * sizeof *counts->at);
      return;
    }
}

static void summarize(ap_counts *counts) {
  counts->most_sent = counts->most_served = 0;
  for (int64_t sender = 0; sender < counts->senders; sender++) {
    int64_t sent = 0;
    for (int64_t expert = 0; expert < counts->experts; expert++)
      sent += counts->at[sender * counts->experts + expert];
    counts->most_sent = ap_max(counts->most_sent, sent);
    counts->own_sent = sender == counts->own % counts->senders ? sent : counts->own_sent;
  }
  for (int64_t member = 0; member < counts->members; member++) {
    ap_range experts = ap_cut_range(counts->experts, counts->members, member);
    int64_t served = 0;
    for (int64_t i = 0; i < experts.extent; i++)
      served += rows_of_expert(counts, experts.offset + i);
    counts->most_served = ap_max(counts->most_served, served);
  }
}

/* Waiting cannot deadlock: the plan was checked as if each collective blocked. */
static ap_status find_counts(ap_executor *e, const ap_instruction *round, const void *address,
                             ap_error *err, const ap_counts **out_counts) {
  const ap_type *type = ap_operand_type(e->plan, e->program, round, 0);
  const ap_mesh *mesh = type->layout.mesh;
  int64_t bytes = ap_type_block_bytes(type);
  uintptr_t key[] = {(uintptr_t)address, (uintptr_t)type, round->cuts->axes};
  bool is_new;
  ap_counts *counts = ap_map_insert(&e->round.known, &e->call_arena, key, sizeof key,
                                    sizeof *counts + (size_t)bytes, &is_new);
  if (!counts)
    return ap_out_of_memory(err);
  *out_counts = counts;
  if (!is_new && !round->reads_counts)
    return AP_OK;
  counts->senders = type->shape[1];
  counts->experts = type->shape[2];
  counts->members = ap_mesh_parts(mesh, round->cuts->axes);
  counts->own = ap_mesh_index(mesh, ap_mesh_position(mesh, e->rank), round->cuts->axes);
  AP_TRY(e->endpoint->table->drain(e->endpoint, err));
  AP_TRY(bytes > 0 ? e->device->table->read(e->device, counts->at, address, bytes, err) : AP_OK);
  discard_if_impossible(counts);
  summarize(counts);
  return AP_OK;
}

/* The part of `rows`, places in a rank's line of rows, that is in the round. */
static ap_range in_round(const ap_instruction *round, ap_range rows) {
  int64_t capacity = round->numbers.items[AP_ROUND_CAPACITY];
  int64_t start = round->numbers.items[AP_ROUND_INDEX] * capacity;
  int64_t first = ap_max(rows.offset, start);
  return (ap_range){first, ap_max(ap_min(rows.offset + rows.extent, start + capacity) - first, 0)};
}

ap_status ap_start_round(ap_executor *e, const ap_instruction *round, const void *address,
                         int64_t *tally, ap_error *err) {
  ap_running_round *r = &e->round;
  AP_TRY(find_counts(e, round, address, err, &r->counts));
  ap_range experts = ap_round_experts(e->plan, round, e->rank);
  r->instruction = round;
  r->rows = r->expert_rows.count = 0;
  for (int64_t i = 0, place = 0; i < experts.extent; i++) {
    ap_range rows = {place, rows_of_expert(r->counts, experts.offset + i)};
    AP_TRY_PUSH(&e->call_arena, &r->expert_rows, err, in_round(round, rows).extent);
    r->rows += r->expert_rows.items[i];
    place += rows.extent;
    if (tally)
      tally[i] += rows.extent;
  }
  if (round->numbers.items[AP_ROUND_INDEX] == AP_SENT_ROWS)
    r->rows = ap_min(r->counts->own_sent, round->numbers.items[AP_ROUND_CAPACITY]);
  return AP_OK;
}

typedef struct trip {
  ap_executor *executor;
  const ap_instruction *exchange;
  char *sorted, *ragged;
  const ap_type *type;
  int64_t row_bytes;
} trip;

static ap_status add_message(const trip *t, int64_t member, bool is_send, char *data, int64_t rows,
                             ap_error *err) {
  ap_executor *e = t->executor;
  const ap_mesh *mesh = t->type->layout.mesh;
  int64_t peer = ap_mesh_rank(mesh, ap_mesh_move(mesh, ap_mesh_position(mesh, e->rank),
                                                 e->round.instruction->cuts->axes, member));
  AP_TRY_PUSH(&e->call_arena, &e->round.messages, err,
              (ap_message){peer, is_send, data, rows * t->row_bytes});
  e->counted.received_bytes += is_send ? 0 : rows * t->row_bytes;
  return AP_OK;
}

static ap_status copy_own(const trip *t, char *sorted, char *ragged, int64_t rows, ap_error *err) {
  bool returns = t->exchange->returns;
  ap_copy copy = {.dtype = t->type->dtype,
                  .source = returns ? ragged : sorted,
                  .target = returns ? sorted : ragged};
  ap_copy_add_dim(&copy, rows * t->row_bytes / ap_dtype_bytes(copy.dtype), 1, 1);
  return t->executor->device->table->copy(t->executor->device, t->exchange->stream, &copy, err);
}

/* Moves what this rank has to do with among the rows of a member's experts. `*sent` counts its own
 * rows for the experts so far. Each run of rows goes straight to its place. */
static ap_status visit_member(const trip *t, int64_t member, int64_t *sent, ap_error *err) {
  const ap_instruction *round = t->executor->round.instruction;
  const ap_counts *counts = t->executor->round.counts;
  ap_range experts = ap_cut_range(counts->experts, counts->members, member), rows = {0};
  int64_t start = in_round(round, rows).offset;
  for (int64_t expert = experts.offset; expert < experts.offset + experts.extent; expert++) {
    for (int64_t sender = 0; sender < counts->senders; sender++) {
      rows = (ap_range){rows.offset + rows.extent, counts->at[sender * counts->experts + expert]};
      ap_range run = in_round(round, rows);
      bool sends = sender == counts->own, serves = member == counts->own;
      if (run.extent == 0 || !(sends || serves))
        continue;
      char *sorted = t->sorted + (sends ? *sent + run.offset - rows.offset : 0) * t->row_bytes;
      char *ragged = t->ragged + (run.offset - start) * t->row_bytes;
      AP_TRY(sends && serves
                 ? copy_own(t, sorted, ragged, run.extent, err)
                 : add_message(t, sends ? member : sender, sends != t->exchange->returns,
                               sends ? sorted : ragged, run.extent, err));
    }
    *sent += counts->at[counts->own * counts->experts + expert];
  }
  return AP_OK;
}

ap_status ap_exchange_rows(ap_executor *e, const ap_instruction *exchange, void *const *buffers,
                           ap_error *err) {
  ap_running_round *r = &e->round;
  const ap_type *type = ap_operand_type(e->plan, e->program, exchange, exchange->returns);
  trip t = {.executor = e,
            .exchange = exchange,
            .sorted = buffers[exchange->returns],
            .ragged = buffers[!exchange->returns],
            .type = type,
            .row_bytes = ap_row_bytes(type, e->rank)};
  if (in_round(r->instruction, (ap_range){0, r->counts->most_served}).extent == 0 ||
      r->counts->most_sent > ap_type_block_extent(type, 0) || t.row_bytes == 0)
    return AP_OK;
  r->messages.count = 0;
  for (int64_t member = 0, sent = 0; member < r->counts->members; member++)
    AP_TRY(visit_member(&t, member, &sent, err));
  if (r->messages.count == 0)
    return AP_OK;
  e->counted.collectives[AP_STEP_ALL_TO_ALL]++;
  return e->endpoint->table->exchange(e->endpoint, exchange->stream, r->messages.count,
                                      r->messages.items, err);
}
