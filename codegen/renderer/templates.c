/* Fills in the structs that the hand-written kernels take. */
#include "codegen/renderer/templates.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/checked.h"

typedef enum role {
  Q,
  K,
  V,
  MASK,
  QUERY_IDS,
  KEY_IDS,
  ROWS,
  OUT,
  LSE,
  DOUT,
  DQ,
  DK,
  DV,
  DSCORES
} role;

static bool holds_integers(role r) { return r >= QUERY_IDS && r <= ROWS; }

/* Returns how many buffers there are. */
static int list_roles(const ap_attention *a, role roles[AP_MAX_TEMPLATE_BUFFERS]) {
  int count = 0;
  role last = !a->backward ? LSE : a->wants_dscores ? DSCORES : DV;
  for (role r = Q; r <= last; r++)
    if ((a->has_mask || r != MASK) && (a->has_dropout || r != ROWS) &&
        (a->has_documents || (r != QUERY_IDS && r != KEY_IDS)))
      roles[count++] = r;
  return count;
}

/* The dims that lie inside `dim` in memory, as bits. */
static uint32_t inner_dims(ap_dim_order order, int dim) {
  if (order.dims[0] == order.dims[1])
    order = (ap_dim_order){{0, 1, 2}};
  uint32_t inner = 1U << 3;
  for (int i = 2; i > 0 && order.dims[i] != dim; i--)
    inner |= 1U << order.dims[i];
  return inner;
}

bool ap_attention_has_dense_keys(const ap_attention *attention) {
  return (inner_dims(attention->orders[K], 2) | inner_dims(attention->orders[V], 2)) == 1U << 3;
}

static void write_buffer(ap_writer *w, const ap_attention *a, role r, int buffer) {
  static const char *const names[] = {
      "q",    "k",  "v",  "mask", "query_documents", "key_documents", "rows", "out", "lse",
      "dout", "dq", "dk", "dv",   "dscores"};
  if (r == MASK || holds_integers(r) || r == LSE || r == DSCORES) {
    ap_line(w, "a.%s = (void *)b%d;", names[r], buffer);
    return;
  }
  bool of_keys = r == K || r == V || r == DK || r == DV;
  const ap_extent extents[] = {
      a->batch,
      of_keys ? a->kv_heads : a->heads,
      of_keys ? (ap_extent){a->keys, AP_NO_CUT} : a->queries,
      {r == Q || r == K || r == DQ || r == DK ? a->depth : a->value_depth, AP_NO_CUT}};
  const char *strides[3];
  for (int dim = 0; dim < AP_COUNT(strides); dim++)
    strides[dim] = ap_say_product(w, extents, inner_dims(a->orders[buffer], dim));
  ap_line(w, "const ap_heads %s = {(void *)b%d, %s, %s, %s, %s, %s};", names[r], buffer,
          ap_say_extent(w, extents[1]), ap_say_extent(w, extents[3]), strides[0], strides[1],
          strides[2]);
  ap_line(w, "a.%s = %s;", names[r], names[r]);
}

ap_signature ap_attention_signature(const ap_attention *attention,
                                    ap_kernel_buffer room[AP_MAX_TEMPLATE_BUFFERS]) {
  role roles[AP_MAX_TEMPLATE_BUFFERS];
  int count = list_roles(attention, roles);
  for (int i = 0; i < count; i++)
    room[i] = (ap_kernel_buffer){.dtype = roles[i] == LSE            ? AP_F32
                                          : holds_integers(roles[i]) ? AP_I64
                                                                     : attention->dtype};
  int num_read = (attention->backward ? 6 : 3) + attention->has_mask +
                 2 * attention->has_documents + attention->has_dropout;
  return (ap_signature){count, num_read, attention->num_cuts, room, true};
}

/* A float goes in as bits, since how it prints depends on the locale. */
static uint32_t bits_of(double number) {
  float rounded = (float)number;
  uint32_t bits;
  memcpy(&bits, &rounded, sizeof bits);
  return bits;
}

static void write_orders(ap_writer *w, const ap_attention *a) {
  if (a->zigzag == 0) {
    ap_line(w, "a.query_order.first = %s;", ap_say_offset(w, a->query_cut));
    return;
  }
  const char *block = ap_say_offset(w, a->block_cut);
  const char *sizes =
      ap_say(w, "%" PRId64 ", %" PRId64, a->all_queries, ap_ceil_div(a->all_queries, a->zigzag));
  ap_line(w, "a.is_zigzag = 1, a.query_order = ap_zigzag_order(%s, %s);", sizes, block);
  if (a->ring_step == 0)
    return;
  ap_line(w, "const ap_i64 source = (%s + %" PRId64 ") %% %" PRId64 ";", block,
          a->zigzag + 1 - a->ring_step, a->zigzag);
  ap_line(w, "a.is_ring = 1, a.key_order = ap_zigzag_order(%s, source);", sizes);
  if (a->all_keys % a->zigzag != 0)
    ap_line(w, "a.keys = ap_max_i64(ap_min_i64(a.all_keys - source * a.keys, a.keys), 0);");
}

