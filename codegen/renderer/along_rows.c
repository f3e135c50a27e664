/* The skeleton of fused loops that run along rows. An item is one part of one row.
 *
 * Teams cannot wait for each other. So where several share a row that has accumulators, each
 * *stage*, a run of passes that needs no accumulator of its own, is one launch. It leaves what each
 * part accumulated in scratch space, and later stages reduce that again, in a fixed order. */
#include <inttypes.h>

#include "base/checked.h"
#include "codegen/renderer/walker.h"

typedef struct skeleton {
  ap_walker *k;
  ap_sharing sharing;
  int64_t span; /* the columns of a part */
  int num_stages;
  int starts[AP_MAX_LAUNCHES + 1]; /* the first pass of each stage, then the end */
} skeleton;

/* Whether the passes begin..end-1 add to the accumulator or, for -1, store. */
static bool feeds(const ap_loops *loops, int begin, int end, int accumulator) {
  for (const ap_kernel_pass *pass = loops->passes + begin; pass < loops->passes + end; pass++)
    for (int i = 0; i < pass->num_sinks; i++)
      if (loops->sinks[pass->first_sink + i].accumulator == accumulator)
        return true;
  return false;
}

static bool is_read_of(const ap_walker *k, int node, int accumulator) {
  const ap_node *n = &k->loops->nodes[node];
  return k->is_live[node] && n->kind == AP_NODE_ACCUMULATOR && n->number == accumulator;
}

static bool needs_own_accumulator(const ap_walker *k, int stage_start, int p) {
  const ap_kernel_pass *pass = &k->loops->passes[p];
  for (int i = pass->first_node; i < pass->first_node + pass->num_nodes; i++) {
    int accumulator = k->loops->nodes[i].number;
    if (is_read_of(k, i, accumulator) && feeds(k->loops, stage_start, p, accumulator))
      return true;
  }
  return false;
}

/* All who share a row load what is not varying, and one of them may store over it, in place. */
static bool may_overwrite_shared(const ap_walker *k, const ap_kernel_pass *pass) {
  const ap_loops *loops = k->loops;
  for (int s = pass->first_sink; !pass->is_loop && s < pass->first_sink + pass->num_sinks; s++) {
    for (int i = 0; loops->sinks[s].accumulator < 0 && i < loops->num_nodes; i++) {
      const ap_node *node = &loops->nodes[i];
      if (k->is_live[i] && node->kind == AP_NODE_LOAD && !node->varying &&
          loops->buffers[node->access.buffer].dtype ==
              loops->buffers[loops->sinks[s].access.buffer].dtype)
        return true;
    }
  }
  return false;
}

/* Whether a pass needs all who share its row to be done with the earlier ones. Loops that begin at
 * different columns give a column to different lanes, so one may not store where another loads. */
static bool must_wait(const ap_loops *loops, int p) {
  const ap_kernel_pass *pass = &loops->passes[p];
  for (const ap_kernel_pass *earlier = loops->passes; earlier < pass; earlier++)
    if (pass->is_loop && earlier->is_loop && earlier->begin != pass->begin &&
        earlier->begin < pass->end.largest && pass->begin < earlier->end.largest &&
        feeds(loops, p, p + 1, -1))
      return true;
  return pass->reads_earlier_stores;
}

static int64_t loop_columns(const ap_loops *loops, int begin, int end) {
  int64_t columns = 0;
  for (const ap_kernel_pass *pass = loops->passes + begin; pass < loops->passes + end; pass++)
    if (pass->is_loop)
      columns += ap_max(pass->end.largest - pass->begin, 0);
  return columns;
}

