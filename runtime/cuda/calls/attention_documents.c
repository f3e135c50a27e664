#include "runtime/cuda/calls/attention_documents.h"

static bool is_written(const ap_attention_call *a, int slot) {
  return slot >= (a->backward ? AP_SLOT_DQ : AP_SLOT_OUT);
}

/* From the call's tensor to a dense one that has the tokens outermost. */
static ap_copy packing_of(const ap_attention_call *a, int slot) {
  const int64_t *strides = a->places[slot].strides;
  int64_t heads = ap_slot_is_of_keys(slot) ? a->kv_heads : a->heads, depth = ap_slot_depth(a, slot);
  return (ap_copy){.dtype = slot == AP_SLOT_LSE ? AP_F32 : AP_BF16,
                   .rank = AP_CUDNN_RANK,
                   .extents = {a->batch, a->keys, heads, depth},
                   .source_strides = {strides[0], strides[2], strides[1], 1},
                   .target_strides = {a->keys * heads * depth, heads * depth, depth, 1}};
}

static bool needs_packing(const ap_attention_call *a, int slot) {
  ap_copy box = packing_of(a, slot);
  bool differs = false;
  for (int dim = 0; dim < box.rank; dim++)
    differs |= box.extents[dim] > 1 && box.source_strides[dim] != box.target_strides[dim];
  return differs && a->places[slot].buffer >= 0;
}

ap_status ap_documents_check(const ap_attention_call *a, ap_error *err) {
  if (a->has_mask || a->queries != a->keys || a->first_query != 0)
    return ap_fail(err, AP_UNAVAILABLE,
                   "cuDNN takes documents only without a mask, and with a query for each key");
  if (!ap_cudnn_takes_documents(a->batch, a->keys, a->depth, a->value_depth))
    return ap_fail(err, AP_UNAVAILABLE, "cuDNN takes no documents at these sizes");
  return AP_OK;
}

void ap_documents_count_bytes(const ap_attention_call *a, int64_t bytes[AP_NUM_SLOTS]) {
  int64_t tokens = a->batch * a->keys, documents = ap_most_documents(a->batch, a->keys);
  bytes[AP_SLOT_SPANS] = (2 * tokens + a->batch) * (int64_t)sizeof(int32_t);
  bytes[AP_SLOT_LENGTHS] = documents * (int64_t)sizeof(int32_t);
  bytes[AP_SLOT_OFFSETS] = AP_NUM_OFFSETS * ap_offsets_stride(documents) * (int64_t)sizeof(int64_t);
  for (int slot = 0; slot <= AP_SLOT_DV; slot++) {
    ap_copy box = packing_of(a, slot);
    if (needs_packing(a, slot))
      bytes[AP_SLOT_PACKED + slot] = a->batch * box.target_strides[0] * ap_dtype_bytes(box.dtype);
  }
  /* NVIDIA's front end gives these the room of f32. */
  for (int i = 0; a->backward && a->heads > a->kv_heads && i < 2; i++)
    bytes[AP_SLOT_HEAD_DK + i] =
        tokens * a->heads * ap_slot_depth(a, AP_SLOT_DK + i) * (int64_t)sizeof(float);
}

ap_attention_call ap_documents_as_batch(const ap_attention_call *a) {
  ap_attention_call ragged = *a;
  ragged.batch = ap_most_documents(a->batch, a->keys);
  ragged.queries = ragged.keys = a->batch * a->keys;
  for (int slot = 0; slot <= AP_SLOT_DV; slot++) {
    const ap_copy box = packing_of(a, slot);
    const int64_t *strides = box.target_strides;
    ragged.places[slot] =
        (ap_attention_place){.strides = {a->batch * strides[0], strides[2], strides[1], 1}};
  }
  return ragged;
}

/* Before the graph what it reads, and afterwards what it has written. */
static ap_status move_packed(const ap_masked_run *run, bool is_after, ap_error *err) {
  const ap_attention_call *a = run->attention;
  ap_device *device = &run->device->base;
  for (int slot = 0; slot <= AP_SLOT_DV; slot++) {
    if (!needs_packing(a, slot) || is_written(a, slot) != is_after)
      continue;
    const ap_copy packing = packing_of(a, slot);
    ap_copy box = packing;
    box.source = run->slots[is_after ? AP_SLOT_PACKED + slot : slot];
    box.target = run->slots[is_after ? slot : AP_SLOT_PACKED + slot];
    for (int dim = 0; is_after && dim < box.rank; dim++) {
      box.source_strides[dim] = packing.target_strides[dim];
      box.target_strides[dim] = packing.source_strides[dim];
    }
    AP_TRY(device->table->copy(device, run->stream, &box, err));
  }
  return AP_OK;
}

ap_status ap_documents_run(const ap_masked_run *run, ap_cudnn_graph *graph, ap_error *err) {
  const ap_attention_call *a = run->attention;
  void *slots[AP_NUM_SLOTS];
  for (int slot = 0; slot < AP_NUM_SLOTS; slot++)
    slots[slot] =
        run->slots[slot <= AP_SLOT_DV && needs_packing(a, slot) ? AP_SLOT_PACKED + slot : slot];
  for (int i = 1; i < AP_NUM_OFFSETS; i++)
    slots[AP_SLOT_OFFSETS + i] = (int64_t *)slots[AP_SLOT_OFFSETS] +
                                 i * ap_offsets_stride(ap_most_documents(a->batch, a->keys));
  AP_TRY(ap_list_documents(run, err));
  AP_TRY(move_packed(run, false, err));
  AP_TRY(ap_cuda_admit(run->device, run->stream, err));
  AP_TRY(ap_cudnn_run(graph, run->device->streams[run->stream].handle, slots, slots[AP_SLOT_ENGINE],
                      err));
  AP_TRY(move_packed(run, true, err));
  return ap_redo_rows(run, err);
}
