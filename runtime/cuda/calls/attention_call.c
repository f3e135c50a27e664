/* Checks an attention call, finds the heads that it reads, and lays out its workspace. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/checked.h"
#include "runtime/cuda/calls/attention_graph.h"
#include "runtime/plan/plan.h"

enum { BF16_BYTES = 2, F32_BYTES = 4, ROW_FACTS_BYTES = 16 };

static const char *const letters_of[] = {
    [AP_SLOT_Q] = "bhqd",   [AP_SLOT_K] = "bgkd",  [AP_SLOT_V] = "bgkd",    [AP_SLOT_MASK] = "bhqk",
    [AP_SLOT_OUT] = "bhqd", [AP_SLOT_LSE] = "bhq", [AP_SLOT_DOUT] = "bhqd", [AP_SLOT_DQ] = "bhqd",
    [AP_SLOT_DK] = "bgkd",  [AP_SLOT_DV] = "bgkd"};

/* q and k have every letter between them. */
static ap_strided_dim dim_of(const ap_library_call *call, char letter) {
  return ap_dim_named(&call->tensors[strchr("bhqd", letter) ? AP_SLOT_Q : AP_SLOT_K], letter);
}

static bool fits(const ap_library_call *call, const ap_strided *tensor, int slot) {
  const char *letters = letters_of[slot];
  if (tensor->dtype != (slot == AP_SLOT_LSE ? AP_F32 : call->tensors[AP_SLOT_Q].dtype))
    return false;
  for (const char *letter = letters; *letter && slot != AP_SLOT_MASK; letter++)
    if (!strchr(tensor->letters, *letter))
      return false;
  for (int dim = 0; dim < tensor->rank; dim++) {
    char letter = tensor->letters[dim];
    if (tensor->dims[dim].extent != (strchr(letters, letter) ? dim_of(call, letter).extent : 1))
      return false;
  }
  return true;
}

static ap_status place_tensors(const ap_library_call *call, ap_error *err, ap_attention_call *a) {
  int num_slots = a->backward ? AP_SLOT_DV + 1 : AP_SLOT_LSE + 1, num_written = a->backward ? 3 : 2;
  a->has_mask = call->num_tensors == num_slots;
  if (call->num_tensors != num_slots - !a->has_mask ||
      call->num_read != call->num_tensors - num_written)
    return ap_fail(err, AP_INVALID, "an attention cannot read %d tensors and write %d",
                   call->num_read, call->num_tensors - call->num_read);
  for (int slot = 0, buffer = 0; slot < num_slots; slot++) {
    if (slot == AP_SLOT_MASK && !a->has_mask)
      continue;
    const ap_strided *tensor = &call->tensors[buffer];
    if (!fits(call, tensor, slot))
      return ap_fail(err, AP_INVALID, "tensor %d of an attention, \"%s\", does not fit its q and k",
                     buffer, tensor->letters);
    a->places[slot].buffer = buffer++;
    for (int dim = 0; letters_of[slot][dim]; dim++)
      a->places[slot].strides[dim] = ap_dim_named(tensor, letters_of[slot][dim]).stride;
  }
  return AP_OK;
}

/* A rank may hold more key/value heads than its query heads read. */
static ap_status find_kv_heads(const ap_library_call *call, ap_error *err, ap_attention_call *a) {
  ap_strided_dim heads = dim_of(call, 'h'), held = dim_of(call, 'g');
  int64_t group = held.size > 0 && heads.size % held.size == 0 ? heads.size / held.size : 0;
  int64_t first = group ? heads.offset / group : -1;
  a->kv_heads = group ? (heads.offset + heads.extent - 1) / group - first + 1 : 0;
  if (first < held.offset || first + a->kv_heads > held.offset + held.extent)
    return ap_fail(err, AP_INVALID, "an attention lacks the key/value heads of its query heads");
  if (a->kv_heads > 1 && a->kv_heads * group != heads.extent)
    return ap_fail(err, AP_UNAVAILABLE,
                   "the rank's query heads do not share their key/value heads equally");
  static const int slots[] = {AP_SLOT_K, AP_SLOT_V, AP_SLOT_DK, AP_SLOT_DV};
  for (int i = 0; i < AP_COUNT(slots); i++)
    a->places[slots[i]].offset =
        (first - held.offset) * a->places[slots[i]].strides[1] * BF16_BYTES;
  if (a->kv_heads < held.extent)
    a->unread_kv_bytes = a->batch * held.extent * a->keys * a->depth * BF16_BYTES;
  return AP_OK;
}

