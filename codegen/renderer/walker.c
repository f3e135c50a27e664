/* One line for each node and each sink, the same for every target. */
#include "codegen/renderer/walker.h"

#include <inttypes.h>
#include <string.h>

#include "base/checked.h"

static const char *value_type(ap_dtype dtype) {
  return dtype == AP_I64 ? "ap_i64" : dtype == AP_I1 ? "int" : "float";
}

/* Sums are wider than a float, so that millions of terms lose nothing that a float could show. */
ap_state ap_state_of(ap_accumulator accumulator) {
  static const ap_state of_floats[] = {
      [AP_SUM] = {"ap_sum", "ap_sum", "0.0f", "ap_add"},
      [AP_MAX] = {"float", "ap_sum", "-AP_INFINITY", "ap_max"},
      [AP_MIN] = {"float", "ap_sum", "AP_INFINITY", "ap_min"},
  };
  static const ap_state of_integers[] = {
      [AP_SUM] = {"ap_i64", "ap_i64", "0", "ap_add_i64"},
      [AP_MAX] = {"ap_i64", "ap_i64", "-AP_I64_MAX - 1", "ap_max_i64"},
      [AP_MIN] = {"ap_i64", "ap_i64", "AP_I64_MAX", "ap_min_i64"},
  };
  if (ap_dtype_is_float(accumulator.dtype))
    return of_floats[accumulator.reduction];
  ap_state state = of_integers[accumulator.reduction];
  if (accumulator.dtype == AP_I1)
    state.identity = accumulator.reduction == AP_MIN ? "1" : "0";
  return state;
}

void ap_write_state(ap_walker *k, int accumulator, int64_t slots) {
  ap_state state = ap_state_of(k->loops->accumulators[accumulator]);
  if (slots == 1) {
    ap_line(k->w, "%s a%d[1] = {%s};", state.type, accumulator, state.identity);
    return;
  }
  ap_line(k->w, "%s a%d[%" PRId64 "];", state.type, accumulator, slots);
  ap_line(k->w, "AP_FOR_LANES(lane, %" PRId64 ", %" PRId64 ") a%d[lane] = %s;", slots, slots,
          accumulator, state.identity);
}

void ap_write_combine(ap_walker *k, int accumulator, const char *slot, const char *term) {
  ap_line(k->w, "a%d[%s] = %s(a%d[%s], %s);", accumulator, slot,
          ap_state_of(k->loops->accumulators[accumulator]).combine, accumulator, slot, term);
}

void ap_write_row_indices(ap_walker *k, uint32_t dims, const char *row) {
  for (int dim = k->loops->num_row_dims - 1; dim >= 0; dim--) {
    if (!(dims >> dim & 1))
      continue;
    ap_extent extent = k->loops->rows[dim];
    const char *size = ap_say_extent(k->w, extent);
    if (extent.largest <= 1) {
      ap_line(k->w, "const ap_i64 r%d = 0;", dim);
    } else if (dims & ap_first_dims(dim)) {
      ap_line(k->w, "const ap_i64 r%d = %s %% %s;", dim, row, size);
      row = ap_say(k->w, "%s / %s", row, size);
    } else {
      ap_line(k->w, "const ap_i64 r%d = %s;", dim, row);
    }
  }
}

static bool is_f32_formula(const ap_node *node, const char *formula) {
  return node->kind == AP_NODE_FORMULA && node->dtype == AP_F32 &&
         strcmp(node->formula, formula) == 0;
}

/* A sum or difference as one fused multiply-add; NULL if neither side is a product. */
static const char *say_contracted(ap_walker *k, const ap_node *node) {
  bool subtracts = is_f32_formula(node, "$0 - $1");
  for (int side = 0; side < 2 && (subtracts || is_f32_formula(node, "$0 + $1")); side++) {
    const ap_node *product = &k->loops->nodes[node->args[side]];
    if (is_f32_formula(product, "$0 * $1") && product->varying == node->varying)
      return ap_say(k->w, "ap_fma(%sv%d, v%d, %sv%d)", subtracts && side == 1 ? "-" : "",
                    product->args[0], product->args[1], subtracts && side == 0 ? "-" : "",
                    node->args[1 - side]);
  }
  return NULL;
}

