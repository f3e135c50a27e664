/* The table of the ops that run in a generated kernel although the target has a library for their
 * kind, with a row for each reason. */
#include <inttypes.h>
#include <string.h>

#include "autopar/runtime.h"
#include "base/map.h"
#include "explain/explanation.h"
#include "runtime/plan/query.h"

typedef struct reason {
  int64_t row;
  const ap_plan_program *program; /* the one in hand */
  int64_t times, most_times;
} reason;

static ap_status add_program(explanation *s, const ap_plan_program *program, ap_map *reasons,
                             ap_error *err) {
  table *t = &s->tables[KERNEL_TABLE];
  const int64_t *runs = ap_count_runs(program, &s->arena);
  if (!runs)
    return ap_out_of_memory(err);
  for (int64_t i = 0; i < program->num_instructions; i++) {
    const ap_instruction *launch = &program->instructions[i];
    if (!launch->refusal || !*launch->refusal || runs[i] == 0)
      continue;
    bool added;
    reason *r = ap_map_insert(reasons, &s->arena, launch->refusal, strlen(launch->refusal),
                              sizeof *r, &added);
    if (!r)
      return ap_out_of_memory(err);
    if (added) {
      r->row = t->rows.count;
      AP_TRY_PUSH(&s->arena, &t->rows, err,
                  (table_row){.cells[1] = line_phrase(launch->location), .note = launch->refusal});
    }
    r->times = runs[i] + (r->program == program ? r->times : 0);
    r->program = program;
    r->most_times = ap_max(r->most_times, r->times);
    t->rows.items[r->row].cells[0] = phrase("%" PRId64, r->most_times);
  }
  return AP_OK;
}

ap_status explain_fallbacks(explanation *s, ap_error *err) {
  static const table_column columns[] = {{"times", true}, {"first at", false}};
  s->tables[KERNEL_TABLE] =
      (table){.title = {"Ops that run in a generated kernel instead of a library, and why"},
              .num_columns = AP_COUNT(columns),
              .columns = columns};
  ap_map reasons = {0};
  const ap_plan *plan = s->plan;
  for (const ap_plan_program *p = plan->programs; p < plan->programs + plan->num_programs; p++)
    if (s->rank == AP_ALL_RANKS || p == ap_plan_program_of(plan, s->rank))
      AP_TRY(add_program(s, p, &reasons, err));
  return AP_OK;
}
