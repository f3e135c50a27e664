/* Kernels as C11. A team is one worker, and the compiler vectorizes its lanes.
 *
 * The items depend only on the shapes, so the number of workers changes no result. */
#include "base/checked.h"
#include "codegen/renderer/slices.h"
#include "codegen/renderer/targets.h"
#include "codegen/renderer/templates.h"
#include "codegen/renderer/walker.h"

enum {
  ENOUGH_ITEMS = 32,       /* to keep a rank's workers busy */
  MAP_PART = 1 << 13,      /* elements that are worth an item */
  REDUCING_PART = 1 << 16, /* elements that are worth an item and a second launch */
  ROW_LANES = 32,          /* partial sums along a row: enough to hide the latency of adding */
  COLUMN_LANES = 512,      /* sums across rows: long runs to prefetch, in a few KB of state */
};

static int64_t count_parts(const ap_workload *load, int64_t items, int64_t worthwhile) {
  int64_t wanted = ap_ceil_div(ENOUGH_ITEMS, ap_max(items, 1));
  return load->can_split ? ap_max(ap_min(wanted, worthwhile), 1) : 1;
}

static ap_sharing share_along(const ap_workload *load) {
  int64_t worthwhile = load->columns / (load->accumulates ? REDUCING_PART : MAP_PART);
  return (ap_sharing){1, ap_power_of_two(load->columns, ROW_LANES),
                      count_parts(load, load->rows, worthwhile)};
}

static ap_sharing share_across(const ap_workload *load) {
  int64_t lanes = ap_power_of_two(load->columns, COLUMN_LANES);
  int64_t items = ap_min(load->rows, ENOUGH_ITEMS) * ap_ceil_div(load->columns, lanes);
  return (ap_sharing){1, lanes, count_parts(load, items, load->terms / (REDUCING_PART / lanes))};
}

static void begin(ap_writer *w) {
  const ap_signature *s = &w->signature;
  ap_line(w, "void AP_KERNEL(void *const *buffers, const ap_i64 *cuts, ap_control *control,");
  ap_open(w, "               void *workspace, ap_i64 worker, ap_i64 workers)");
  for (int i = 0; i < s->num_buffers; i++)
    ap_line(w, "%s%s *b%d = buffers[%d];", i < s->num_read ? "const " : "",
            ap_element_type(s->buffers[i].dtype), i, i);
  if (w->out->scratch_bytes > 0)
    ap_line(w, "void *scratch = buffers[%d];", s->num_buffers);
  for (int i = 0; i < s->num_cuts; i++)
    ap_line(w, "const ap_i64 offset%d = cuts[%d], extent%d = cuts[%d];", i, 2 * i, i, 2 * i + 1);
}

static void for_items(ap_writer *w, const char *count, int64_t most, int64_t team) {
  (void)most, (void)team;
  ap_open(w, "AP_FOR_ITEMS(item, %s)", count);
}

static const ap_idiom idiom = {false, share_along, share_across, begin, for_items};

static const char *prelude(ap_arena *arena) {
  static const char text[] = {
#include "cpu_prelude.bytes"
  };
  return ap_arena_string(arena, text, sizeof text);
}

static ap_status loops(const ap_loops *kernel, ap_arena *arena, ap_error *err, ap_launches *out) {
  return ap_render_loops(&idiom, kernel, arena, err, out);
}

/* What ap_lay_bench() in text/cpu_attention.inc lays out, with the widest vectors. */
static int64_t bench_bytes(ap_writer *w, const ap_attention *a) {
  const int64_t queries = 32, keys = AP_ATTENTION_TILE;
  bool copies = a->dtype == AP_BF16 || !ap_attention_has_dense_keys(a);
  int64_t width = ap_round_up(a->depth, 16), value_width = ap_round_up(a->value_depth, 16);
  int64_t floats = ap_times(w, 5 * queries, keys + ap_max(width, value_width));
  floats = ap_plus(w, floats, ap_times(w, (a->backward + copies) * a->keys, width + value_width));
  int64_t key_tiles = ap_round_up(ap_ceil_div(a->keys, keys), 4);
  return ap_plus(w, ap_times(w, floats, sizeof(float)), key_tiles * AP_DOCUMENT_SPAN_BYTES);
}

static ap_status attention(const ap_attention *a, ap_arena *arena, ap_error *err,
                           ap_launches *out) {
  ap_kernel_buffer room[AP_MAX_TEMPLATE_BUFFERS];
  ap_writer w = ap_writer_start(&idiom, ap_attention_signature(a, room), arena, out);
  ap_attention_begin(&w, a);
  ap_line(&w, "ap_attend%s(&a, workspace, worker, workers);", a->backward ? "_backward" : "");
  ap_launch_current(&w)->worker_bytes = bench_bytes(&w, a);
  ap_launch_end(&w);
  return ap_writer_finish(&w, err);
}

static ap_status scatter(const ap_scatter *s, ap_arena *arena, ap_error *err, ap_launches *out) {
  ap_kernel_buffer room[AP_MAX_TEMPLATE_BUFFERS];
  ap_writer w = ap_writer_start(&idiom, ap_scatter_signature(s, room), arena, out);
  ap_scatter_begin(&w, s);
  ap_line(&w, "ap_scatter_rows(&s, workspace, worker, workers);");
  ap_launch_current(&w)->worker_bytes = ap_round_up(ap_scatter_link_bytes(&w, s), 64);
  ap_launch_end(&w);
  return ap_writer_finish(&w, err);
}

static ap_status slices(const ap_slices *kernel, ap_arena *arena, ap_error *err, ap_launches *out) {
  return ap_render_slices(&idiom, kernel, arena, err, out);
}

const ap_renderer ap_cpu_renderer = {prelude, loops, attention, scatter, slices};
