#include "base/layout.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/checked.h"
#include "base/unicode.h"

_Static_assert(sizeof(ap_layout) == sizeof(void *) + (AP_MAX_DIMS + 2) * sizeof(uint32_t),
               "a layout is compared as bytes");

int64_t ap_dtype_bytes(ap_dtype dtype) {
  static const int64_t bytes[] = {[AP_F32] = 4, [AP_BF16] = 2, [AP_I64] = 8, [AP_I1] = 1};
  return bytes[dtype];
}

const char *ap_dtype_name(ap_dtype dtype) {
  static const char *const names[] = {
      [AP_F32] = "f32", [AP_BF16] = "bf16", [AP_I64] = "i64", [AP_I1] = "i1"};
  return names[dtype];
}

const char *ap_reduction_name(ap_reduction reduction) {
  static const char *const names[] = {[AP_SUM] = "sum", [AP_MAX] = "max", [AP_MIN] = "min"};
  return names[reduction];
}

bool ap_layout_equal(const ap_layout *a, const ap_layout *b) {
  return memcmp(a, b, sizeof *a) == 0;
}

ap_axis_set ap_layout_split_axes(const ap_layout *layout) {
  ap_axis_set split = 0;
  for (int dim = 0; dim < AP_MAX_DIMS; dim++)
    if (layout->dims[dim])
      split |= ap_axes_set(layout->dims[dim]);
  return split;
}

ap_axis_set ap_layout_copy_axes(const ap_layout *layout) {
  return ((1U << layout->mesh->num_axes) - 1) & ~ap_layout_split_axes(layout) & ~layout->pending;
}

ap_layout ap_layout_without(ap_layout layout, ap_axis_set axes) {
  for (int dim = 0; dim < AP_MAX_DIMS; dim++)
    layout.dims[dim] = ap_axes_filter(layout.dims[dim], ~axes);
  return ap_layout_with_pending(layout, layout.pending & ~axes, layout.reduction);
}

ap_layout ap_layout_with_pending(ap_layout layout, ap_axis_set pending, ap_reduction reduction) {
  layout.pending = pending;
  layout.reduction = pending ? reduction : AP_SUM;
  return layout;
}

static ap_status check_layout(const ap_type *type, ap_error *err) {
  const ap_layout *layout = &type->layout;
  const ap_mesh *mesh = layout->mesh;
  if (layout->pending >> mesh->num_axes || (unsigned)layout->reduction > AP_MIN)
    return ap_fail(err, AP_INVALID, "the layout's pending reduction does not fit its mesh");
  if (layout->pending && layout->reduction == AP_SUM && type->dtype == AP_I1)
    return ap_fail(err, AP_INVALID, "an i1 tensor cannot be a pending sum; use max or min");
  ap_axis_set used = layout->pending;
  for (int dim = 0; dim < AP_MAX_DIMS; dim++)
    for (ap_axes axes = layout->dims[dim]; axes; axes >>= 4) {
      int axis = ap_axes_at(axes, 0);
      if (dim >= type->rank || axis < 0 || axis >= mesh->num_axes)
        return ap_fail(err, AP_INVALID, "the layout's dim %d does not fit its mesh", dim);
      if (used >> axis & 1)
        return ap_fail(err, AP_INVALID, "the layout uses axis '%s' twice", mesh->axis_names[axis]);
      used |= 1U << axis;
    }
  return AP_OK;
}

ap_status ap_type_check(const ap_type *type, ap_error *err) {
  if ((unsigned)type->dtype > AP_I1)
    return ap_fail(err, AP_INVALID, "the element type must be f32, bf16, i64 or i1");
  if (type->rank < 0 || type->rank > AP_MAX_DIMS)
    return ap_fail(err, AP_INVALID, "a tensor of %d dims is over the limit of %d", type->rank,
                   AP_MAX_DIMS);
  int64_t elements = 1;
  for (int dim = 0; dim < type->rank; dim++) {
    if (type->shape[dim] < 0)
      return ap_fail(err, AP_INVALID, "dim %d has a negative size", dim);
    if (!ap_checked_mul(elements, ap_max(type->shape[dim], 1), &elements) ||
        elements > AP_MAX_ELEMENTS)
      return ap_fail(err, AP_INVALID, "the tensor is over the limit of 2^48 elements");
  }
  return type->layout.mesh ? check_layout(type, err) : AP_OK;
}

bool ap_type_equal(const ap_type *a, const ap_type *b) {
  return a->dtype == b->dtype && ap_type_same_shape(a, b) &&
         ap_layout_equal(&a->layout, &b->layout);
}

bool ap_type_same_shape(const ap_type *a, const ap_type *b) {
  return a->rank == b->rank && memcmp(a->shape, b->shape, (size_t)a->rank * sizeof *a->shape) == 0;
}