static ap_status check_sizes(const ap_library_call *call, const ap_attention_call *a,
                             ap_error *err) {
  if (call->tensors[AP_SLOT_Q].dtype != AP_BF16 || a->depth % 8 != 0 || a->depth < 8 ||
      a->depth > 256)
    return ap_fail(err, AP_UNAVAILABLE,
                   "cuDNN takes bf16, and a depth that is a multiple of 8, up to 256");
  if (a->batch < 1 || a->heads < 1 || a->queries < 2 || a->keys < 2)
    return ap_fail(err, AP_UNAVAILABLE, "cuDNN is not reliable for a single query or key");
  /* A launch has a dim of its grid for each of the first two. */
  if (ap_max(a->batch, a->heads) > UINT16_MAX ||
      ap_max(a->first_query + a->queries, a->keys) > INT32_MAX)
    return ap_fail(err, AP_UNAVAILABLE,
                   "cuDNN takes up to 65535 heads and sequences, of fewer than 2^31 tokens");
  return AP_OK;
}

static bool is_in_order(const ap_strided *tensor, const char *letters) {
  for (int dim = 0; letters && dim < tensor->rank; dim++)
    if (tensor->dims[dim].extent > 1)
      letters = strchr(letters, tensor->letters[dim]);
  return letters != NULL;
}

/* Some engines ignore the strides of lse, and the mask is copied as it lies. */
static ap_status check_strides(const ap_library_call *call, const ap_attention_call *a,
                               ap_error *err) {
  for (int slot = 0; slot <= AP_SLOT_DV; slot++) {
    const ap_attention_place *place = &a->places[slot];
    if (place->buffer < 0)
      continue;
    const ap_strided *tensor = &call->tensors[place->buffer];
    if (slot == AP_SLOT_LSE || slot == AP_SLOT_MASK ? !is_in_order(tensor, letters_of[slot])
                                                    : place->strides[3] != 1)
      return ap_fail(err, AP_UNAVAILABLE, "cuDNN cannot take a tensor in the order \"%s\"",
                     tensor->letters);
  }
  return AP_OK;
}

static ap_status place_temporaries(const ap_library_call *call, ap_error *err,
                                   ap_attention_call *a) {
  int64_t rows = a->batch * a->heads * a->queries, bytes[AP_NUM_SLOTS] = {0};
  if (a->has_mask) {
    const ap_strided *mask = &call->tensors[a->places[AP_SLOT_MASK].buffer];
    int64_t mask_rows = 1;
    for (int dim = 0; dim < 3; dim++)
      mask_rows *= a->mask_dims[dim] = ap_dim_named(mask, "bhq"[dim]).extent;
    a->mask_dims[3] = a->keys;
    if (mask_rows > AP_MAX_ELEMENTS / a->keys)
      return ap_fail(err, AP_UNAVAILABLE, "cuDNN's copy of the mask would fit no GPU");
    bytes[AP_SLOT_SAFE_MASK] = mask_rows * a->keys * BF16_BYTES;
  }
  if (a->backward) {
    bytes[AP_SLOT_SAFE_LSE] = a->has_mask ? rows * F32_BYTES : 0;
    bytes[AP_SLOT_ROW_FACTS] = a->has_mask ? rows * ROW_FACTS_BYTES : 0;
    bytes[AP_SLOT_ROW_SUMS] = rows * F32_BYTES;
    bytes[AP_SLOT_DQ_SUMS] = rows * a->depth * F32_BYTES;
  }
  int64_t used = 0;
  for (int slot = AP_SLOT_SAFE_MASK; slot < AP_NUM_SLOTS; slot++) {
    if (bytes[slot] > 0 || slot == AP_SLOT_ENGINE)
      a->places[slot] = (ap_attention_place){.buffer = call->num_tensors, .offset = used};
    used += ap_round_up(bytes[slot], AP_BUFFER_ALIGNMENT);
  }
  a->engine_bytes = call->workspace_bytes - used;
  if (a->engine_bytes < 0)
    return ap_fail(err, AP_UNAVAILABLE,
                   "cuDNN wants %" PRId64
                   " bytes of workspace for it, and the plan leaves %" PRId64,
                   used, call->workspace_bytes);
  return AP_OK;
}

ap_status ap_attention_read(const ap_library_call *call, bool backward, ap_error *err,
                            ap_attention_call *out_attention) {
  *out_attention = (ap_attention_call){.backward = backward,
                                       .causal = call->numbers[AP_ATTENTION_CAUSAL] != 0,
                                       .deterministic = call->deterministic != 0,
                                       .batch = dim_of(call, 'b').extent,
                                       .heads = dim_of(call, 'h').extent,
                                       .queries = dim_of(call, 'q').extent,
                                       .keys = dim_of(call, 'k').extent,
                                       .depth = dim_of(call, 'd').extent,
                                       .first_query = dim_of(call, 'q').offset};
  for (int slot = 0; slot < AP_NUM_SLOTS; slot++)
    out_attention->places[slot].buffer = -1;
  AP_TRY(place_tensors(call, err, out_attention));
  AP_TRY(check_sizes(call, out_attention, err));
  out_attention->scale = (float)(1 / sqrt((double)out_attention->depth));
  AP_TRY(check_strides(call, out_attention, err));
  AP_TRY(find_kv_heads(call, err, out_attention));
  return place_temporaries(call, err, out_attention);
}
