/* Checks an attention call, finds the heads that it reads, cuts it into pieces, and lays out the
 * workspace of each. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/checked.h"
#include "runtime/cuda/calls/attention_documents.h"
#include "runtime/plan/plan.h"

enum { BF16_BYTES = 2, F32_BYTES = 4, ROW_FACTS_BYTES = 16 };

static const char *const letters_of[] = {
    [AP_SLOT_Q] = "bhqd",   [AP_SLOT_K] = "bgkd",  [AP_SLOT_V] = "bgkd",    [AP_SLOT_MASK] = "bhqk",
    [AP_SLOT_OUT] = "bhqd", [AP_SLOT_LSE] = "bhq", [AP_SLOT_DOUT] = "bhqd", [AP_SLOT_DQ] = "bhqd",
    [AP_SLOT_DK] = "bgkd",  [AP_SLOT_DV] = "bgkd"};

/* q and k have every letter between them, but for that of another depth of the values. */
static ap_strided_dim dim_of(const ap_library_call *call, char letter) {
  int slot = strchr("bhqd", letter) ? AP_SLOT_Q : letter == 'e' ? AP_SLOT_V : AP_SLOT_K;
  return ap_dim_named(&call->tensors[slot], letter);
}

static char value_letter(const ap_library_call *call) {
  return strchr(call->tensors[AP_SLOT_V].letters, 'e') ? 'e' : 'd';
}

static const char *letters_in(const ap_library_call *call, int slot) {
  if (value_letter(call) == 'd')
    return letters_of[slot];
  return slot == AP_SLOT_V || slot == AP_SLOT_DV       ? "bgke"
         : slot == AP_SLOT_OUT || slot == AP_SLOT_DOUT ? "bhqe"
                                                       : letters_of[slot];
}

