/* The public way to what `autopar explain` says. */
#include <inttypes.h>
#include <stdlib.h>

#include "autopar/runtime.h"
#include "explain/explanation.h"

ap_status print_to_text(printer *print, const void *subject, ap_error *err, char **out_text) {
  size_t length;
  FILE *stream = open_memstream(out_text, &length);
  if (!stream)
    return ap_out_of_memory(err);
  print(subject, stream);
  bool failed = ferror(stream);
  if (fclose(stream) == 0 && !failed)
    return AP_OK;
  free(*out_text);
  *out_text = NULL;
  return ap_out_of_memory(err);
}

static void print_explanation(const void *found, FILE *stream) { explanation_print(found, stream); }

ap_status ap_plan_explain(const ap_plan *plan, const char *name, int64_t rank, ap_error *err,
                          char **out_text) {
  *out_text = NULL;
  if (rank < AP_ALL_RANKS || rank >= plan->world_size)
    return ap_fail(err, AP_BAD_OPTION, "rank %" PRId64 ": the plan has ranks 0 to %" PRId64, rank,
                   plan->world_size - 1);
  explanation found;
  ap_status status = explain_plan(plan, name, rank, err, &found);
  if (status == AP_OK)
    status = print_to_text(print_explanation, &found, err, out_text);
  ap_arena_release(&found.arena);
  return status;
}

const char *ap_plan_warning(const ap_plan *plan, int64_t index) {
  return index >= 0 && index < plan->num_warnings ? plan->warnings[index] : NULL;
}
