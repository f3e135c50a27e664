#include "runtime/plan/spec.h"

#include <inttypes.h>
#include <string.h>

#include "base/checked.h"

ap_status ap_spec_read(const char *spec, const ap_type *const types[AP_MATMUL_TENSORS],
                       int64_t rank, ap_error *err, ap_letters *out_letters) {
  static const char *const endings[AP_MATMUL_TENSORS] = {",", "->", ""};
  char names[AP_COUNT(out_letters->items)];
  *out_letters = (ap_letters){0};
  const char *rest = spec;
  for (int tensor = 0; tensor < AP_MATMUL_TENSORS; tensor++) {
    ap_box block;
    size_t length = strcspn(rest, ",-"), ending = strlen(endings[tensor]);
    if (!ap_type_block(types[tensor], rank, &block))
      return ap_fail(err, AP_INVALID, "the operands are not on the same ranks");
    if (length != (size_t)block.rank ||
        strncmp(rest + length, endings[tensor], ending ? ending : 1) != 0)
      return ap_fail(err, AP_INVALID, "the spec '%.64s' does not fit the operands", spec);

    int64_t stride = 1;
    for (int dim = 0; dim < block.rank; dim++)
      stride *= ap_max(block.dims[dim].extent, 1);
    for (int dim = 0; dim < block.rank; dim++) {
      int64_t extent = block.dims[dim].extent;
      const char *known = memchr(names, rest[dim], (size_t)out_letters->count);
      int index = known ? (int)(known - names) : out_letters->count++;
      ap_letter *letter = &out_letters->items[index];
      if (known && (letter->extent != extent || letter->strides[tensor]))
        return ap_fail(err, AP_INVALID, "the dims that '%.64s' calls '%c' do not match", spec,
                       rest[dim]);
      names[index] = rest[dim];
      stride /= ap_max(extent, 1);
      letter->extent = extent;
      letter->strides[tensor] = stride;
    }
    rest += length + ending;
  }
  return AP_OK;
}

ap_status ap_spec_flops(const char *spec, const ap_type *const types[AP_MATMUL_TENSORS],
                        int64_t rank, ap_error *err, int64_t *out_flops) {
  ap_letters letters;
  AP_TRY(ap_spec_read(spec, types, rank, err, &letters));
  *out_flops = 2;
  for (int i = 0; i < letters.count; i++)
    if (!ap_checked_mul(*out_flops, letters.items[i].extent, out_flops))
      *out_flops = INT64_MAX;
  return AP_OK;
}