/* False if several teams cannot share a row. */
static bool find_stages(skeleton *s) {
  const ap_loops *loops = s->k->loops;
  s->num_stages = 1;
  for (int p = 0; p < loops->num_passes; p++) {
    if (must_wait(loops, p))
      return false;
    if (needs_own_accumulator(s->k, s->starts[s->num_stages - 1], p)) {
      if (s->num_stages == AP_MAX_LAUNCHES)
        return false;
      s->starts[s->num_stages++] = p;
    }
  }
  s->starts[s->num_stages] = loops->num_passes;
  for (int stage = 0; stage < s->num_stages; stage++) {
    int begin = s->starts[stage], end = s->starts[stage + 1];
    bool is_alone = end == loops->num_passes && loop_columns(loops, begin, end) == 0;
    for (int p = begin; p < end && !is_alone; p++)
      if (may_overwrite_shared(s->k, &loops->passes[p]))
        return false;
    for (int a = 0; a < loops->num_accumulators; a++)
      if (feeds(loops, 0, begin, a) && feeds(loops, begin, end, a))
        return false;
  }
  return s->num_stages == 1 || loops->num_buffers < AP_MAX_KERNEL_BUFFERS;
}

static const char *say_member(const skeleton *s) { return s->sharing.team > 1 ? "member" : "0"; }

/* How many partial values of an accumulator an item holds. */
static int64_t holders(const skeleton *s) {
  return s->k->w->idiom->has_threads ? s->sharing.team : s->sharing.lanes;
}

static void write_fold(const skeleton *s, int accumulator) {
  ap_state state = ap_state_of(s->k->loops->accumulators[accumulator]);
  if (holders(s) > 1)
    ap_line(s->k->w, "AP_FOLD(%s, a%d, %" PRId64 ", %s);", state.type, accumulator, holders(s),
            state.combine);
}

static void write_barrier(const skeleton *s) {
  if (s->sharing.team > 1)
    ap_line(s->k->w, s->sharing.team > 32 ? "__syncthreads();" : "__syncwarp();");
}

static const char *say_partial(const skeleton *s, int accumulator, const char *part) {
  ap_writer *w = s->k->w;
  const ap_loops *loops = s->k->loops;
  const char *first =
      ap_say_scaled(w, "row", ap_times(w, loops->num_accumulators, s->sharing.parts));
  first = ap_say_sum(w, first, ap_say_number(w, ap_times(w, accumulator, s->sharing.parts)));
  return ap_say(w, "((%s *)scratch)[%s + %s]",
                ap_state_of(loops->accumulators[accumulator]).scratch_type, first, part);
}

static void write_loop(const skeleton *s, int p) {
  ap_walker *k = s->k;
  ap_writer *w = k->w;
  const ap_kernel_pass *pass = &k->loops->passes[p];
  int64_t columns = loop_columns(k->loops, p, p + 1), lanes = s->sharing.lanes;
  if (columns == 0)
    return;
  bool accumulates = false;
  for (int a = 0; a < k->loops->num_accumulators; a++)
    accumulates |= feeds(k->loops, p, p + 1, a);
  if (!w->idiom->has_threads && !accumulates)
    lanes = ap_min(s->span, columns);

  const char *first = ap_say_sum(w, ap_say_number(w, pass->begin),
                                 ap_say_scaled(w, s->sharing.parts > 1 ? "part" : "0", s->span));
  const char *at = ap_say_sum(w, first, ap_say_scaled(w, say_member(s), lanes));
  const char *end = ap_say_extent(w, pass->end);
  int64_t step = s->sharing.team * lanes;
  if (step >= ap_min(s->span, columns)) {
    ap_open(w, "if (%s < %s)", at, end);
    ap_line(w, "const ap_i64 at = %s;", at);
  } else {
    if (s->sharing.parts > 1)
      end = ap_say(w, "ap_min_i64(%s + %" PRId64 ", %s)", first, s->span, end);
    ap_open(w, "for (ap_i64 at = %s; at < %s; at += %" PRId64 ")", at, end, step);
  }
  ap_write_lanes(k, pass, lanes, ap_write_count(k, pass, lanes),
                 w->idiom->has_threads ? "0" : "lane");
  ap_close(w);
}

static void write_row_sinks(const skeleton *s, const ap_kernel_pass *pass, int64_t parts) {
  ap_writer *w = s->k->w;
  bool has_team = s->sharing.team > 1;
  if (pass->num_sinks == 0)
    return;
  if (may_overwrite_shared(s->k, pass))
    write_barrier(s);
  if (has_team || parts > 1)
    ap_open(w, "if (%s == 0)", ap_say_sum(w, parts > 1 ? "part" : "0", say_member(s)));
  ap_write_row_sinks(s->k, pass);
  if (has_team || parts > 1)
    ap_close(w);
}

