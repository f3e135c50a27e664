#include "runtime/cuda/calls/attention_masks.h"

#include <string.h>

#include "base/checked.h"
#include "runtime/cuda/image.h"

static const char device_code[] = {
#include "runtime/cuda/calls/attention_masks.bytes"
    0};

enum { MAKE_SAFE, REDO_OUT, REDO_DQ, ADD_DK_DV, ENTER_PIECE, LEAVE_PIECE };
enum { CHECK_ORDER = LEAVE_PIECE + 1, FIND_SPANS, LIST_DOCUMENTS, REDO_DK_DV };
enum { THREADS = 128, WARP = 32, BLOCKS_PER_MULTIPROCESSOR = 64, KEYS_PER_WARP = 16 };
enum { NUM_POINTERS = AP_SLOT_OFFSETS + 1 };

/* The kernels declare the same struct. */
typedef struct sizes {
  int64_t batch, heads, kv_heads, queries, keys, depth, value_depth;
  int64_t first_query, causal, window, is_partial, mask_dims[AP_CUDNN_RANK];
  int64_t strides[NUM_POINTERS][AP_CUDNN_RANK];
  float scale, softcap;
} sizes;

_Static_assert(NUM_POINTERS == 21 && AP_SHORTEST_DOCUMENT == 64, "the kernels spell these");
#define ENTRY(function)                                                                            \
  {.source =                                                                                       \
       "extern \"C\" __global__ void __launch_bounds__(128, 4) AP_KERNEL(void *q, void *k, "       \
       "void *v, void *mask, void *out, void *lse, void *dout, void *dq, void *dk, "               \
       "void *dv, void *safe_mask, void *safe_lse, void *facts, void *whole_lse, "                 \
       "void *whole_dk, void *whole_dv, void *query_ids, void *key_ids, void *spans, "             \
       "void *lengths, void *offsets, sizes n) {\n" function                                       \
       "({{q, k, v, mask, out, lse, dout, dq, dk, dv, safe_mask, safe_lse, facts, whole_lse, "     \
       "whole_dk, whole_dv, query_ids, key_ids, spans, lengths, offsets}, n});\n}"}

ap_status ap_mask_kernels_build(int capability, ap_arena *arena, ap_error *err,
                                ap_image *out_image) {
  ap_kernel kernels[AP_NUM_MASK_KERNELS] = {[MAKE_SAFE] = ENTRY("make_safe"),
                                            [REDO_OUT] = ENTRY("redo_out"),
                                            [REDO_DQ] = ENTRY("redo_dq"),
                                            [ADD_DK_DV] = ENTRY("add_dk_dv"),
                                            [ENTER_PIECE] = ENTRY("enter_piece"),
                                            [LEAVE_PIECE] = ENTRY("leave_piece"),
                                            [CHECK_ORDER] = ENTRY("check_order"),
                                            [FIND_SPANS] = ENTRY("find_spans"),
                                            [LIST_DOCUMENTS] = ENTRY("list_documents"),
                                            [REDO_DK_DV] = ENTRY("redo_dk_dv")};
  ap_plan plan = {.target = AP_TARGET_CUDA,
                  .prelude = device_code,
                  .num_kernels = AP_NUM_MASK_KERNELS,
                  .kernels = kernels};
  return ap_cuda_image_for(&plan, capability, arena, err, out_image);
}

static ap_status load(ap_cuda_device *device, ap_arena *scratch, ap_mask_kernels *kernels,
                      ap_error *err) {
  ap_image image;
  CUmodule module;
  AP_TRY(ap_mask_kernels_build(device->gpu->capability, scratch, err, &image));
  AP_TRY(AP_DRIVER_CALL(device->driver, err, cuModuleLoadData, &module, image.bytes));
  kernels->module = module;
  for (int i = 0; i < AP_NUM_MASK_KERNELS; i++)
    AP_TRY(AP_DRIVER_CALL(device->driver, err, cuModuleGetFunction, &kernels->functions[i], module,
                          ap_cuda_kernel_name(i).text));
  return AP_OK;
}

