/* The skeleton of a reduction across rows. An item is some adjacent columns of one row of the
 * result, with a slot of the accumulator for each.
 *
 * Where that gives too few items, the terms are cut into parts too, and a second launch reduces the
 * parts in order. */
#include <inttypes.h>

#include "base/checked.h"
#include "codegen/renderer/walker.h"

static uint32_t kept_dims(const ap_loops *loops) {
  return ap_first_dims(loops->num_row_dims) & ~loops->reduced_rows;
}

/* Defines `row`, which counts the parts of each row of the result, `at` and the accumulator.
 * Returns the count of lanes. */
static const char *begin_items(ap_walker *k, int64_t terms, int64_t parts, int64_t lanes) {
  ap_writer *w = k->w;
  const ap_kernel_pass *pass = k->loops->passes;
  int64_t tiles = ap_max(ap_ceil_div(k->load.columns, lanes), 1);
  int64_t items_a_row = ap_times(w, parts, tiles);
  const char *rows = ap_say_product(w, k->loops->rows, kept_dims(k->loops));
  ap_launch_begin(w, ap_times(w, ap_times(w, k->load.rows, k->load.columns), ap_max(terms, 1)));
  w->idiom->for_items(w, ap_say_scaled(w, rows, items_a_row),
                      ap_times(w, k->load.rows, items_a_row), 1);
  ap_line(w, "const ap_i64 row = item / %" PRId64 ", at = item %% %" PRId64 " * %" PRId64 "LL;",
          tiles, tiles, lanes);
  if (pass->end.cut != AP_NO_CUT || k->load.columns == 0)
    ap_line(w, "if (at >= %s) continue;", ap_say_extent(w, pass->end));
  ap_write_state(k, 0, lanes);
  return ap_write_count(k, pass, lanes);
}

static const char *say_scratch(ap_walker *k) {
  return ap_say(k->w, "((%s *)scratch)", ap_state_of(k->loops->accumulators[0]).scratch_type);
}

static void end_items(ap_walker *k, int64_t lanes, const char *count, bool is_partial) {
  ap_writer *w = k->w;
  int result = k->loops->num_buffers - 1;
  ap_extent width = k->loops->passes->end;
  const char *to =
      ap_say(w, "(%s + row * %s + at)", is_partial ? say_scratch(k) : ap_say(w, "b%d", result),
             ap_say_extent(w, width));
  if (w->idiom->has_threads && width.cut == AP_NO_CUT && width.largest % lanes == 0) {
    ap_line(w, "ap_pack<%s, %" PRId64 "> out;",
            is_partial ? ap_state_of(k->loops->accumulators[0]).scratch_type
                       : ap_element_type(k->loops->buffers[result].dtype),
            lanes);
    ap_line(w, "AP_FOR_LANES(lane, %" PRId64 ", %s) out.lanes[lane] = a0[lane];", lanes, count);
    ap_line(w, "ap_store(%s, out, %s);", to, count);
  } else {
    ap_line(w, "AP_FOR_LANES(lane, %" PRId64 ", %s) %s[lane] = %s;", lanes, count, to,
            is_partial ? "a0[lane]" : ap_say_element(k, result, AP_F32, "a0[lane]"));
  }
  ap_launch_end(w);
}

static void write_terms(ap_walker *k, int64_t lanes, int64_t parts, int64_t span) {
  ap_writer *w = k->w;
  const ap_loops *loops = k->loops;
  const char *count = begin_items(k, k->load.terms, parts, lanes);
  const char *terms = ap_say_product(w, loops->rows, loops->reduced_rows);
  if (parts > 1) {
    ap_write_row_indices(k, kept_dims(loops), ap_say(w, "row / %" PRId64, parts));
    ap_line(w, "const ap_i64 first = row %% %" PRId64 " * %" PRId64 ";", parts, span);
    terms = ap_say(w, "ap_min_i64(first + %" PRId64 ", %s)", span, terms);
  } else {
    ap_write_row_indices(k, kept_dims(loops), "row");
  }
  ap_open(w, "for (ap_i64 term = %s; term < %s; term++)", parts > 1 ? "first" : "0", terms);
  if (!w->idiom->has_threads)
    ap_line(w, "AP_KEEP_TURNS_APART;");
  ap_write_row_indices(k, loops->reduced_rows, "term");
  for (int i = 0; i < loops->passes->num_nodes; i++)
    ap_write_node(k, loops->passes->first_node + i);
  ap_write_lanes(k, loops->passes, lanes, count, "lane");
  ap_close(w);
  end_items(k, lanes, count, parts > 1);
}

static void write_parts(ap_walker *k, int64_t lanes, int64_t parts) {
  ap_writer *w = k->w;
  const char *count = begin_items(k, parts, 1, lanes);
  ap_open(w,
          "for (ap_i64 part = 0; part < %" PRId64 "; part++) AP_FOR_LANES(lane, %" PRId64 ", %s)",
          parts, lanes, count);
  ap_write_combine(k, 0, "lane",
                   ap_say(w, "%s[(row * %" PRId64 " + part) * %s + at + lane]", say_scratch(k),
                          parts, ap_say_extent(w, k->loops->passes->end)));
  ap_close(w);
  end_items(k, lanes, count, false);
}

void ap_write_across_rows(ap_walker *k) {
  ap_writer *w = k->w;
  const ap_loops *loops = k->loops;
  k->load.rows = ap_largest_product(w, loops->rows, kept_dims(loops));
  k->load.terms = ap_largest_product(w, loops->rows, loops->reduced_rows);
  int64_t results = ap_times(w, k->load.rows, k->load.columns);
  k->load.can_split = results > 0 && loops->num_buffers < AP_MAX_KERNEL_BUFFERS;
  ap_sharing sharing = w->idiom->share_across(&k->load);
  int64_t terms = ap_max(k->load.terms, 1);
  int64_t span = ap_ceil_div(terms, sharing.parts), parts = ap_ceil_div(terms, span);
  if (parts > 1)
    w->out->scratch_bytes = ap_times(w, results, ap_times(w, parts, AP_SCRATCH_SLOT_BYTES));
  write_terms(k, sharing.lanes, parts, span);
  if (parts > 1)
    write_parts(k, w->idiom->has_threads ? 1 : sharing.lanes, parts);
}
