/* Chooses where to cut a program into chunks. Each cut aims at the chunk's share of the work
 * that its stage has yet to get, and moves within that share's neighbourhood to where few bytes
 * cross. */
#include <inttypes.h>
#include <math.h>

#include "base/checked.h"
#include "passes/pipeline/pipeline.h"
#include "passes/work.h"

/* One more tensor across a cut is worth this share of a chunk's work, and a cut inside a layer a
 * little, since it splits a recomputed segment. */
static const double CROSSING_WEIGHT = 0.3, INSIDE_LAYER_WEIGHT = 0.02, NEIGHBOURHOOD = 0.5;

/* Position i is just before the i-th op that counts. */
typedef struct position {
  double work_before, crossing_bytes;
  bool starts_layer;
} position;

/* In nanoseconds. The op is not yet split, so its own size says nothing of its rate. One that fuses
 * with others counts only its arithmetic, so dropout does not move the cuts from evaluation's. */
static double work_of(const ap_op *op, const ap_option_values *options) {
  ap_work work = ap_work_of(op, options);
  if (!op->def->flops && op->def->form != AP_FORM_COMPOSITE && op->def->form != AP_FORM_KERNEL)
    work =
        (ap_work){.kind = AP_WORK_PRODUCT,
                  .precision = ap_precision_of(options->amp ? AP_BF16 : AP_F32, options->switches),
                  .flops = 1 + (double)ap_type_elements(ap_result_of(op))};
  return 1e9 * ap_least_seconds(ap_cluster_in(options), work);
}

static ap_status measure(const ap_graph *graph, const ap_option_values *options, const bool *counts,
                         position *positions, int64_t *out_count) {
  int64_t *place, *last_use, count = 0;
  MlirOperation previous = {0};
  AP_TRY_NEW(&graph->program->arena, place, graph->num_ops, &graph->program->error);
  AP_TRY_NEW(&graph->program->arena, last_use, graph->num_ops, &graph->program->error);
  for (int64_t i = 0; i < graph->num_ops; i++) {
    const ap_graph_op *node = &graph->ops[i];
    if (!counts[i])
      continue;
    last_use[i] = place[i] = count;
    positions[count].starts_layer =
        !previous.ptr || !mlirStringRefEqual(ap_layer_of(previous), ap_layer_of(node->op.handle));
    positions[count + 1].work_before = positions[count].work_before + work_of(&node->op, options);
    for (int j = 0; j < node->op.num_operands; j++)
      if (node->values[j]->born >= 0)
        last_use[node->values[j]->born] = count;
    previous = node->op.handle;
    count++;
  }
  for (int64_t i = 0; i < graph->num_ops; i++)
    if (counts[i] && last_use[i] > place[i]) {
      positions[place[i] + 1].crossing_bytes +=
          ap_type_whole_bytes(ap_result_of(&graph->ops[i].op));
      positions[last_use[i] + 1].crossing_bytes -=
          ap_type_whole_bytes(ap_result_of(&graph->ops[i].op));
    }
  for (int64_t i = 1; i <= count; i++)
    positions[i].crossing_bytes += positions[i - 1].crossing_bytes;
  *out_count = count;
  return AP_OK;
}

/* The positions at which a chunk may end. */
typedef struct limits {
  int64_t first, last;
} limits;

/* Each op that is tied to a stage joins the first chunk there that is not before the last op's. */
static ap_status find_limits(const ap_graph *graph, const bool *counts, const int64_t *stages,
                             ap_chunk_order placement, limits *ends) {
  int64_t chunk = 0, place = 0, num_chunks = placement.num_chunks;
  for (int64_t i = 0; i < num_chunks; i++)
    ends[i] = (limits){0, INT64_MAX};
  for (int64_t i = 0; i < graph->num_ops; place += counts[i++]) {
    if (!counts[i] || stages[i] < 0)
      continue;
    for (; chunk < num_chunks && ap_stage_of_chunk(placement, chunk) != stages[i]; chunk++)
      ends[chunk].last = place;
    if (chunk == num_chunks)
      return ap_fail_at(graph->program, mlirOperationGetLocation(graph->ops[i].op.handle),
                        "this op reads a weight that the session holds on an earlier stage");
    ends[chunk].first = place + 1;
  }
  return AP_OK;
}

