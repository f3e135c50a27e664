#include "runtime/plan/exchange.h"

#include "base/checked.h"

typedef struct sides {
  const ap_type *from, *to;
  const ap_mesh *source, *target;
  ap_axes reduced;
  ap_axes holders, copies; /* the source's and the target's copy axes that data may cross */
  int64_t num_holders, num_copies;
  ap_axes identity; /* of the source's mesh: ranks that agree on these hold the same values */
  bool may_overlap;
} sides;

static sides describe(const ap_type *from, const ap_type *to) {
  sides s = {.from = from, .to = to, .source = from->layout.mesh, .target = to->layout.mesh};
  ap_axis_set holders = ap_layout_copy_axes(&from->layout);
  ap_axis_set copies = ap_layout_copy_axes(&to->layout);
  ap_axis_set shared = s.source == s.target ? holders & copies : 0;
  s.reduced = ap_axes_of(from->layout.pending & ~to->layout.pending);
  s.holders = ap_axes_of(holders & ~shared);
  s.copies = ap_axes_of(copies & ~shared);
  s.num_holders = ap_mesh_parts(s.source, s.holders);
  s.num_copies = ap_mesh_parts(s.target, s.copies);
  s.identity = ap_axes_of(ap_layout_split_axes(&from->layout) | from->layout.pending);
  s.may_overlap = s.source->lowest_rank <= s.target->highest_rank &&
                  s.target->lowest_rank <= s.source->highest_rank;
  return s;
}

/* The blocks of a type that meet a box that is not empty, numbered row-major. */
typedef struct grid {
  const ap_type *type;
  int rank;
  int64_t count;
  ap_range indices[AP_MAX_DIMS];
} grid;

static grid blocks_meeting(const ap_type *type, const ap_box *box) {
  grid g = {.type = type, .rank = type->rank, .count = 1};
  for (int dim = 0; dim < g.rank; dim++) {
    int64_t block = ap_type_block_extent(type, dim), first = box->dims[dim].offset / block;
    int64_t end = ap_ceil_div(box->dims[dim].offset + box->dims[dim].extent, block);
    g.indices[dim] = (ap_range){first, end - first};
    g.count *= end - first;
  }
  return g;
}

/* Moves `position` along the splitting axes to block `number`. */
static int64_t move_to_block(const grid *g, int64_t position, int64_t number) {
  const ap_layout *layout = &g->type->layout;
  int64_t stride = g->count;
  for (int dim = 0; dim < g->rank; dim++) {
    ap_range indices = g->indices[dim];
    stride /= indices.extent;
    position = ap_mesh_move(layout->mesh, position, layout->dims[dim],
                            indices.offset + number / stride % indices.extent);
  }
  return position;
}

/* The place of `rank` among all that need part of a source block, by block and then by copy; -1 if
 * it needs none. */
static int64_t place_of(const sides *s, const grid *needing, int64_t rank) {
  int64_t position = ap_mesh_position(s->target, rank), number = 0;
  if (position < 0)
    return -1;
  for (int dim = 0; dim < needing->rank; dim++) {
    ap_range indices = needing->indices[dim];
    int64_t index = ap_mesh_index(s->target, position, s->to->layout.dims[dim]) - indices.offset;
    if (index < 0 || index >= indices.extent)
      return -1;
    number = number * indices.extent + index;
  }
  return number * s->num_copies + ap_mesh_index(s->target, position, s->copies);
}

static bool holds_same(const sides *s, int64_t holder_position, int64_t rank) {
  int64_t position = ap_mesh_position(s->source, rank);
  return position >= 0 && ap_mesh_index(s->source, position, s->identity) ==
                              ap_mesh_index(s->source, holder_position, s->identity);
}

static int64_t holder_rank(const sides *s, int64_t position, int64_t index) {
  return ap_mesh_rank(s->source, ap_mesh_move(s->source, position, s->holders, index));
}

static int64_t sender_to(const sides *s, int64_t holder_position, const grid *needing,
                         int64_t receiver) {
  if (holds_same(s, holder_position, receiver))
    return receiver;
  int64_t place = place_of(s, needing, receiver), turn = place;
  for (int64_t i = 0; s->may_overlap && i < s->num_holders; i++) {
    int64_t skipped = place_of(s, needing, holder_rank(s, holder_position, i));
    turn -= skipped >= 0 && skipped < place;
  }
  return holder_rank(s, holder_position, turn % s->num_holders);
}

bool ap_exchange_sends(const ap_type *from, const ap_type *to, int64_t rank,
                       ap_piece_visitor *visit, void *context) {
  ap_box held, wanted;
  if (!ap_type_block(from, rank, &held) || ap_box_elements(&held) == 0)
    return true;
  sides s = describe(from, to);
  grid needing = blocks_meeting(to, &held);
  int64_t own = ap_mesh_position(s.source, rank), start = s.source == s.target ? own : 0;
  int64_t own_turn = ap_mesh_index(s.source, own, s.holders), turn = 0;
  /* Where no receiver can be a holder, a place is a turn, and only the rank's own are walked. */
  int64_t first = s.may_overlap ? 0 : own_turn, stride = s.may_overlap ? 1 : s.num_holders;
  for (int64_t place = first; place < needing.count * s.num_copies; place += stride) {
    int64_t position = move_to_block(&needing, start, place / s.num_copies);
    position = ap_mesh_move(s.target, position, s.copies, place % s.num_copies);
    ap_piece piece = {.peer = ap_mesh_rank(s.target, position)};
    if (s.may_overlap && (holds_same(&s, own, piece.peer) || turn++ % s.num_holders != own_turn))
      continue;
    ap_type_block(to, piece.peer, &wanted);
    piece.box = ap_box_intersect(&held, &wanted);
    if (!visit(context, &piece))
      return false;
  }
  return true;
}

bool ap_exchange_receives(const ap_type *from, const ap_type *to, int64_t rank,
                          ap_piece_visitor *visit, void *context) {
  ap_box held, wanted;
  if (!ap_type_block(to, rank, &wanted) || ap_box_elements(&wanted) == 0)
    return true;
  sides s = describe(from, to);
  grid sources = blocks_meeting(from, &wanted);
  int64_t start = s.source == s.target ? ap_mesh_position(s.source, rank) : 0;
  int64_t num_addends = ap_mesh_parts(s.source, s.reduced);
  for (int64_t number = 0; number < sources.count; number++) {
    int64_t position = move_to_block(&sources, start, number);
    ap_type_block(from, ap_mesh_rank(s.source, position), &held);
    grid needing = blocks_meeting(to, &held);
    ap_piece piece = {.box = ap_box_intersect(&held, &wanted)};
    for (; piece.addend < num_addends; piece.addend++) {
      position = ap_mesh_move(s.source, position, s.reduced, piece.addend);
      piece.peer = sender_to(&s, position, &needing, rank);
      if (!visit(context, &piece))
        return false;
    }
  }
  return true;
}
