#include "runtime/plan/calls.h"

#include <string.h>

#include "runtime/plan/query.h"

enum { NUM_LETTERS = 256 };

const char *const ap_call_families[AP_NUM_CALL_FAMILIES] = {AP_MATMUL, AP_ATTENTION,
                                                            AP_CONVOLUTION};

int ap_call_family(const char *name) {
  for (int i = 0; i < AP_NUM_CALL_FAMILIES; i++)
    if (strncmp(name, ap_call_families[i], strlen(ap_call_families[i])) == 0)
      return i;
  return -1;
}

/* `extents` is by letter: 1 + the extent that it has in the tensors before, or 0. */
static ap_status read_tensor(const char *spec, const char *letters, const ap_type *type,
                             const ap_box *block, int64_t *extents, ap_error *err,
                             ap_strided *tensor) {
  tensor->dtype = type->dtype;
  tensor->rank = block->rank;
  memcpy(tensor->letters, letters, (size_t)block->rank);
  int64_t stride = 1;
  for (int dim = block->rank - 1; dim >= 0; dim--) {
    ap_range range = block->dims[dim];
    int64_t *known = &extents[(unsigned char)letters[dim]];
    if ((*known && *known != range.extent + 1) || memchr(letters, letters[dim], (size_t)dim))
      return ap_fail(err, AP_INVALID, "the dims that '%.64s' calls '%c' do not match", spec,
                     letters[dim]);
    *known = range.extent + 1;
    tensor->dims[dim] = (ap_strided_dim){range.extent, stride, range.offset, type->shape[dim]};
    stride *= ap_max(range.extent, 1);
  }
  return AP_OK;
}

ap_status ap_read_call(const ap_plan *plan, const ap_plan_program *program,
                       const ap_instruction *instruction, int64_t rank, ap_error *err,
                       ap_library_call *out_call) {
  const ap_buffer *last = ap_operand(program, instruction, instruction->num_buffers - 1);
  memset(out_call, 0, sizeof *out_call);
  out_call->num_tensors = instruction->num_buffers - (last->type < 0);
  out_call->num_read = instruction->num_read;
  out_call->workspace_bytes = last->type < 0 ? last->bytes : 0;
  out_call->switches = plan->switches;
  if (out_call->num_tensors > AP_MAX_CALL_TENSORS || out_call->num_read >= out_call->num_tensors ||
      instruction->numbers.count > AP_MAX_CALL_NUMBERS)
    return ap_fail(err, AP_INVALID, "the call has no result, or too many tensors or numbers");
  for (int64_t i = 0; i < instruction->numbers.count; i++)
    out_call->numbers[i] = instruction->numbers.items[i];

  int64_t extents[NUM_LETTERS] = {0};
  const char *spec = instruction->spec, *rest = spec;
  for (int i = 0; i < out_call->num_tensors; i++) {
    const char *ending = i + 1 == out_call->num_tensors ? ""
                         : i + 1 == out_call->num_read  ? "->"
                                                        : ",";
    int64_t type = ap_operand(program, instruction, i)->type;
    size_t length = strcspn(rest, ",-");
    ap_box block;
    if (type < 0 || !ap_type_block(&plan->types[type], rank, &block))
      return ap_fail(err, AP_INVALID, "the operands are not tensors on the same ranks");
    if (length != (size_t)block.rank ||
        strncmp(rest + length, ending, *ending ? strlen(ending) : 1) != 0)
      return ap_fail(err, AP_INVALID, "the spec '%.64s' does not fit the operands", spec);
    AP_TRY(
        read_tensor(spec, rest, &plan->types[type], &block, extents, err, &out_call->tensors[i]));
    rest += length + strlen(ending);
  }
  return AP_OK;
}

int64_t ap_strided_elements(const ap_strided *tensor) {
  int64_t elements = 1;
  for (int dim = 0; dim < tensor->rank; dim++)
    elements *= tensor->dims[dim].extent;
  return elements;
}

int ap_count_empty_results(const ap_library_call *call) {
  int count = 0;
  for (int i = call->num_read; i < call->num_tensors; i++)
    count += ap_strided_elements(&call->tensors[i]) == 0;
  return count;
}

int64_t ap_matmul_flops(const char *name, const ap_library_call *call) {
  if (ap_call_family(name) != ap_call_family(AP_MATMUL))
    return 0;
  bool seen[NUM_LETTERS] = {0};
  seen['r'] = seen['e'] = strcmp(name, AP_RAGGED_MATMUL) == 0;
  int64_t flops = 2;
  for (const ap_strided *tensor = call->tensors; tensor < call->tensors + call->num_tensors;
       tensor++)
    for (int dim = 0; dim < tensor->rank; dim++) {
      bool *is_counted = &seen[(unsigned char)tensor->letters[dim]];
      if (!*is_counted && !ap_checked_mul(flops, tensor->dims[dim].extent, &flops))
        flops = INT64_MAX;
      *is_counted = true;
    }
  return flops;
}