int64_t ap_type_elements(const ap_type *type) {
  int64_t elements = 1;
  for (int dim = 0; dim < type->rank; dim++)
    elements *= type->shape[dim];
  return elements;
}

int64_t ap_type_block_extent(const ap_type *type, int dim) {
  ap_axes axes = type->layout.dims[dim];
  return axes ? ap_ceil_div(type->shape[dim], ap_mesh_parts(type->layout.mesh, axes))
              : type->shape[dim];
}

int64_t ap_type_block_elements(const ap_type *type) {
  int64_t elements = 1;
  for (int dim = 0; dim < type->rank; dim++)
    elements *= ap_type_block_extent(type, dim);
  return elements;
}

double ap_type_whole_bytes(const ap_type *type) {
  return (double)ap_type_elements(type) * (double)ap_dtype_bytes(type->dtype);
}

int64_t ap_type_block_bytes(const ap_type *type) {
  return ap_type_block_elements(type) * ap_dtype_bytes(type->dtype);
}

ap_range ap_cut_range(int64_t size, int64_t parts, int64_t index) {
  int64_t block = ap_ceil_div(size, parts);
  int64_t offset = ap_min(index * block, size);
  return (ap_range){offset, ap_min(block, size - offset)};
}

bool ap_cuts_nest(int64_t size, int64_t coarse, int64_t fine) {
  int64_t fine_span = ap_ceil_div(size, fine) * (fine / coarse);
  return ap_min(fine_span, size) == ap_ceil_div(size, coarse);
}

bool ap_type_block(const ap_type *type, int64_t rank, ap_box *out_box) {
  const ap_mesh *mesh = type->layout.mesh;
  int64_t position = ap_mesh_position(mesh, rank);
  *out_box = (ap_box){.rank = position < 0 ? 1 : type->rank};
  for (int dim = 0; position >= 0 && dim < type->rank; dim++) {
    ap_axes axes = type->layout.dims[dim];
    out_box->dims[dim] = ap_cut_range(type->shape[dim], ap_mesh_parts(mesh, axes),
                                      ap_mesh_index(mesh, position, axes));
  }
  return position >= 0;
}

int64_t ap_box_elements(const ap_box *box) {
  int64_t elements = 1;
  for (int dim = 0; dim < box->rank; dim++)
    elements *= box->dims[dim].extent;
  return elements;
}

ap_box ap_box_intersect(const ap_box *a, const ap_box *b) {
  ap_box shared = {.rank = a->rank};
  for (int dim = 0; dim < a->rank; dim++) {
    ap_range x = a->dims[dim], y = b->dims[dim];
    int64_t start = ap_max(x.offset, y.offset);
    int64_t end = ap_min(x.offset + x.extent, y.offset + y.extent);
    shared.dims[dim] = (ap_range){start, ap_max(end - start, 0)};
  }
  return shared;
}

void ap_axes_print(ap_text *text, const ap_mesh *mesh, ap_axes axes) {
  if (!axes)
    ap_text_puts(text, "_");
  for (int i = 0; i < ap_axes_count(axes); i++)
    ap_text_printf(text, "%s%s", i ? "+" : "", mesh->axis_names[ap_axes_at(axes, i)]);
}

void ap_layout_print(ap_text *text, const ap_type *type) {
  const ap_layout *layout = &type->layout;
  ap_text_puts(text, "[");
  for (int dim = 0; dim < type->rank; dim++) {
    ap_text_puts(text, dim ? ", " : "");
    ap_axes_print(text, layout->mesh, layout->dims[dim]);
  }
  ap_text_puts(text, "]");
  if (layout->pending) {
    ap_text_printf(text, " %s(", ap_reduction_name(layout->reduction));
    ap_axes_print(text, layout->mesh, ap_axes_of(layout->pending));
    ap_text_puts(text, ")");
  }
}

static ap_phrase finish_phrase(ap_text *text) {
  ap_phrase phrase;
  snprintf(phrase.text, sizeof phrase.text, "%s", text->failed ? "?" : text->data);
  ap_text_release(text);
  return phrase;
}

ap_phrase ap_name_phrase(const char *name) {
  ap_phrase phrase;
  snprintf(phrase.text, sizeof phrase.text, "%s", name);
  ap_make_printable(phrase.text, strlen(phrase.text), "");
  return phrase;
}

ap_phrase ap_shape_phrase(const ap_type *type) {
  ap_text text = {0};
  for (int dim = 0; dim < type->rank; dim++)
    ap_text_printf(&text, "%" PRId64 "x", type->shape[dim]);
  ap_text_puts(&text, ap_dtype_name(type->dtype));
  return finish_phrase(&text);
}

ap_phrase ap_layout_phrase(const ap_type *type) {
  ap_text text = {0};
  ap_layout_print(&text, type);
  return finish_phrase(&text);
}
