#include "search/ranking.h"

#include <inttypes.h>
#include <stdlib.h>

#include "explain/explanation.h"
#include "explain/report_parts.h"
#include "search/strategy.h"

ap_status ap_add_candidate(ap_search *search, ap_candidate *candidate, ap_error *err) {
  candidate->prediction.programs = NULL;
  candidate->prediction.cluster = &search->cluster;
  AP_TRY_PUSH(&search->arena, &search->candidates, err, *candidate);
  ap_candidate *at = &search->candidates.items[search->candidates.count - 1];
  double seconds = candidate->prediction.step_seconds;
  for (; at > search->candidates.items && at[-1].prediction.step_seconds > seconds; at--)
    *at = at[-1];
  *at = *candidate;
  *candidate = (ap_candidate){0};
  return AP_OK;
}

void ap_candidate_release(ap_candidate *candidate) {
  ap_options_destroy(candidate->options);
  json_decref(candidate->strategy);
  *candidate = (ap_candidate){0};
}

void ap_search_destroy(ap_search *search) {
  for (int64_t i = 0; search && i < search->candidates.count; i++)
    ap_candidate_release(&search->candidates.items[i]);
  if (search)
    ap_arena_release(&search->arena);
  free(search);
}

ap_status ap_search_best(const ap_search *search, ap_error *err, ap_options **out_options) {
  ap_status status = ap_options_create(err, out_options);
  if (status == AP_OK)
    status = ap_options_extend(*out_options, search->candidates.items->options, err);
  if (status != AP_OK) {
    ap_options_destroy(*out_options);
    *out_options = NULL;
  }
  return status;
}

ap_status ap_search_report(const ap_search *search, ap_error *err, char **out_json) {
  json_t *list = json_array();
  int failed = 0;
  for (int64_t i = 0; i < search->candidates.count; i++) {
    const ap_candidate *c = &search->candidates.items[i];
    failed |=
        json_array_append_new(list, json_pack("{sOsosI}", "strategy", c->strategy, "predicted",
                                              ap_describe_prediction(&c->prediction), "peak_bytes",
                                              (json_int_t)c->prediction.peak_bytes));
  }
  json_t *report = json_pack("{so}", "candidates", list);
  *out_json = failed ? NULL : json_dumps(report, JSON_REAL_PRECISION(9));
  json_decref(report);
  return *out_json ? AP_OK : ap_out_of_memory(err);
}

static ap_status tabulate(const ap_search *search, ap_arena *arena, ap_error *err, table *t) {
  static const table_column columns[] = {{"", true},        {"step", true},   {"utilisation", true},
                                         {"exposed", true}, {"bubble", true}, {"peak", true}};
  *t = (table){.title = phrase("Predictions for %" PRId64
                               " rank%s of the cluster '%s', the fastest first",
                               search->ranks, search->ranks == 1 ? "" : "s", search->cluster.name),
               .num_columns = AP_COUNT(columns),
               .columns = columns};
  for (int64_t i = 0; i < search->candidates.count; i++) {
    const ap_prediction *p = &search->candidates.items[i].prediction;
    ap_text flags = {0};
    ap_describe_flags(search->candidates.items[i].options, &flags);
    table_row row = {.cells = {phrase("%" PRId64, i + 1), seconds_phrase(p->step_seconds),
                               phrase("%.1f%%", 100 * p->mfu), seconds_phrase(p->exposed_seconds),
                               seconds_phrase(p->bubble_seconds), bytes_phrase(p->peak_bytes)},
                     .note = ap_text_finish(&flags, arena)};
    if (!row.note || !AP_PUSH(arena, &t->rows, row))
      return ap_out_of_memory(err);
  }
  t->footnote =
      ap_arena_printf(arena,
                      "Of %" PRId64 " strategies, %" PRId64
                      " were compiled. --json gives all flags, and --auto takes the first.",
                      search->num_estimated, search->num_compiled);
  return t->footnote ? AP_OK : ap_out_of_memory(err);
}

static void print(const void *t, FILE *stream) { table_print(stream, t); }

ap_status ap_search_explain(const ap_search *search, ap_error *err, char **out_text) {
  ap_arena arena = {0};
  table t;
  *out_text = NULL;
  ap_status status = tabulate(search, &arena, err, &t);
  if (status == AP_OK)
    status = print_to_text(print, &t, err, out_text);
  ap_arena_release(&arena);
  return status;
}
