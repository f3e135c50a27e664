/* The table of where the predicted time goes. */
#include "explain/explanation.h"

ap_status explain_times(explanation *s, ap_error *err) {
  static const table_column columns[] = {{"where it goes", false}, {"time", true}, {"share", true}};
  const ap_prediction *p = &s->schedule.prediction;
  const struct {
    const char *name;
    double seconds;
  } parts[] = {{"matrix products", p->work_seconds[AP_WORK_PRODUCT]},
               {"attention", p->work_seconds[AP_WORK_ATTENTION]},
               {"other kernels", p->work_seconds[AP_WORK_KERNEL]},
               {"communication that is not hidden", p->exposed_seconds},
               {"the pipeline's bubble", p->bubble_seconds}};
  table *t = &s->tables[TIME_TABLE];
  *t =
      (table){.title = phrase("A prediction for the cluster '%s': a step takes %s, at %.1f%% of "
                              "the peak rate",
                              p->cluster->name, seconds_phrase(p->step_seconds).text, 100 * p->mfu),
              .num_columns = AP_COUNT(columns),
              .columns = columns};
  for (int i = 0; i < AP_COUNT(parts); i++)
    if (parts[i].seconds > 0)
      AP_TRY_PUSH(
          &s->arena, &t->rows, err,
          (table_row){.cells = {phrase("%s", parts[i].name), seconds_phrase(parts[i].seconds),
                                phrase("%.1f%%", 100 * parts[i].seconds / p->step_seconds)}});
  t->footnote = ap_arena_printf(
      &s->arena, "It %s: a rank needs %s, and has %s for tensors.",
      p->fits ? "fits" : "does not fit", bytes_phrase(p->peak_bytes).text,
      amount_phrase(p->cluster->memory_bytes - p->cluster->reserved_bytes, "B").text);
  return t->footnote ? AP_OK : ap_out_of_memory(err);
}