/* The end of the chunk that starts at `start`, with `left` chunks to go, itself included. */
static int64_t choose_cut(const position *positions, int64_t count, int64_t start, int64_t left,
                          double share, limits end) {
  double aim = positions[start].work_before + share;
  int64_t first = start + 1, last = first;
  while (last < count - (left - 1) && positions[last].work_before < aim + NEIGHBOURHOOD * share)
    last++;
  while (first < last && positions[first + 1].work_before < aim - NEIGHBOURHOOD * share)
    first++;
  if (end.last < INT64_MAX) {
    first = ap_max(start + 1, end.first);
    last = ap_max(first, ap_min(end.last, count - (left - 1)));
  }
  double fewest = INFINITY, best_cost = INFINITY;
  for (int64_t i = first; i <= last; i++)
    fewest = fmin(fewest, fmax(positions[i].crossing_bytes, 1));
  int64_t best = first;
  for (int64_t i = first; i <= last; i++) {
    double cost = fabs(positions[i].work_before - aim) / share +
                  CROSSING_WEIGHT * log2(fmax(positions[i].crossing_bytes, 1) / fewest) +
                  (positions[i].starts_layer ? 0 : INSIDE_LAYER_WEIGHT);
    if (cost < best_cost) {
      best_cost = cost;
      best = i;
    }
  }
  return best;
}

/* The stages that have chunks to come should end with equal work. */
static double share_of(double total, const double *given, ap_chunk_order p, int64_t chunk) {
  for (int64_t last = p.num_chunks - p.num_stages; last < chunk; last++)
    total -= given[ap_stage_of_chunk(p, last)];
  double lacking = total / (double)ap_min(p.num_stages, p.num_chunks - chunk) -
                   given[ap_stage_of_chunk(p, chunk)];
  return fmax(lacking / (double)ap_ceil_div(p.num_chunks - chunk, p.num_stages), 1e-9);
}

ap_status ap_balance_chunks(const ap_graph *graph, const ap_option_values *options,
                            const bool *counts, const int64_t *stages, ap_chunk_order placement,
                            int64_t *out_chunks) {
  ap_program *program = graph->program;
  position *positions;
  int64_t count, num_chunks = placement.num_chunks;
  AP_TRY_NEW(&program->arena, positions, graph->num_ops + 2, &program->error);
  AP_TRY(measure(graph, options, counts, positions, &count));
  if (count < num_chunks)
    return ap_fail(&program->error, AP_INVALID,
                   "the pipeline has %" PRId64 " chunks, but the program only %" PRId64
                   " ops to share out",
                   num_chunks, count);
  limits *ends;
  AP_TRY_NEW(&program->arena, ends, num_chunks, &program->error);
  AP_TRY(find_limits(graph, counts, stages, placement, ends));
  double *given; /* by stage */
  AP_TRY_NEW(&program->arena, given, placement.num_stages, &program->error);
  int64_t chunk = -1, end = 0, place = 0;
  for (int64_t i = 0; i < graph->num_ops; i++) {
    if (!counts[i])
      continue;
    if (place++ == end) {
      int64_t start = end, left = num_chunks - ++chunk;
      double share = share_of(positions[count].work_before, given, placement, chunk);
      end = left == 1 ? count : choose_cut(positions, count, start, left, share, ends[chunk]);
      given[ap_stage_of_chunk(placement, chunk)] +=
          positions[end].work_before - positions[start].work_before;
    }
    out_chunks[i] = chunk;
  }
  return AP_OK;
}