static bool fits(const ap_library_call *call, const ap_strided *tensor, int slot) {
  const char *letters = letters_in(call, slot);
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

static ap_status place_ids(const ap_library_call *call, int first, ap_error *err,
                           ap_attention_call *a) {
  for (int i = 0; i < 2; i++) {
    const ap_strided *ids = &call->tensors[first + i];
    if (ids->dtype != AP_I64 || strcmp(ids->letters, i ? "bk" : "bq") != 0 ||
        ids->dims[0].extent != a->batch || ids->dims[1].extent != (i ? a->keys : a->queries))
      return ap_fail(err, AP_INVALID,
                     "tensor %d of an attention, \"%s\", is not its documents' ids", first + i,
                     ids->letters);
    a->places[AP_SLOT_QUERY_IDS + i].buffer = first + i;
  }
  return AP_OK;
}

static ap_status place_tensors(const ap_library_call *call, ap_error *err, ap_attention_call *a) {
  int num_slots = a->backward ? AP_SLOT_DV + 1 : AP_SLOT_LSE + 1, num_written = a->backward ? 3 : 2;
  a->has_documents = call->num_tensors > num_slots;
  int num_others = call->num_tensors - 2 * a->has_documents;
  a->has_mask = num_others == num_slots;
  if (num_others != num_slots - !a->has_mask || call->num_read != call->num_tensors - num_written)
    return ap_fail(err, AP_INVALID, "an attention cannot read %d tensors and write %d",
                   call->num_read, call->num_tensors - call->num_read);
  for (int slot = 0, buffer = 0; slot < num_slots; slot++) {
    if (slot == AP_SLOT_MASK && !a->has_mask)
      continue;
    if (slot == AP_SLOT_OUT && a->has_documents) {
      AP_TRY(place_ids(call, buffer, err, a));
      buffer += 2;
    }
    const ap_strided *tensor = &call->tensors[buffer];
    if (!fits(call, tensor, slot))
      return ap_fail(err, AP_INVALID, "tensor %d of an attention, \"%s\", does not fit its q and k",
                     buffer, tensor->letters);
    a->places[slot].buffer = buffer++;
    for (int dim = 0; letters_of[slot][dim]; dim++)
      a->places[slot].strides[dim] = ap_dim_named(tensor, letters_in(call, slot)[dim]).stride;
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
  bool is_all_written = a->kv_heads == held.extent && !call->numbers[AP_ATTENTION_ZIGZAG];
  for (int i = 0; a->backward && !is_all_written && i < AP_COUNT(a->cleared_bytes); i++)
    a->cleared_bytes[i] = ap_strided_elements(&call->tensors[AP_SLOT_K + i]) * BF16_BYTES;
  return AP_OK;
}

static bool suits_cudnn(int64_t depth) { return depth % 8 == 0 && depth >= 8 && depth <= 256; }

static ap_status check_sizes(const ap_library_call *call, const ap_attention_call *a,
                             ap_error *err) {
  if (call->tensors[AP_SLOT_Q].dtype != AP_BF16 || !suits_cudnn(a->depth) ||
      !suits_cudnn(a->value_depth))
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

static ap_status check_piece(const ap_library_call *call, const ap_attention_call *a,
                             ap_error *err) {
  /* It compares the window's edge in f32, and promises nothing for a row that has no key. */
  int64_t last = a->first_query + a->queries - 1;
  if (a->window &&
      (last + a->window > 1 << 24 || a->keys > 1 << 24 || last - a->window >= a->keys - 1))
    return ap_fail(err, AP_UNAVAILABLE,
                   "cuDNN takes a window over up to 2^24 tokens, in which each query has a key");
  return check_sizes(call, a, err);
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

/* The graph then has a dense tensor in that slot, and `whole_slot` is where it belongs. */
static void move_to_workspace(ap_attention_call *a, int slot, int whole_slot, int64_t *bytes) {
  bool is_lse = slot == AP_SLOT_LSE;
  int64_t depth = ap_slot_depth(a, slot);
  int64_t plane = (is_lse ? a->queries : a->keys) * depth, heads = is_lse ? a->heads : a->kv_heads;
  a->places[whole_slot] = a->places[slot];
  a->places[slot] = (ap_attention_place){-1, 0, {heads * plane, plane, depth, 1}};
  bytes[slot] = a->batch * heads * plane * (is_lse ? F32_BYTES : BF16_BYTES);
}

static ap_status place_temporaries(const ap_library_call *call, bool is_later, ap_error *err,
                                   ap_attention_call *a) {
  int64_t rows = a->batch * a->heads * a->queries, bytes[AP_NUM_SLOTS] = {0};
  if (a->has_mask) {
    const ap_strided *mask = &call->tensors[a->places[AP_SLOT_MASK].buffer];
    const int64_t own[] = {a->batch, a->heads, a->queries};
    int64_t mask_rows = 1;
    for (int dim = 0; dim < AP_COUNT(own); dim++)
      mask_rows *= a->mask_dims[dim] = ap_min(ap_dim_named(mask, "bhq"[dim]).extent, own[dim]);
    a->mask_dims[3] = a->keys;
    if (mask_rows > AP_MAX_ELEMENTS / ap_max(a->keys, 1))
      return ap_fail(err, AP_UNAVAILABLE, "cuDNN's copy of the mask would fit no GPU");
    bytes[AP_SLOT_SAFE_MASK] = mask_rows * a->keys * BF16_BYTES;
  }
  if (a->queries < dim_of(call, 'q').extent || a->keys == 0)
    move_to_workspace(a, AP_SLOT_LSE, AP_SLOT_WHOLE_LSE, bytes);
  for (int i = 0; a->backward && is_later && a->keys > 0 && i < 2; i++)
    move_to_workspace(a, AP_SLOT_DK + i, AP_SLOT_WHOLE_DK + i, bytes);
  if (a->backward) {
    bytes[AP_SLOT_SAFE_LSE] = a->has_mask ? rows * F32_BYTES : 0;
    bytes[AP_SLOT_ROW_FACTS] = a->has_mask || a->has_documents ? rows * ROW_FACTS_BYTES : 0;
    bytes[AP_SLOT_ROW_SUMS] = rows * F32_BYTES;
    bytes[AP_SLOT_DQ_SUMS] = rows * a->depth * F32_BYTES;
  }
  if (a->has_documents)
    ap_documents_count_bytes(a, bytes);
  int64_t used = 0;
  for (int slot = 0; slot < AP_NUM_SLOTS; slot++) {
    if (bytes[slot] > 0 || slot == AP_SLOT_ENGINE) {
      a->places[slot].buffer = call->num_tensors;
      a->places[slot].offset = used;
    }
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

static void narrow(ap_attention_call *a, ap_range queries, ap_range keys) {
  a->queries = queries.extent;
  a->keys = keys.extent;
  for (int slot = 0; slot <= AP_SLOT_DV; slot++) {
    ap_attention_place *place = &a->places[slot];
    int64_t skipped = (letters_of[slot][2] == 'k' ? keys : queries).offset * place->strides[2];
    skipped += slot == AP_SLOT_MASK ? keys.offset * place->strides[3] : 0;
    place->offset += skipped * (slot == AP_SLOT_LSE ? F32_BYTES : BF16_BYTES);
  }
}

/* The diagonal is that of the last key. Where the keys' positions jump before it, the earlier ones
 * are seen by all these queries, wherever exactly they stand. */
static void narrow_to_run(const ap_library_call *call, const ap_tokens *queries,
                          const ap_tokens *keys, ap_range run, ap_attention_call *a) {
  int64_t first = ap_token_position(queries, run.offset);
  ap_range seen = ap_visible_keys(call->numbers, keys, first, first + run.extent - 1);
  int64_t last = seen.offset + seen.extent - 1;
  narrow(a, run, seen);
  a->first_query = seen.extent - 1 - (ap_token_position(keys, last) - first);
  if (!a->window && (!a->causal || a->first_query >= seen.extent - 1)) {
    a->causal = false;
    a->first_query = 0;
  }
}

static ap_status cut_zigzag(const ap_library_call *call, ap_error *err,
                            ap_attention_pieces *pieces) {
  int64_t blocks = call->numbers[AP_ATTENTION_ZIGZAG], step = call->numbers[AP_ATTENTION_RING_STEP];
  ap_strided_dim own = dim_of(call, 'q');
  ap_attention_call *first = &pieces->at[0];
  if (blocks > AP_MAX_RANKS || step < 0 || step > blocks || own.extent == 0 ||
      first->has_documents || (step && (first->window || first->has_mask)))
    return ap_fail(err, AP_UNAVAILABLE, "cuDNN cannot take this attention in zigzag order");
  int64_t block = own.offset / ap_ceil_div(own.size, blocks);
  ap_tokens queries = ap_zigzag_block(own.size, blocks, block), keys = {.count = first->keys};
  if (step)
    keys = ap_zigzag_block(own.size, blocks, (block + blocks + 1 - step) % blocks);
  if (queries.count != own.extent || keys.count > first->keys)
    return ap_fail(err, AP_INVALID, "an attention's tokens are not the blocks of a zigzag order");
  int64_t split = queries.gap > 0 && (first->causal || first->window) ? queries.split : 0;
  if (split > 0) {
    pieces->at[pieces->count++] = *first;
    memset(pieces->at[1].cleared_bytes, 0, sizeof first->cleared_bytes);
    narrow_to_run(call, &queries, &keys, (ap_range){0, split}, &pieces->at[1]);
  }
  narrow_to_run(call, &queries, &keys, (ap_range){split, own.extent - split}, first);
  return AP_OK;
}

ap_status ap_attention_read(const ap_library_call *call, bool backward, ap_error *err,
                            ap_attention_pieces *out_pieces) {
  memset(out_pieces, 0, sizeof *out_pieces);
  ap_attention_call *a = &out_pieces->at[out_pieces->count++];
  *a = (ap_attention_call){.backward = backward,
                           .causal = call->numbers[AP_ATTENTION_CAUSAL] != 0,
                           .deterministic = call->switches.deterministic,
                           .is_partial = call->numbers[AP_ATTENTION_PARTIAL] != 0,
                           .batch = dim_of(call, 'b').extent,
                           .heads = dim_of(call, 'h').extent,
                           .queries = dim_of(call, 'q').extent,
                           .keys = dim_of(call, 'k').extent,
                           .depth = dim_of(call, 'd').extent,
                           .value_depth = dim_of(call, value_letter(call)).extent,
                           .first_query = dim_of(call, 'q').offset,
                           .window = call->numbers[AP_ATTENTION_WINDOW]};
  uint32_t softcap = (uint32_t)call->numbers[AP_ATTENTION_SOFTCAP];
  memcpy(&a->softcap, &softcap, sizeof softcap);
  a->scale = (float)(1 / sqrt((double)ap_max(a->depth, 1)));
  if (a->window < 0 || a->window > AP_MAX_ELEMENTS)
    return ap_fail(err, AP_INVALID, "an attention cannot have a window of %" PRId64, a->window);
  for (int slot = 0; slot < AP_NUM_SLOTS; slot++)
    a->places[slot].buffer = -1;
  AP_TRY(place_tensors(call, err, a));
  AP_TRY(check_sizes(call, a, err));
  AP_TRY(check_strides(call, a, err));
  AP_TRY(find_kv_heads(call, err, a));
  AP_TRY(a->has_documents ? ap_documents_check(a, err) : AP_OK);
  if (call->numbers[AP_ATTENTION_ZIGZAG] > 0)
    AP_TRY(cut_zigzag(call, err, out_pieces));
  for (int i = 0; i < out_pieces->count; i++) {
    AP_TRY(out_pieces->at[i].keys > 0 ? check_piece(call, &out_pieces->at[i], err) : AP_OK);
    AP_TRY(place_temporaries(call, i > 0, err, &out_pieces->at[i]));
  }
  return AP_OK;
}
