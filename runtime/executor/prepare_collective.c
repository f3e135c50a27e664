/* A named collective as one transport call.
 *
 * The transport wants the members' pieces one after another, each dense. Where the larger block is
 * not already in that order, one strided copy packs or unpacks it. */
#include "runtime/executor/call.h"
#include "runtime/plan/query.h"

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

ap_status ap_prepare_named_collective(const ap_preparation *p) {
  const ap_type *from = ap_operand_type(p->plan, p->program, p->instruction, 0);
  const ap_type *to = ap_operand_type(p->plan, p->program, p->instruction, 1);
  ap_region source = ap_prepared_region(p, 0), target = ap_prepared_region(p, 1);
  char *scratch = ap_prepared_region(p, 2).data;
  const ap_grouped_step *found = ap_groupings_find(p->groupings, p->program, p->instruction);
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
  const ap_collective *segment = ap_arena_copy(p->arena, &call, 1, sizeof call);
  if (!segment)
    return ap_out_of_memory(p->err);
  AP_TRY(ap_add_call(p, (ap_call){.kind = AP_CALL_COLLECTIVE, .collective = {1, segment}}));
  return unpacks ? add_repacking(p, &arriving, 0, false, to->dtype, target.data, scratch) : AP_OK;
}