/* Completes an accumulator that `node` is the first to read. */
static void write_first_read(const skeleton *s, int node, int stage_start) {
  ap_walker *k = s->k;
  int accumulator = k->loops->nodes[node].number;
  if (!is_read_of(k, node, accumulator))
    return;
  for (int i = 0; i < node; i++)
    if (is_read_of(k, i, accumulator))
      return;
  if (feeds(k->loops, 0, stage_start, accumulator)) {
    ap_open(k->w, "for (ap_i64 each = %s; each < %" PRId64 "; each += %" PRId64 ")", say_member(s),
            s->sharing.parts, s->sharing.team);
    ap_write_combine(k, accumulator, "0", say_partial(s, accumulator, "each"));
    ap_close(k->w);
  }
  write_fold(s, accumulator);
}

static void write_stage(const skeleton *s, int begin, int end) {
  ap_walker *k = s->k;
  ap_writer *w = k->w;
  const ap_loops *loops = k->loops;
  uint32_t dims = ap_first_dims(loops->num_row_dims);
  int64_t columns = loop_columns(loops, begin, end), team = s->sharing.team;
  bool is_last = end == loops->num_passes;
  int64_t parts = is_last && columns == 0 ? 1 : s->sharing.parts;

  ap_launch_begin(w, ap_times(w, k->load.rows, ap_max(columns, 1)));
  w->idiom->for_items(w, ap_say_scaled(w, ap_say_product(w, loops->rows, dims), parts),
                      ap_times(w, k->load.rows, parts), team);
  if (parts > 1)
    ap_line(w, "const ap_i64 row = item / %" PRId64 ", part = item %% %" PRId64 ";", parts, parts);
  else
    ap_line(w, "const ap_i64 row = item;");
  if (team > 1)
    ap_line(w, "const ap_i64 member = threadIdx.x %% %" PRId64 ";", team);
  ap_write_row_indices(k, dims, "row");
  for (int a = 0; a < loops->num_accumulators; a++)
    ap_write_state(k, a, w->idiom->has_threads ? 1 : s->sharing.lanes);

  for (int p = 0; p < end; p++) {
    const ap_kernel_pass *pass = &loops->passes[p];
    if (must_wait(loops, p))
      write_barrier(s);
    for (int i = pass->first_node; i < pass->first_node + pass->num_nodes; i++) {
      write_first_read(s, i, begin);
      ap_write_node(k, i);
    }
    if (p >= begin && pass->is_loop)
      write_loop(s, p);
    else if (p >= begin)
      write_row_sinks(s, pass, parts);
  }

  for (int a = 0; !is_last && a < loops->num_accumulators; a++) {
    if (!feeds(loops, begin, end, a))
      continue;
    write_fold(s, a);
    ap_line(w, "%s%s = a%d[0];", team > 1 ? "if (member == 0) " : "", say_partial(s, a, "part"), a);
  }
  ap_launch_end(w);
}

void ap_write_along_rows(ap_walker *k) {
  ap_writer *w = k->w;
  const ap_loops *loops = k->loops;
  skeleton s = {.k = k};
  k->load.rows = ap_largest_product(w, loops->rows, ap_first_dims(loops->num_row_dims));
  k->load.can_split = find_stages(&s);
  s.sharing = w->idiom->share_along(&k->load);
  int64_t columns = ap_max(k->load.columns, 1);
  s.span = ap_round_up(ap_ceil_div(columns, s.sharing.parts), s.sharing.team * s.sharing.lanes);
  s.sharing.parts = ap_ceil_div(columns, s.span);
  if (s.sharing.parts == 1) {
    s.num_stages = 1;
    s.starts[1] = loops->num_passes;
  }
  if (s.num_stages > 1)
    w->out->scratch_bytes = ap_times(w, ap_times(w, ap_max(k->load.rows, 1), s.sharing.parts),
                                     (int64_t)loops->num_accumulators * AP_SCRATCH_SLOT_BYTES);
  for (int stage = 0; stage < s.num_stages; stage++)
    write_stage(&s, s.starts[stage], s.starts[stage + 1]);
}
