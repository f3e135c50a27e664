#include "tests/gpu/calls/attention_cases.h"

#include <string.h>

#include "ir/kernel.h"
#include "ir/ops/builtin.h"

/* Each costs the real cuDNN six compilations, so each differs from the others in several ways. */
const attention_case attention_cases[] = {
    {.name = "plain", 2, 2, 2, 16, 16, 8},
    {.name = "causal, grouped and strided", 2, 4, 2, 130, 130, 16, true, .swapped = "11111111"},
    {.name = "causal with padding", 3, 4, 2, 37, 37, 24, true, "bk", "10110010"},
    {.name = "a whole mask", 2, 3, 3, 9, 70, 72, false, "bhqk", "01001101"},
    {.name = "a mask of queries", 2, 2, 1, 40, 5, 128, false, "q"},
    {.name = "the last block of queries", 2, 2, 2, 35, 35, 8, true, "qk", NULL, "q", 3, 2},
    {.name = "a middle block of queries", 1, 2, 1, 24, 24, 8, true, NULL, "11111111", "q", 3, 1},
    {.name = "half a group of heads", 2, 8, 2, 12, 12, 8, true, "hk", "01000001", "h", 4, 3},
    {.name = "the second half of the groups", 2, 8, 4, 12, 12, 8, false, NULL, NULL, "h", 2, 1},
    {.name = "the greatest depth", 1, 2, 1, 6, 128, 256, false, "k"},
    {.name = "documents", 4, 4, 2, 230, 230, 16, true, NULL, "10110010", .has_documents = true},
    {.name = "documents in place",
     1,
     2,
     2,
     260,
     260,
     32,
     false,
     NULL,
     "11111111",
     .has_documents = true},
};
const int num_attention_cases = AP_COUNT(attention_cases);

typedef struct tensors {
  int count, num_read;
  const char *letters[AP_ATTENTION_BUFFERS];
  ap_dtype dtypes[AP_ATTENTION_BUFFERS];
} tensors;

static void add(tensors *list, const char *letters, ap_dtype dtype) {
  list->letters[list->count] = letters;
  list->dtypes[list->count++] = dtype;
}

static tensors tensors_of(const attention_case *c, bool backward) {
  static const char *const qkv[] = {"bhqd", "bgkd", "bgkd"};
  ap_dtype dtype = c->is_f32 ? AP_F32 : AP_BF16;
  tensors list = {0};
  for (int i = 0; i < 3; i++)
    add(&list, qkv[i], dtype);
  if (c->mask)
    add(&list, strchr(c->mask, 'b') || strchr(c->mask, 'h') ? "bhqk" : "qk", dtype);
  for (int i = 0; c->has_documents && i < 2; i++)
    add(&list, i ? "bk" : "bq", AP_I64);
  if (c->has_dropout)
    add(&list, "bhq", AP_I64);
  list.num_read = list.count;
  add(&list, "bhqd", dtype);
  add(&list, "bhq", AP_F32);
  if (!backward)
    return list;
  add(&list, "bhqd", dtype);
  list.num_read = list.count;
  for (int i = 0; i < 3; i++)
    add(&list, qkv[i], dtype);
  if (c->wants_dmask)
    add(&list, "bhqk", dtype);
  return list;
}

static int64_t size_of(const attention_case *c, char letter) {
  static const char letters[] = "bhgqkd";
  const int64_t sizes[] = {c->batch, c->heads, c->kv_heads, c->queries, c->keys, c->depth};
  return sizes[strchr(letters, letter) - letters];
}

static ap_type type_of(const attention_case *c, const tensors *list, int tensor,
                       const ap_mesh *mesh) {
  ap_type type = {.dtype = list->dtypes[tensor], .layout.mesh = mesh};
  for (const char *letter = list->letters[tensor]; *letter; letter++, type.rank++) {
    bool is_broadcast = c->mask && tensor == 3 && !strchr(c->mask, *letter);
    type.shape[type.rank] = is_broadcast ? 1 : size_of(c, *letter);
    if (!is_broadcast && c->split && strchr(c->split, *letter))
      type.layout.dims[type.rank] = ap_axes_one(0);
  }
  return type;
}

typedef struct described_op {
  ap_mesh mesh;
  ap_type types[AP_ATTENTION_BUFFERS];
  const ap_type *pointers[AP_ATTENTION_BUFFERS];
  ap_attr attrs[AP_MAX_ATTRS];
  ap_op op;
} described_op;

static void describe(const attention_case *c, bool backward, described_op *out) {
  int64_t parts = c->split ? c->parts : 1;
  *out = (described_op){.mesh = {.num_axes = 1,
                                 .shape = {parts},
                                 .size = parts,
                                 .strides = {1},
                                 .highest_rank = parts - 1}};
  tensors list = tensors_of(c, backward);
  for (int i = 0; i < list.count; i++) {
    out->types[i] = type_of(c, &list, i, &out->mesh);
    out->pointers[i] = &out->types[i];
  }
  const char *name = backward ? "ap.attention_backward" : "ap.attention_forward";
  out->op = (ap_op){.def = ap_find_row(&ap_builtin_ops, mlirStringRefCreateFromCString(name)),
                    .num_operands = list.num_read,
                    .num_results = list.count - list.num_read,
                    .tensors = out->pointers,
                    .attrs = out->attrs};
  out->attrs[ap_attr_of(&out->op, "causal") - out->attrs] =
      (ap_attr){"causal", .number = c->causal};
  out->attrs[ap_attr_of(&out->op, "documents") - out->attrs] =
      (ap_attr){"documents", .number = c->has_documents};
  if (c->has_dropout)
    out->attrs[ap_attr_of(&out->op, "p") - out->attrs] = (ap_attr){"p", .real = 0.1};
}

ap_call_request attention_request(const attention_case *c, bool backward, bool on_cuda) {
  described_op described;
  describe(c, backward, &described);
  ap_call_request request = {.on_cuda = on_cuda, .deterministic = c->deterministic};
  described.op.def->call(&described.op, &request);
  return request;
}

static ap_strided block_of(const ap_type *type, const char *letters, bool is_swapped,
                           int64_t rank) {
  ap_strided block = {.dtype = type->dtype, .rank = type->rank};
  ap_box box;
  ap_type_block(type, rank, &box);
  int64_t stride = 1;
  for (int at = type->rank - 1; at >= 0; stride *= block.dims[at--].extent) {
    int dim = is_swapped && (at == 1 || at == 2) ? 3 - at : at;
    block.letters[at] = letters[dim];
    block.dims[at] =
        (ap_strided_dim){box.dims[dim].extent, stride, box.dims[dim].offset, type->shape[dim]};
  }
  return block;
}

ap_library_call attention_call(const attention_case *c, bool backward) {
  described_op described;
  describe(c, backward, &described);
  const ap_op *op = &described.op;
  ap_call_request request = attention_request(c, backward, true);
  ap_library_call call = {.num_tensors = op->num_operands + op->num_results,
                          .num_read = op->num_operands,
                          .workspace_bytes = request.workspace_bytes,
                          .switches.deterministic = c->deterministic};
  memcpy(call.numbers, request.numbers, sizeof call.numbers);
  for (int i = 0, num_strided = 0; i < call.num_tensors; i++) {
    bool is_swapped =
        c->swapped && op->def->strided(op) >> i & 1 && c->swapped[num_strided++] == '1';
    call.tensors[i] = block_of(op->tensors[i], request.letters[i], is_swapped, c->part);
  }
  return call;
}
