#include "explain/explanation.h"

#include <inttypes.h>
#include <string.h>

#include "autopar/runtime.h"
#include "base/checked.h"
#include "base/map.h"
#include "runtime/io/ties.h"
#include "runtime/plan/query.h"

const role_info roles[NUM_ROLES] = {{'P', "preparation"},
                                    {'F', "forward"},
                                    {'B', "backward"},
                                    {'W', "weight gradients"},
                                    {'O', "optimizer"}};

static const char *summarize(explanation *s) {
  const ap_plan *plan = s->plan;
  ap_text text = {0};
  ap_text_printf(&text, "%s on %" PRId64 " %s rank%s",
                 plan->trains ? "A training step" : "A forward pass", plan->world_size,
                 plan->target == AP_TARGET_CUDA ? "CUDA" : "CPU", plan->world_size == 1 ? "" : "s");
  if (plan->num_programs > 1)
    ap_text_printf(&text, " in %" PRId64 " stages", plan->num_programs);
  for (int axis = 0; plan->num_meshes == 1 && plan->world_size > 1 && axis < plan->meshes->num_axes;
       axis++)
    ap_text_printf(&text, "%s%s=%" PRId64 "%s", axis ? ", " : " (", plan->meshes->axis_names[axis],
                   plan->meshes->shape[axis], axis == plan->meshes->num_axes - 1 ? ")" : "");
  ap_text_puts(&text, ".");
  return ap_text_finish(&text, &s->arena);
}

/* Layout rules are left out, since they are long and the collectives show their effect. */
static const char *list_flags(explanation *s) {
  ap_text text = {0};
  ap_text_puts(&text, "");
  for (int64_t i = 0; i < s->plan->num_settings; i++) {
    const ap_setting *setting = &s->plan->settings[i];
    if (strcmp(setting->name, "shard") == 0 || ap_tied_argument(setting))
      continue;
    ap_text_printf(&text, "%s--%s", text.length > 0 ? " " : "", setting->name);
    if (strcmp(setting->value, "true") != 0)
      ap_text_printf(&text, "=%s", setting->value);
  }
  return ap_text_finish(&text, &s->arena);
}

static ap_status view_role(explanation *s, int role, ap_error *err) {
  const ap_plan *plan = s->plan;
  ap_plan *view = &s->by_role[role];
  *view = *plan;
  AP_TRY_NEW(&s->arena, view->programs, plan->num_programs, err);
  for (int64_t i = 0; i < plan->num_programs; i++) {
    const ap_plan_program *program = &plan->programs[i];
    AP_VEC(ap_job) jobs = {0};
    for (int64_t j = 0; j < program->num_jobs; j++)
      if (s->schedule.lanes[i].roles[j] == roles[role].kind)
        AP_TRY_PUSH(&s->arena, &jobs, err, program->jobs[j]);
    view->programs[i] = *program;
    view->programs[i].jobs = jobs.items;
    view->programs[i].num_jobs = jobs.count;
  }
  return AP_OK;
}

static table_row row_of(const ap_figures *figures) {
  int64_t calls = 0;
  for (int kind = 0; kind < AP_NUM_COLLECTIVES; kind++)
    calls += figures->collectives[kind];
  return (table_row){.cells = {[1] = phrase("%" PRId64, calls),
                               bytes_phrase(figures->received_bytes),
                               amount_phrase((double)figures->matmul_flops, "FLOP"),
                               bytes_phrase(figures->state_bytes),
                               bytes_phrase(figures->peak_bytes)}};
}

/* Ranks whose figures read the same. */
typedef struct rank_class {
  table_row row;
  rank_list ranks;
} rank_class;

typedef struct rank_classes {
  ap_forecast forecast;
  ap_map by_text;
  AP_VEC(rank_class *) classes;
  int64_t busiest;
  ap_figures latest; /* of the rank before, whose class most ranks share */
  rank_class *latest_class;
} rank_classes;

/* NULL if memory ran out. */
static rank_class *class_of(explanation *s, rank_classes *c, const ap_figures *figures) {
  table_row row = row_of(figures);
  ap_phrase key = {""};
  for (int i = 0; i < MOST_COLUMNS; i++)
    key = phrase("%s|%s", key.text, row.cells[i].text);
  bool is_new;
  rank_class *class =
      ap_map_insert(&c->by_text, &s->arena, key.text, strlen(key.text), sizeof *class, &is_new);
  if (!class || (is_new && !AP_PUSH(&s->arena, &c->classes, class)))
    return NULL;
  class->row = row;
  return class;
}

