#include <math.h>

#include "base/checked.h"
#include "passes/experts/experts.h"

/* A gather leaves a rank with room for all the rows of its group, so it suits only small ones. */
enum { MOST_GATHERING_RANKS = 8 };

static bool has_dims_of_ids(const ap_routing *r, const ap_type *type) {
  return type->rank >= r->ids.rank &&
         memcmp(type->shape, r->ids.shape, (size_t)r->ids.rank * sizeof *type->shape) == 0;
}

int ap_row_dims(const ap_routing *routing, const ap_type *type) {
  if (ap_type_elements(&routing->ids) == 0)
    return has_dims_of_ids(routing, type) ? routing->ids.rank : 0;
  int64_t rows = 1;
  for (int dim = 0; dim < type->rank; dim++) {
    rows *= type->shape[dim];
    if (rows == ap_type_elements(&routing->ids))
      return dim + 1;
  }
  return 0;
}

static ap_type with_room(const ap_routing *r, const ap_type *type, int64_t rows) {
  ap_type sorted = *type;
  sorted.layout = ap_layout_without(type->layout, ap_axes_set(r->blocks));
  for (int dim = 0; dim < ap_row_dims(r, type); dim++) {
    sorted.shape[dim] = 1;
    sorted.layout.dims[dim] = 0;
  }
  sorted.shape[0] = rows * ap_mesh_parts(type->layout.mesh, r->blocks);
  sorted.layout.dims[0] = r->blocks;
  return sorted;
}

ap_type ap_ragged_type(const ap_routing *routing, const ap_type *type) {
  return with_room(routing, type, routing->capacity);
}

static void lay_out(ap_builder *b, MlirValue value, const ap_layout *layout) {
  if (b->status == AP_OK)
    ap_builder_check(b, ap_set_layout(b->program, value, layout));
}

/* No rule places a routed op. */
static MlirValue build_as_given(ap_builder *b, const ap_request *request) {
  const ap_mesh *mesh = b->mesh;
  b->mesh = NULL;
  MlirValue result = ap_build(b, request);
  b->mesh = mesh;
  lay_out(b, result, &request->like->layout);
  return result;
}

MlirValue ap_build_in_round(ap_builder *b, const ap_routing *routing, ap_request request) {
  MlirValue operands[] = {routing->counts, request.operands[0],
                          request.operands[request.num_operands - 1]};
  request.operands = operands;
  request.num_operands++;
  request.attrs[0].name = "round";
  return build_as_given(b, &request);
}

static MlirValue with_cause(MlirValue result, const char *cause) {
  if (result.ptr)
    mlirOperationSetLocation(ap_producer_of(result),
                             ap_location_with_cause(mlirValueGetLocation(result), cause));
  return result;
}

/* A rank sends (p-1)/p of its rows by an all-to-all, and receives p-1 blocks by a gather. */
static bool should_exchange(ap_builder *b, const ap_routing *r, MlirValue rows) {
  const ap_type *type = ap_type_of(b, rows);
  ap_axis_set experts = ap_axes_set(r->experts);
  int64_t members = ap_mesh_parts(type->layout.mesh, r->experts);
  if (members == 1 || experts & ~ap_layout_split_axes(&r->ids.layout))
    return false;
  return members > MOST_GATHERING_RANKS ||
         (double)members * ap_gathered_bytes(b->program, rows, experts) >=
             (double)ap_type_block_bytes(type);
}

static int64_t choose_capacity(const ap_routing *r, const ap_type *stack, double shares) {
  double worst = (double)r->sent_rows * (double)ap_mesh_parts(stack->layout.mesh, r->experts);
  double even = worst * (double)ap_type_block_extent(stack, 0) / fmax((double)stack->shape[0], 1);
  return (int64_t)ceil(fmin(worst, fmax(shares * even, worst / AP_MAX_ROUNDS)));
}