ap_status ap_mask_kernels_load(ap_cuda_device *device, ap_mask_kernels *kernels, ap_error *err) {
  if (kernels->module)
    return AP_OK;
  ap_arena scratch = {0};
  ap_status status = load(device, &scratch, kernels, err);
  ap_arena_release(&scratch);
  if (status != AP_OK)
    ap_mask_kernels_unload(device, kernels);
  return status;
}

void ap_mask_kernels_unload(ap_cuda_device *device, ap_mask_kernels *kernels) {
  if (kernels->module)
    device->driver->cuModuleUnload(kernels->module);
  kernels->module = NULL;
}

static int64_t mask_elements(const ap_attention_call *a) {
  return a->mask_dims[0] * a->mask_dims[1] * a->mask_dims[2] * a->mask_dims[3];
}

static int64_t query_rows(const ap_attention_call *a) { return a->batch * a->heads * a->queries; }

/* Each kernel loops over its grid, so `threads` is only how many it can use. */
static ap_status launch(const ap_masked_run *run, int kernel, int64_t threads, ap_error *err) {
  const ap_attention_call *a = run->attention;
  sizes n = {a->batch,      a->heads,          a->kv_heads,          a->queries, a->keys,
             a->depth,      a->value_depth,    a->first_query,       a->causal,  a->window,
             a->is_partial, .scale = a->scale, .softcap = a->softcap};
  memcpy(n.mask_dims, a->mask_dims, sizeof n.mask_dims);
  for (int slot = 0; slot < NUM_POINTERS; slot++)
    memcpy(n.strides[slot], a->places[slot].strides, sizeof n.strides[slot]);
  void *parameters[NUM_POINTERS + 1] = {[NUM_POINTERS] = &n};
  for (int slot = 0; slot < NUM_POINTERS; slot++)
    parameters[slot] = (void *)&run->slots[slot];
  ap_cuda_device *device = run->device;
  int64_t blocks = ap_min(ap_ceil_div(threads, THREADS),
                          (int64_t)device->gpu->multiprocessors * BLOCKS_PER_MULTIPROCESSOR);
  AP_TRY(ap_cuda_admit(device, run->stream, err));
  return AP_DRIVER_CALL(device->driver, err, cuLaunchKernel, run->kernels->functions[kernel],
                        (unsigned)blocks, 1, 1, THREADS, 1, 1, 0,
                        device->streams[run->stream].handle, parameters, NULL);
}

ap_status ap_make_mask_safe(const ap_masked_run *run, ap_error *err) {
  const ap_attention_call *a = run->attention;
  return launch(run, MAKE_SAFE, ap_max(mask_elements(a), a->backward ? query_rows(a) : 0), err);
}

ap_status ap_list_documents(const ap_masked_run *run, ap_error *err) {
  const ap_attention_call *a = run->attention;
  ap_device *device = &run->device->base;
  int64_t tokens = a->batch * a->keys;
  AP_TRY(device->table->zero(device, run->stream, (int32_t *)run->slots[AP_SLOT_SPANS] + 2 * tokens,
                             a->batch * (int64_t)sizeof(int32_t), err));
  AP_TRY(launch(run, CHECK_ORDER, tokens, err));
  AP_TRY(launch(run, FIND_SPANS, tokens, err));
  return launch(run, LIST_DOCUMENTS, WARP, err);
}

ap_status ap_redo_rows(const ap_masked_run *run, ap_error *err) {
  const ap_attention_call *a = run->attention;
  if (!a->backward)
    return launch(run, REDO_OUT, query_rows(a) * WARP, err);
  AP_TRY(launch(run, REDO_DQ, query_rows(a) * WARP, err));
  if (a->has_documents)
    return launch(run, REDO_DK_DV, a->batch * a->kv_heads * a->keys * WARP, err);
  return launch(run, ADD_DK_DV, a->batch * a->kv_heads * ap_ceil_div(a->keys, KEYS_PER_WARP) * WARP,
                err);
}

ap_status ap_enter_piece(const ap_masked_run *run, ap_error *err) {
  return launch(run, ENTER_PIECE, query_rows(run->attention), err);
}

ap_status ap_leave_piece(const ap_masked_run *run, ap_error *err) {
  const ap_attention_call *a = run->attention;
  return launch(run, LEAVE_PIECE, ap_max(query_rows(a), a->batch * a->kv_heads * a->keys) * WARP,
                err);
}
