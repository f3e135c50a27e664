/* Fills in the structs that the hand-written kernels take. */
#include "codegen/spelling/templates.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/checked.h"

/* Returns how many there are. */
static int name_buffers(const ap_attention *a, const char *names[AP_MAX_TEMPLATE_BUFFERS]) {
  const char *const all[AP_MAX_TEMPLATE_BUFFERS] = {"q",   "k",    "v",  "mask", "rows", "out",
                                                    "lse", "dout", "dq", "dk",   "dv",   "dscores"};
  int count = 0, end = a->backward ? AP_MAX_TEMPLATE_BUFFERS - !a->wants_dscores : 7;
  for (int i = 0; i < end; i++)
    if ((a->has_mask || strcmp(all[i], "mask") != 0) &&
        (a->has_dropout || strcmp(all[i], "rows") != 0))
      names[count++] = all[i];
  return count;
}

ap_signature ap_attention_signature(const ap_attention *attention,
                                    ap_kernel_buffer room[AP_MAX_TEMPLATE_BUFFERS]) {
  const char *names[AP_MAX_TEMPLATE_BUFFERS];
  int count = name_buffers(attention, names);
  for (int i = 0; i < count; i++)
    room[i] = (ap_kernel_buffer){.dtype = strcmp(names[i], "lse") == 0    ? AP_F32
                                          : strcmp(names[i], "rows") == 0 ? AP_I64
                                                                          : attention->dtype};
  int num_read = (attention->backward ? 6 : 3) + attention->has_mask + attention->has_dropout;
  return (ap_signature){count, num_read, attention->num_cuts, room, true};
}

/* A float goes in as bits, since how it prints depends on the locale. */
static uint32_t bits_of(double number) {
  float rounded = (float)number;
  uint32_t bits;
  memcpy(&bits, &rounded, sizeof bits);
  return bits;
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
  ap_line(w, "a.queries = %s, a.keys = %" PRId64 ", a.depth = %" PRId64 ";",
          ap_say_extent(w, a->queries), a->keys, a->depth);
  ap_line(w, "a.scale = ap_from_bits(0x%" PRIx32 "u);",
          bits_of(1 / sqrt((double)ap_max(a->depth, 1))));
  if (a->has_dropout) {
    ap_line(w, "a.has_dropout = 1, a.control = control, a.id = %" PRId64 ";", a->id);
    ap_line(w, "a.p = ap_from_bits(0x%" PRIx32 "u), a.kept = ap_from_bits(0x%" PRIx32 "u);",
            bits_of(a->p), bits_of(a->p < 1 ? 1 / (1 - a->p) : 0));
  }
  ap_line(w, "a.first_head = %s, a.first_kv_head = %s, a.first_query = %s;",
          ap_say_offset(w, a->head_cut), ap_say_offset(w, a->kv_head_cut),
          ap_say_offset(w, a->query_cut));
  for (int dim = 0; a->has_mask && dim < AP_COUNT(a->mask_spans); dim++)
    if (a->mask_spans[dim])
      ap_line(w, "a.mask_spans[%d] = 1;", dim);
  const char *names[AP_MAX_TEMPLATE_BUFFERS];
  for (int i = 0, count = name_buffers(a, names); i < count; i++)
    ap_line(w, "a.%s = (void *)b%d;", names[i], i);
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
