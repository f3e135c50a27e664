/* An exchange as packing copies, one transport call, and unpacking copies.
 *
 * A piece that is a dense run of its block leaves or arrives in place. Other pieces, and further
 * addends, pass through the scratch space: those that leave come first, then those that arrive. If
 * both do not fit, everything arrives packed in the target, and moves to the scratch space once the
 * sends have left it. */
#include "base/checked.h"
#include "runtime/executor/call.h"
#include "runtime/plan/exchange.h"
#include "runtime/plan/query.h"

typedef struct piece_list {
  ap_arena *arena;
  AP_VEC(ap_piece) pieces;
} piece_list;

typedef struct exchange {
  const ap_preparation *p;
  const ap_type *from;
  ap_region source, target;
  char *scratch;
  piece_list sends, receives;
  AP_VEC(ap_message) messages;
} exchange;

static bool keep_piece(void *context, const ap_piece *piece) {
  piece_list *list = context;
  return AP_PUSH(list->arena, &list->pieces, *piece);
}

static int64_t bytes_of(const exchange *e, const ap_piece *piece) {
  return ap_box_elements(&piece->box) * ap_dtype_bytes(e->from->dtype);
}

static ap_status add_message(exchange *e, const ap_piece *piece, bool is_send, char *data) {
  AP_TRY_PUSH(e->p->arena, &e->messages, e->p->err,
              (ap_message){piece->peer, is_send, data, bytes_of(e, piece)});
  return AP_OK;
}

/* For two pieces of one block, which are equal or do not meet. */
static bool same_box(const ap_piece *a, const ap_piece *b) {
  ap_box shared = ap_box_intersect(&a->box, &b->box);
  return ap_box_elements(&shared) > 0;
}

static ap_status add_sends(exchange *e, int64_t *out_packed_bytes) {
  ap_dtype dtype = e->from->dtype;
  char *data = NULL;
  *out_packed_bytes = 0;
  for (int64_t i = 0; i < e->sends.pieces.count; i++) {
    const ap_piece *piece = &e->sends.pieces.items[i];
    if (i == 0 || !same_box(piece, piece - 1))
      data = ap_region_run(dtype, &e->source, &piece->box);
    if (!data) {
      data = e->scratch + *out_packed_bytes;
      *out_packed_bytes += bytes_of(e, piece);
      AP_TRY(ap_add_copy(
          e->p, ap_copy_between(dtype, &piece->box, &e->source, &(ap_region){data, piece->box})));
    }
    AP_TRY(add_message(e, piece, true, data));
  }
  return AP_OK;
}

/* Where a piece from another rank can arrive in the target as it is, or NULL. */
static char *final_place(const exchange *e, const ap_piece *piece, bool stages_all) {
  return stages_all || piece->addend > 0 ? NULL
                                         : ap_region_run(e->from->dtype, &e->target, &piece->box);
}

static int64_t count_staged_bytes(const exchange *e, bool stages_all) {
  int64_t bytes = 0;
  for (int64_t i = 0; i < e->receives.pieces.count; i++) {
    const ap_piece *piece = &e->receives.pieces.items[i];
    if (piece->peer != e->p->rank && !final_place(e, piece, stages_all))
      bytes += bytes_of(e, piece);
  }
  return bytes;
}

static ap_status add_receives(exchange *e, bool stages_all, char *stage) {
  for (int64_t i = 0; i < e->receives.pieces.count; i++) {
    const ap_piece *piece = &e->receives.pieces.items[i];
    if (piece->peer == e->p->rank)
      continue;
    char *place = final_place(e, piece, stages_all);
    AP_TRY(add_message(e, piece, false, place ? place : stage));
    if (!place)
      stage += bytes_of(e, piece);
  }
  return AP_OK;
}

static ap_status add_unpacking(const exchange *e, bool stages_all, char *stage) {
  for (int64_t i = 0; i < e->receives.pieces.count; i++) {
    const ap_piece *piece = &e->receives.pieces.items[i];
    ap_region origin = e->source;
    if (piece->peer != e->p->rank) {
      if (final_place(e, piece, stages_all))
        continue;
      origin = (ap_region){stage, piece->box};
      stage += bytes_of(e, piece);
    }
    ap_copy copy = ap_copy_between(e->from->dtype, &piece->box, &origin, &e->target);
    copy.reduces = piece->addend > 0;
    copy.reduction = e->from->layout.reduction;
    AP_TRY(ap_add_copy(e->p, copy));
  }
  return AP_OK;
}

static ap_status add_calls(exchange *e) {
  const ap_preparation *p = e->p;
  int64_t packed_bytes;
  AP_TRY(add_sends(e, &packed_bytes));
  int64_t stage_offset = ap_round_up(packed_bytes, AP_BUFFER_ALIGNMENT);
  int64_t staged_bytes = count_staged_bytes(e, false);
  bool is_tight = staged_bytes > 0 &&
                  stage_offset + staged_bytes > ap_operand(p->program, p->instruction, 2)->bytes;
  char *stage = is_tight || staged_bytes == 0 ? e->scratch : e->scratch + stage_offset;
  AP_TRY(add_receives(e, is_tight, is_tight ? e->target.data : stage));
  if (e->messages.count > 0)
    AP_TRY(ap_add_call(p, (ap_call){.kind = AP_CALL_EXCHANGE,
                                    .exchange = {e->messages.count, e->messages.items}}));
  if (is_tight) {
    ap_copy move = {.dtype = e->from->dtype, .source = e->target.data, .target = stage};
    ap_copy_add_dim(&move, count_staged_bytes(e, true) / ap_dtype_bytes(move.dtype), 1, 1);
    AP_TRY(ap_add_copy(p, move));
  }
  return add_unpacking(e, is_tight, stage);
}

ap_status ap_prepare_exchange(const ap_preparation *p) {
  ap_arena temporary = {0};
  const ap_type *to = ap_operand_type(p->plan, p->program, p->instruction, 1);
  exchange e = {.p = p,
                .from = ap_operand_type(p->plan, p->program, p->instruction, 0),
                .source = ap_prepared_region(p, 0),
                .target = ap_prepared_region(p, 1),
                .scratch = ap_prepared_region(p, 2).data,
                .sends = {.arena = &temporary},
                .receives = {.arena = &temporary}};
  bool listed = ap_exchange_sends(e.from, to, p->rank, keep_piece, &e.sends) &&
                ap_exchange_receives(e.from, to, p->rank, keep_piece, &e.receives);
  ap_status status = listed ? add_calls(&e) : ap_out_of_memory(p->err);
  ap_arena_release(&temporary);
  return status;
}
