/* A named collective as one transport call.
 *
 * The transport wants the members' pieces one after another, each dense. Where the larger block is
 * not already in that order, one strided copy packs or unpacks it. If each of its
 * rows is, and they are long, the CPU makes each a segment instead and copies nothing. */
#include "runtime/executor/call.h"
#include "runtime/plan/query.h"

/* A member's piece of a row. Below this, a segment costs more than the copy that it saves. */
enum { SHORTEST_SEGMENT_BYTES = 32 << 10 };

/* A block seen as the group's axes followed by the dims of one member's piece. */
typedef struct view {
  int rank;
  struct {
    int64_t extent, stride;
  } dims[AP_MAX_AXES + AP_MAX_DIMS];
  int64_t piece_elements;
} view;

/* `fine` is the layout that the group's axes split. */
static view view_by_member(const ap_box *block, const ap_layout *fine, ap_axes group) {
  int num_axes = ap_axes_count(group);
  view v = {.rank = num_axes + block->rank, .piece_elements = 1};
  int64_t strides[AP_MAX_DIMS] = {0}, axis_strides[AP_MAX_AXES] = {0};
  ap_box_strides(block, strides);
  for (int dim = 0; dim < block->rank; dim++) {
    ap_axes axes = ap_axes_filter(fine->dims[dim], ap_axes_set(group));
    int64_t extent = block->dims[dim].extent / ap_mesh_parts(fine->mesh, axes);
    v.dims[num_axes + dim].extent = extent;
    v.dims[num_axes + dim].stride = strides[dim];
    v.piece_elements *= extent;
    for (; axes; axes = ap_axes_drop(axes, 1))
      axis_strides[ap_axes_at(axes, 0)] =
          strides[dim] * extent * ap_mesh_parts(fine->mesh, ap_axes_drop(axes, 1));
  }
  for (int i = 0; i < num_axes; i++) {
    v.dims[i].extent = fine->mesh->shape[ap_axes_at(group, i)];
    v.dims[i].stride = axis_strides[ap_axes_at(group, i)];
  }
  return v;
}

/* The stride of a dim once the view is packed. */
static int64_t packed_stride(const view *v, int dim) {
  int64_t stride = 1;
  while (++dim < v->rank)
    stride *= v->dims[dim].extent;
  return stride;
}

static bool is_packed(const view *v) {
  for (int dim = 0; dim < v->rank; dim++)
    if (v->dims[dim].extent > 1 && v->dims[dim].stride != packed_stride(v, dim))
      return false;
  return true;
}

/* Copies the dims from `first` on. The outermost becomes a loop if one copy cannot hold them. */
static ap_status add_repacking(const ap_preparation *p, const view *v, int first, bool packs,
                               ap_dtype dtype, char *block, char *packed) {
  ap_copy copy = {
      .dtype = dtype, .source = packs ? block : packed, .target = packs ? packed : block};
  bool fits = true;
  for (int dim = first; fits && dim < v->rank; dim++) {
    int64_t loose = v->dims[dim].stride, tight = packed_stride(v, dim);
    fits =
        ap_copy_add_dim(&copy, v->dims[dim].extent, packs ? loose : tight, packs ? tight : loose);
  }
  if (fits)
    return ap_add_copy(p, copy);
  int64_t item = ap_dtype_bytes(dtype);
  for (int64_t i = 0; i < v->dims[first].extent; i++)
    AP_TRY(add_repacking(p, v, first + 1, packs, dtype, block + i * v->dims[first].stride * item,
                         packed + i * packed_stride(v, first) * item));
  return AP_OK;
}

/* `call` is that of the whole block, and becomes one segment for each of its rows. */
static ap_status add_segments(const ap_preparation *p, ap_collective call, int64_t rows) {
  ap_collective *segments;
  AP_TRY_NEW(p->arena, segments, rows, p->err);
  const ap_grouping *grouping = &p->groupings->list.items[call.grouping];
  call.count /= rows;
  int64_t piece = call.count * ap_dtype_bytes(call.dtype);
  int64_t row = piece * ap_mesh_parts(grouping->mesh, grouping->axes);
  bool gathers = call.kind == AP_STEP_ALL_GATHER;
  segments[0] = call;
  for (int64_t i = 1; i < rows; i++) {
    call.source = (const char *)call.source + (gathers ? piece : row);
    call.target = (char *)call.target + (gathers ? row : piece);
    segments[i] = call;
  }
  return ap_add_call(p, (ap_call){.kind = AP_CALL_COLLECTIVE, .collective = {rows, segments}});
}

/* How many segments the larger block of a gather or scatter can travel in as it lies, or else 0.
 * Its rows are the dims before the first that the group splits. */
static int64_t count_rows(const ap_preparation *p, const ap_box *block, const ap_type *fine,
                          ap_axes group) {
  view row = view_by_member(block, &fine->layout, group);
  int64_t rows = 1;
  for (int dim = 0; dim < block->rank; dim++) {
    if (ap_axes_filter(fine->layout.dims[dim], ap_axes_set(group)))
      break;
    rows *= block->dims[dim].extent;
    row.dims[ap_axes_count(group) + dim].extent = 1;
  }
  bool is_long = row.piece_elements / rows * ap_dtype_bytes(fine->dtype) >= SHORTEST_SEGMENT_BYTES;
  return p->plan->target == AP_TARGET_CPU && is_long && is_packed(&row) ? rows : 0;
}

ap_status ap_prepare_named_collective(const ap_preparation *p) {
  const ap_type *from = ap_operand_type(p->plan, p->program, p->instruction, 0);
  const ap_type *to = ap_operand_type(p->plan, p->program, p->instruction, 1);
  ap_region source = ap_prepared_region(p, 0), target = ap_prepared_region(p, 1);
  char *scratch = ap_prepared_region(p, 2).data;
  const ap_grouped_step *found = ap_groupings_find(p->grouped_steps, p->program, p->instruction);
  ap_step_kind kind = found->step.kind;
  ap_collective call = {.kind = kind,
                        .grouping = found->grouping,
                        .dtype = to->dtype,
                        .reduction = from->layout.reduction,
                        .count = ap_box_elements(&target.box),
                        .root = found->step.root,
                        .source = ap_box_elements(&source.box) > 0 ? source.data : NULL,
                        .target = target.data};
  if (call.count == 0)
    return AP_OK;

  view arriving = {0};
  if (kind == AP_STEP_ALL_GATHER || kind == AP_STEP_ALL_TO_ALL) {
    arriving = view_by_member(&target.box, &from->layout, found->step.group);
    call.count = arriving.piece_elements;
  }
  int64_t rows = kind == AP_STEP_ALL_GATHER ? count_rows(p, &target.box, from, found->step.group)
                 : kind == AP_STEP_REDUCE_SCATTER
                     ? count_rows(p, &source.box, to, found->step.group)
                     : 0;
  if (rows > 0)
    return add_segments(p, call, rows);
  bool unpacks = !is_packed(&arriving);
  if (unpacks)
    call.target = scratch;
  if (kind == AP_STEP_REDUCE_SCATTER || kind == AP_STEP_ALL_TO_ALL) {
    view leaving = view_by_member(&source.box, &to->layout, found->step.group);
    if (!is_packed(&leaving)) {
      char *packed = unpacks ? target.data : scratch;
      AP_TRY(add_repacking(p, &leaving, 0, true, to->dtype, source.data, packed));
      call.source = packed;
    }
  }
  AP_TRY(add_segments(p, call, 1));
  return unpacks ? add_repacking(p, &arriving, 0, false, to->dtype, target.data, scratch) : AP_OK;
}