static const char *say_formula(ap_walker *k, const ap_node *node) {
  const char *fused =
      k->loops->may_contract && k->w->idiom->has_threads ? say_contracted(k, node) : NULL;
  if (fused)
    return fused;
  const char *done = "", *rest = node->formula;
  for (const char *mark; (mark = strchr(rest, '$')); rest = mark + 2)
    done = ap_say(k->w, "%s%.*sv%d", done, (int)(mark - rest), rest, node->args[mark[1] - '0']);
  return ap_say(k->w, "%s%s", done, rest);
}

static const char *say_place(ap_walker *k, ap_access access, const char *column) {
  const char *base = ap_say(k->w, "v%d", access.base);
  return ap_say(k->w, "b%d[%s]", access.buffer,
                ap_say_sum(k->w, base, ap_say_scaled(k->w, column, access.stride)));
}

/* Whether a thread's lanes are adjacent, and start where one wide access may. */
static bool is_packed(const ap_walker *k, const ap_kernel_pass *pass, ap_access access,
                      int64_t lanes) {
  int64_t aligned = ap_min(lanes, 16 / ap_dtype_bytes(k->loops->buffers[access.buffer].dtype));
  return k->w->idiom->has_threads && lanes > 1 && access.stride == 1 &&
         access.base_multiple % aligned == 0 && pass->begin % aligned == 0;
}

static const char *say_value(ap_walker *k, int index, bool packed) {
  ap_writer *w = k->w;
  const ap_node *node = &k->loops->nodes[index];
  const char *value = NULL;
  switch (node->kind) {
  case AP_NODE_ROW:
    return ap_say(w, "r%d", node->number);
  case AP_NODE_COLUMN:
    return "column";
  case AP_NODE_CUT_OFFSET:
    return ap_say_offset(w, node->number);
  case AP_NODE_CUT_EXTENT:
    return ap_say_extent(w, (ap_extent){.cut = node->number});
  case AP_NODE_LOAD:
    if (packed)
      return ap_say(w, "in%d.lanes[lane]", index);
    value = say_place(k, node->access, "column");
    return k->loops->buffers[node->access.buffer].dtype == AP_BF16
               ? ap_say(w, "ap_widen(%s)", value)
               : value;
  case AP_NODE_ACCUMULATOR:
    value = ap_say(w, "a%d[0]", node->number);
    break;
  case AP_NODE_FORMULA:
    value = say_formula(k, node);
    break;
  }
  return node->dtype == AP_BF16 ? ap_say(w, "ap_round_bf16(%s)", value) : value;
}

static void write_node(ap_walker *k, int node, bool packed) {
  ap_line(k->w, "const %s v%d = %s;", value_type(k->loops->nodes[node].dtype), node,
          say_value(k, node, packed));
}

void ap_write_node(ap_walker *k, int node) {
  if (k->is_live[node] && !k->loops->nodes[node].varying)
    write_node(k, node, false);
}

const char *ap_say_element(ap_walker *k, int buffer, ap_dtype dtype, const char *value) {
  if (k->loops->buffers[buffer].dtype != AP_BF16)
    return value;
  return ap_say(k->w, dtype == AP_BF16 ? "ap_narrow(%s)" : "ap_narrow(ap_round_bf16(%s))", value);
}

/* A pack rounds to bf16 as it is stored, two lanes at a time, so it takes a formula unrounded. */
static void write_lane_of_pack(ap_walker *k, int index) {
  const ap_sink *sink = &k->loops->sinks[index];
  const ap_node *node = &k->loops->nodes[sink->node];
  bool rounds = node->kind == AP_NODE_FORMULA && node->dtype == AP_BF16 &&
                k->loops->buffers[sink->access.buffer].dtype == AP_BF16;
  ap_line(k->w, "out%d.lanes[lane] = %s;", index,
          rounds ? say_formula(k, node) : ap_say(k->w, "v%d", sink->node));
}