ap_routing ap_build_routing(ap_builder *b, const ap_op *product, const ap_type *stack,
                            double capacity, bool is_reported) {
  MlirValue rows = ap_tensor_value(product, 0), ids = ap_tensor_value(product, 2);
  ap_routing r = {.ids = *ap_type_of(b, ids), .experts = stack->layout.dims[0]};
  const ap_mesh *mesh = r.ids.layout.mesh;
  ap_axis_set experts = ap_axes_set(r.experts);
  ap_axes others = ap_axes_of(ap_layout_split_axes(&r.ids.layout) & ~experts);
  r.blocks = ap_axes_join(others, r.experts);
  r.exchanges = should_exchange(b, &r, rows);
  if (!r.exchanges)
    r.ids.layout = ap_layout_without(r.ids.layout, experts);
  ids = ap_build_reshard(b, ids, &r.ids.layout, "the ids that choose experts");
  r.sent_rows = ap_max(ap_type_block_elements(&r.ids), 1);
  r.capacity = r.exchanges ? choose_capacity(&r, stack, capacity) : r.sent_rows;

  ap_axes senders = r.exchanges ? r.experts : 0;
  ap_type counts = {
      .dtype = AP_I64,
      .rank = 3,
      .shape = {ap_mesh_parts(mesh, others), ap_mesh_parts(mesh, senders), stack->shape[0]},
      .layout = {.mesh = mesh, .dims = {others, senders}}};
  ap_type order = with_room(&r, &r.ids, r.sent_rows);
  /* Each rank has -1 for the rows that another sorts. */
  ap_layout place = ap_layout_with_pending(r.ids.layout, r.exchanges ? 0 : experts, AP_MAX);
  MlirValue results[3];
  build_as_given(b, &(ap_request){"ap.route", AP_OPERANDS(ids),
                                  .attrs = {{"rows", .number = order.shape[0]},
                                            {"is_reported", .number = is_reported}},
                                  .like = &counts, .num_results = 3, .results = results});
  lay_out(b, r.order = results[1], &order.layout);
  lay_out(b, r.place = results[2], &place);
  counts.layout.dims[1] = 0;
  r.counts = ap_build_reshard(b, results[0], &counts.layout, "the count of each expert's rows");
  return r;
}

/* With the dims and the splits of the ids, and then those of one row. */
static ap_type sortable_type(const ap_routing *r, const ap_type *type) {
  ap_layout row = ap_layout_without(type->layout, ap_axes_set(r->blocks));
  ap_type sortable = r->ids;
  sortable.dtype = type->dtype;
  sortable.layout = ap_layout_with_pending(sortable.layout, row.pending, row.reduction);
  for (int dim = has_dims_of_ids(r, type) ? r->ids.rank : ap_row_dims(r, type);
       dim < type->rank && sortable.rank < AP_MAX_DIMS; dim++) {
    sortable.shape[sortable.rank] = type->shape[dim];
    sortable.layout.dims[sortable.rank++] = row.dims[dim];
  }
  return sortable;
}

MlirValue ap_build_dispatch(ap_builder *b, const ap_routing *r, MlirValue rows) {
  const ap_type *type = ap_type_of(b, rows);
  ap_type sortable = sortable_type(r, type), ragged = ap_ragged_type(r, type);
  ap_type sorted = with_room(r, &sortable, r->sent_rows), arrived = ap_ragged_type(r, &sortable);
  if (!r->exchanges)
    rows = ap_build_gathered(b, rows, ap_axes_set(r->experts));
  rows = ap_build_reshard(b, ap_build_reshape_like(b, rows, &sortable), &sortable.layout,
                          "the rows of experts");
  rows = ap_build_in_round(b, r,
                           (ap_request){"ap.sort_rows", AP_OPERANDS(rows, r->order),
                                        .attrs = {{.number = r->exchanges ? AP_SENT_ROWS : 0}},
                                        .like = &sorted});
  if (r->exchanges)
    rows = with_cause(
        ap_build_in_round(b, r, (ap_request){"ap.dispatch", AP_OPERANDS(rows), .like = &arrived}),
        "rows go to their experts");
  return ap_build_reshape_like(b, rows, &ragged);
}

MlirValue ap_build_unsort(ap_builder *b, MlirValue sorted, MlirValue place, const ap_type *like) {
  return build_as_given(b,
                        &(ap_request){"ap.unsort_rows", AP_OPERANDS(sorted, place), .like = like});
}

MlirValue ap_build_combine(ap_builder *b, const ap_routing *r, MlirValue ragged,
                           const ap_type *like) {
  ap_type rows = sortable_type(r, like), sorted = with_room(r, like, r->sent_rows);
  if (r->exchanges)
    ragged = with_cause(
        ap_build_in_round(b, r, (ap_request){"ap.combine", AP_OPERANDS(ragged), .like = &sorted}),
        "rows return from their experts");
  else
    rows.layout =
        ap_layout_with_pending(rows.layout, rows.layout.pending | ap_axes_set(r->experts), AP_SUM);
  return ap_build_unsort(b, ragged, r->place, &rows);
}