void ap_attention_begin(ap_writer *w, const ap_attention *attention) {
  const ap_attention *a = attention;
  int64_t planes = ap_times(w, a->batch.largest, a->heads.largest);
  int64_t scores = ap_times(w, ap_times(w, planes, a->queries.largest), a->keys);
  ap_launch_begin(w, ap_times(w, scores, 1 + a->depth / 16));
  ap_line(w, "ap_attention a = {0};");
  ap_line(w, "a.is_bf16 = %d, a.causal = %d, a.has_mask = %d, a.has_dscores = %d;",
          a->dtype == AP_BF16, a->causal, a->has_mask, a->backward && a->wants_dscores);
  ap_line(w, "a.batch = %s, a.heads = %s, a.kv_heads = %s, a.group = %" PRId64 ";",
          ap_say_extent(w, a->batch), ap_say_extent(w, a->heads), ap_say_extent(w, a->kv_heads),
          a->group);
  ap_line(w, "a.queries = %s, a.keys = %" PRId64 ", a.all_keys = %" PRId64 ";",
          ap_say_extent(w, a->queries), a->keys, a->all_keys);
  ap_line(w, "a.window = %" PRId64 ", a.has_documents = %d, a.is_partial = %d;", a->window,
          a->has_documents, a->is_partial);
  if (a->softcap != 0)
    ap_line(w, "a.softcap = ap_from_bits(0x%" PRIx32 "u);", bits_of(a->softcap));
  ap_line(w, "a.scale = ap_from_bits(0x%" PRIx32 "u);",
          bits_of(1 / sqrt((double)ap_max(a->depth, 1))));
  if (a->has_dropout) {
    ap_line(w, "a.has_dropout = 1, a.control = control, a.id = %" PRId64 ";", a->id);
    ap_line(w, "a.p = ap_from_bits(0x%" PRIx32 "u), a.kept = ap_from_bits(0x%" PRIx32 "u);",
            bits_of(a->p), bits_of(a->p < 1 ? 1 / (1 - a->p) : 0));
  }
  ap_line(w, "a.first_head = %s, a.first_kv_head = %s;", ap_say_offset(w, a->head_cut),
          ap_say_offset(w, a->kv_head_cut));
  write_orders(w, a);
  for (int dim = 0; a->has_mask && dim < AP_COUNT(a->mask_spans); dim++)
    if (a->mask_spans[dim])
      ap_line(w, "a.mask_spans[%d] = 1;", dim);
  role roles[AP_MAX_TEMPLATE_BUFFERS];
  for (int i = 0, count = list_roles(a, roles); i < count; i++)
    write_buffer(w, a, roles[i], i);
}

ap_signature ap_scatter_signature(const ap_scatter *scatter,
                                  ap_kernel_buffer room[AP_MAX_TEMPLATE_BUFFERS]) {
  room[0] = room[2] = (ap_kernel_buffer){.dtype = scatter->dtype};
  room[1] = (ap_kernel_buffer){.dtype = AP_I64};
  return (ap_signature){3, 2, scatter->num_cuts, room, false};
}

int64_t ap_scatter_ids(ap_writer *w, const ap_scatter *scatter) {
  return ap_largest_product(w, scatter->id_dims, ap_first_dims(scatter->num_id_dims));
}

static int64_t ids_and_rows(ap_writer *w, const ap_scatter *scatter) {
  return ap_plus(w, ap_scatter_ids(w, scatter), scatter->table_rows.largest);
}

int64_t ap_scatter_link_bytes(ap_writer *w, const ap_scatter *scatter) {
  return ap_times(w, ap_max(ids_and_rows(w, scatter), 1), sizeof(int64_t));
}

void ap_scatter_begin(ap_writer *w, const ap_scatter *scatter) {
  ap_launch_begin(w, ap_times(w, ids_and_rows(w, scatter), scatter->width.largest));
  ap_line(w, "ap_scatter s = {0};");
  ap_line(w, "s.is_bf16 = %d, s.num_ids = %s, s.width = %s;", scatter->dtype == AP_BF16,
          ap_say_product(w, scatter->id_dims, ap_first_dims(scatter->num_id_dims)),
          ap_say_extent(w, scatter->width));
  ap_line(w, "s.first_row = %s, s.num_rows = %s;", ap_say_offset(w, scatter->row_cut),
          ap_say_extent(w, scatter->table_rows));
  ap_line(w, "s.rows = (void *)b0, s.ids = (void *)b1, s.table = b2;");
}