static void write_sink(ap_walker *k, int index, const char *column, const char *slot) {
  const ap_sink *sink = &k->loops->sinks[index];
  const char *value = ap_say(k->w, "v%d", sink->node);
  if (sink->accumulator >= 0)
    ap_write_combine(k, sink->accumulator, slot, value);
  else
    ap_line(k->w, "%s = %s;", say_place(k, sink->access, column),
            ap_say_element(k, sink->access.buffer, k->loops->nodes[sink->node].dtype, value));
}

static bool is_float_sum(ap_accumulator accumulator) {
  return accumulator.reduction == AP_SUM && ap_dtype_is_float(accumulator.dtype);
}

/* Where a thread's lanes all add to one compensated sum, one of them is enough to normalize it. */
static void write_lane_sink(ap_walker *k, int index, const char *slot) {
  const ap_sink *sink = &k->loops->sinks[index];
  if (k->w->idiom->has_threads && !k->loops->reduced_rows && sink->accumulator >= 0 &&
      is_float_sum(k->loops->accumulators[sink->accumulator]))
    ap_write_combine(k, sink->accumulator, slot, ap_say(k->w, "v%d, lane == 0", sink->node));
  else
    write_sink(k, index, "column", slot);
}

void ap_write_row_sinks(ap_walker *k, const ap_kernel_pass *pass) {
  for (int i = pass->first_sink; i < pass->first_sink + pass->num_sinks; i++)
    write_sink(k, i, "0", "0");
}

const char *ap_write_count(ap_walker *k, const ap_kernel_pass *pass, int64_t lanes) {
  if (lanes == 1 || (pass->end.cut == AP_NO_CUT && (pass->end.largest - pass->begin) % lanes == 0))
    return ap_say_number(k->w, lanes);
  ap_line(k->w, "const ap_i64 count = ap_min_i64(%" PRId64 ", %s - at);", lanes,
          ap_say_extent(k->w, pass->end));
  return "count";
}

static bool loads_pack(const ap_walker *k, const ap_kernel_pass *pass, int index, int64_t lanes) {
  const ap_node *node = &k->loops->nodes[index];
  return k->is_live[index] && node->kind == AP_NODE_LOAD && is_packed(k, pass, node->access, lanes);
}

static bool stores_pack(const ap_walker *k, const ap_kernel_pass *pass, int index, int64_t lanes) {
  const ap_sink *sink = &k->loops->sinks[index];
  return sink->accumulator < 0 && is_packed(k, pass, sink->access, lanes);
}

void ap_write_lanes(ap_walker *k, const ap_kernel_pass *pass, int64_t lanes, const char *count,
                    const char *slot) {
  ap_writer *w = k->w;
  const ap_loops *loops = k->loops;
  int nodes_end = pass->first_node + pass->num_nodes,
      sinks_end = pass->first_sink + pass->num_sinks;
  for (int i = pass->first_node; i < nodes_end; i++)
    if (loads_pack(k, pass, i, lanes))
      ap_line(w, "const auto in%d = ap_load<%" PRId64 ">(&%s, %s);", i, lanes,
              say_place(k, loops->nodes[i].access, "at"), count);
  for (int i = pass->first_sink; i < sinks_end; i++)
    if (stores_pack(k, pass, i, lanes))
      ap_line(w, "ap_pack<%s, %" PRId64 "> out%d;",
              ap_element_type(loops->buffers[loops->sinks[i].access.buffer].dtype), lanes, i);

  ap_open(w, "AP_FOR_LANES(lane, %" PRId64 ", %s)", lanes, count);
  ap_line(w, "const ap_i64 column = at + lane;");
  for (int i = pass->first_node; i < nodes_end; i++)
    if (k->is_live[i] && loops->nodes[i].varying)
      write_node(k, i, loads_pack(k, pass, i, lanes));
  for (int i = pass->first_sink; i < sinks_end; i++)
    if (stores_pack(k, pass, i, lanes))
      write_lane_of_pack(k, i);
    else
      write_lane_sink(k, i, slot);
  ap_close(w);

  for (int i = pass->first_sink; i < sinks_end; i++)
    if (stores_pack(k, pass, i, lanes))
      ap_line(w, "ap_store(&%s, out%d, %s);", say_place(k, loops->sinks[i].access, "at"), i, count);
}

