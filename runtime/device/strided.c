#include "runtime/device/strided.h"

void ap_box_strides(const ap_box *box, int64_t strides[AP_MAX_DIMS]) {
  int64_t stride = 1;
  for (int dim = box->rank - 1; dim >= 0; dim--) {
    strides[dim] = stride;
    stride *= box->dims[dim].extent;
  }
}

bool ap_copy_add_dim(ap_copy *copy, int64_t extent, int64_t source_stride, int64_t target_stride) {
  if (extent == 1)
    return true;
  int dim = copy->rank - 1;
  if (dim >= 0 && copy->source_strides[dim] == extent * source_stride &&
      copy->target_strides[dim] == extent * target_stride)
    extent *= copy->extents[dim];
  else if (++dim == AP_MAX_DIMS)
    return false;
  copy->rank = dim + 1;
  copy->extents[dim] = extent;
  copy->source_strides[dim] = source_stride;
  copy->target_strides[dim] = target_stride;
  return true;
}

ap_copy ap_copy_between(ap_dtype dtype, const ap_box *piece, const ap_region *source,
                        const ap_region *target) {
  int64_t source_strides[AP_MAX_DIMS] = {0}, target_strides[AP_MAX_DIMS] = {0};
  int64_t source_start = 0, target_start = 0;
  ap_box_strides(&source->box, source_strides);
  ap_box_strides(&target->box, target_strides);
  ap_copy copy = {.dtype = dtype};
  for (int dim = 0; dim < piece->rank; dim++) {
    ap_range range = piece->dims[dim];
    source_start += (range.offset - source->box.dims[dim].offset) * source_strides[dim];
    target_start += (range.offset - target->box.dims[dim].offset) * target_strides[dim];
    ap_copy_add_dim(&copy, range.extent, source_strides[dim], target_strides[dim]);
  }
  copy.source = source->data + source_start * ap_dtype_bytes(dtype);
  copy.target = target->data + target_start * ap_dtype_bytes(dtype);
  return copy;
}

char *ap_region_run(ap_dtype dtype, const ap_region *region, const ap_box *piece) {
  ap_copy copy = ap_copy_between(dtype, piece, region, region);
  return copy.rank == 0 || (copy.rank == 1 && copy.target_strides[0] == 1) ? copy.target : NULL;
}