static ap_status count_rank(explanation *s, rank_classes *c, int64_t rank, ap_error *err) {
  ap_figures figures;
  AP_TRY(ap_forecast_rank(&c->forecast, rank, err, &figures));
  if (figures.received_bytes > s->most.received_bytes || c->busiest < 0)
    c->busiest = rank;
  s->most.received_bytes = ap_max(s->most.received_bytes, figures.received_bytes);
  s->most.state_bytes = ap_max(s->most.state_bytes, figures.state_bytes);
  s->most.peak_bytes = ap_max(s->most.peak_bytes, figures.peak_bytes);
  if (!c->latest_class || memcmp(&figures, &c->latest, sizeof figures) != 0)
    c->latest_class = class_of(s, c, &figures);
  c->latest = figures;
  return c->latest_class && AP_PUSH(&s->arena, &c->latest_class->ranks, rank)
             ? AP_OK
             : ap_out_of_memory(err);
}

static ap_status tabulate_ranks(explanation *s, rank_classes *c, ap_error *err) {
  enum { MOST_ROWS = 40 };
  static const table_column columns[] = {{"ranks", false}, {"calls", true}, {"received", true},
                                         {"matmul", true}, {"state", true}, {"peak", true}};
  table *t = &s->tables[RANK_TABLE];
  *t = (table){
      .title = {"Each rank, in a step"}, .num_columns = AP_COUNT(columns), .columns = columns};
  int64_t end = s->rank == AP_ALL_RANKS ? s->plan->world_size : s->rank + 1;
  for (int64_t rank = ap_max(s->rank, 0); rank < end; rank++)
    AP_TRY(count_rank(s, c, rank, err));
  for (int64_t i = 0; i < ap_min(c->classes.count, MOST_ROWS); i++) {
    rank_class *class = c->classes.items[i];
    class->row.cells[0] = ranks_phrase(&class->ranks);
    AP_TRY_PUSH(&s->arena, &t->rows, err, class->row);
  }
  if (c->classes.count <= MOST_ROWS)
    return AP_OK;
  t->footnote = ap_arena_printf(
      &s->arena,
      "%" PRId64
      " more rows are left out; see --rank or --json. No rank receives over %s or holds over %s.",
      c->classes.count - MOST_ROWS, bytes_phrase(s->most.received_bytes).text,
      bytes_phrase(s->most.peak_bytes).text);
  return t->footnote ? AP_OK : ap_out_of_memory(err);
}

static ap_status tabulate_roles(explanation *s, int64_t rank, ap_error *err) {
  static const table_column columns[] = {
      {"role", false}, {"calls", true}, {"received", true}, {"matmul", true}};
  table *t = &s->tables[ROLE_TABLE];
  bool is_one_of_many = s->tables[RANK_TABLE].rows.count > 1;
  *t = (table){.title = phrase("Rank %" PRId64 "%s by role", rank,
                               is_one_of_many ? ", which receives the most," : ""),
               .num_columns = AP_COUNT(columns),
               .columns = columns};
  for (int role = 0; role < NUM_ROLES; role++) {
    const ap_plan_program *program = ap_plan_program_of(&s->by_role[role], rank);
    if (!program || program->num_jobs == 0)
      continue;
    ap_figures figures;
    ap_forecast forecast = {.plan = &s->by_role[role]};
    ap_status status = ap_forecast_rank(&forecast, rank, err, &figures);
    ap_arena_release(&forecast.arena);
    AP_TRY(status);
    table_row row = row_of(&figures);
    row.cells[0] = phrase("%s", roles[role].name);
    AP_TRY_PUSH(&s->arena, &t->rows, err, row);
  }
  return AP_OK;
}

ap_status explain_plan(const ap_plan *plan, const char *name, int64_t rank, ap_error *err,
                       explanation *out_explanation) {
  explanation *s = out_explanation;
  *s = (explanation){.plan = plan, .name = name, .rank = rank};
  s->summary = summarize(s);
  s->flags = list_flags(s);
  if (!s->summary || !s->flags)
    return ap_out_of_memory(err);
  AP_TRY_NEW(&s->arena, s->ranks, plan->num_programs, err);
  for (int64_t i = 0; i < plan->world_size; i++) {
    const ap_plan_program *program = ap_plan_program_of(plan, i);
    if (program)
      AP_TRY_PUSH(&s->arena, &s->ranks[program - plan->programs], err, i);
  }
  AP_TRY(schedule_simulate(plan, &s->arena, err, &s->schedule));
  for (int role = 0; role < NUM_ROLES; role++)
    AP_TRY(view_role(s, role, err));

  rank_classes c = {.forecast = {.plan = plan}, .busiest = -1};
  ap_status status = tabulate_ranks(s, &c, err);
  ap_arena_release(&c.forecast.arena);
  AP_TRY(status);
  AP_TRY(tabulate_roles(s, c.busiest, err));
  AP_TRY(explain_times(s, err));
  AP_TRY(explain_fallbacks(s, err));
  return explain_collectives(s, err);
}