/* A check of an index counts even if nothing uses its value. */
static void find_live(const ap_loops *loops, bool *is_live) {
  for (int p = 0; p < loops->num_passes; p++) {
    for (int i = 0; i < loops->passes[p].num_sinks; i++) {
      const ap_sink *sink = &loops->sinks[loops->passes[p].first_sink + i];
      is_live[sink->node] = true;
      if (sink->accumulator < 0)
        is_live[sink->access.base] = true;
    }
  }
  for (int i = loops->num_nodes - 1; i >= 0; i--) {
    const ap_node *node = &loops->nodes[i];
    if (node->kind == AP_NODE_FORMULA && strstr(node->formula, "ap_check_index"))
      is_live[i] = true;
    for (int arg = 0; is_live[i] && node->kind == AP_NODE_FORMULA && arg < node->num_args; arg++)
      is_live[node->args[arg]] = true;
    if (is_live[i] && node->kind == AP_NODE_LOAD)
      is_live[node->access.base] = true;
  }
}

static void weigh_access(ap_walker *k, const ap_kernel_pass *pass, ap_access access) {
  int64_t bytes = ap_dtype_bytes(k->loops->buffers[access.buffer].dtype);
  if (bytes > 1 && is_packed(k, pass, access, 16 / bytes))
    k->load.narrowest = ap_min(k->load.narrowest, bytes);
}

static void weigh_passes(ap_walker *k) {
  const ap_loops *loops = k->loops;
  k->load = (ap_workload){.narrowest = 16, .accumulates = loops->num_accumulators > 0};
  for (int p = 0; p < loops->num_passes; p++) {
    const ap_kernel_pass *pass = &loops->passes[p];
    if (!pass->is_loop)
      continue;
    k->load.columns = ap_max(k->load.columns, pass->end.largest - pass->begin);
    for (int i = pass->first_node; i < pass->first_node + pass->num_nodes; i++)
      if (k->is_live[i] && loops->nodes[i].kind == AP_NODE_LOAD)
        weigh_access(k, pass, loops->nodes[i].access);
    for (int i = pass->first_sink; i < pass->first_sink + pass->num_sinks; i++)
      if (loops->sinks[i].accumulator < 0)
        weigh_access(k, pass, loops->sinks[i].access);
  }
}

/* Formulas are text, which an embedder's op may have got wrong. */
static ap_status check_formulas(const ap_loops *loops, ap_error *err) {
  for (int i = 0; i < loops->num_nodes; i++) {
    const ap_node *node = &loops->nodes[i];
    if (node->kind != AP_NODE_FORMULA)
      continue;
    for (const char *mark = node->formula; (mark = strchr(mark, '$')); mark++)
      if (mark[1] < '0' || mark[1] - '0' >= node->num_args)
        return ap_fail(err, AP_INVALID, "the formula '%s' names an argument beyond its %d",
                       node->formula, node->num_args);
  }
  return AP_OK;
}

ap_status ap_render_loops(const ap_idiom *idiom, const ap_loops *loops, ap_arena *arena,
                          ap_error *err, ap_launches *out) {
  AP_TRY(check_formulas(loops, err));
  ap_signature signature = {loops->num_buffers, loops->num_read, loops->num_cuts, loops->buffers,
                            false};
  ap_writer w = ap_writer_start(idiom, signature, arena, out);
  bool *is_live = ap_arena_array(&w.phrases, loops->num_nodes, sizeof *is_live);
  w.failed = !is_live;
  if (is_live) {
    find_live(loops, is_live);
    ap_walker k = {.w = &w, .loops = loops, .is_live = is_live};
    weigh_passes(&k);
    if (loops->reduced_rows)
      ap_write_across_rows(&k);
    else
      ap_write_along_rows(&k);
  }
  return ap_writer_finish(&w, err);
}
