/* The table of collectives. Those of one role that read the same, but for the numbers inside names,
 * share a row, whatever their layer, micro-batch or stage. A row has the figures of the rank that
 * receives the most by it. */
#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "autopar/runtime.h"
#include "base/map.h"
#include "explain/explanation.h"
#include "runtime/plan/rounds.h"

/* The rank table has refused any plan whose figures overflow. */
typedef struct load {
  int64_t times, bytes;
} load;

typedef struct family {
  int64_t order; /* of first appearance */
  const ap_instruction *first;
  ap_phrase axes, shape;
  char *cause; /* with a '*' for each number that varies */
  bool is_bucketed;
  load heaviest, current;
} family;

/* A program's collectives of one family and one pair of types. */
typedef struct tally {
  family *family;
  const ap_instruction *instruction;
  const ap_type *from, *to;
  ap_step step;
  int64_t times;
} tally;

typedef struct gathering {
  explanation *explanation;
  ap_map families_by_text, tallies_by_types;
  AP_VEC(family *) families;
  AP_VEC(tally *) tallies;
} gathering;

/* The length of the number at `at` if it is part of a name, as in "layers.12"; otherwise 0. */
static size_t number_in_name(const char *text, const char *at) {
  bool in_name = at > text && (isalpha((unsigned char)at[-1]) || at[-1] == '.' || at[-1] == '_');
  return !in_name ? 0 : *at == '*' ? 1 : strspn(at, "0123456789");
}

static void append_without_numbers(ap_text *key, const char *text) {
  for (const char *at = text; *at;) {
    size_t length = number_in_name(text, at);
    ap_text_append(key, length ? "*" : at, 1);
    at += length ? length : 1;
  }
}

/* The two are the same but for such numbers. */
static void mask_differences(char *kept, const char *other) {
  for (char *at = kept; *at;) {
    size_t length = number_in_name(kept, at);
    if (length == 0) {
      at++, other++;
      continue;
    }
    size_t other_length = *other == '*' ? 1 : strspn(other, "0123456789");
    if (length != other_length || memcmp(at, other, length) != 0) {
      memmove(at + 1, at + length, strlen(at + length) + 1);
      *at = '*';
      length = 1;
    }
    at += length;
    other += other_length;
  }
}

/* For an exchange, the axes whose use changes. */
static ap_phrase axes_phrase(const ap_step *step, const ap_type *from, const ap_type *to) {
  ap_axes axes = step->group;
  if (step->kind == AP_STEP_EXCHANGE) {
    if (from->layout.mesh != to->layout.mesh)
      return phrase("meshes");
    ap_axis_set changed = ap_axes_set(axes);
    for (int dim = 0; dim < from->rank; dim++)
      if (from->layout.dims[dim] != to->layout.dims[dim])
        changed |= ap_axes_set(from->layout.dims[dim]) | ap_axes_set(to->layout.dims[dim]);
    axes = ap_axes_of(changed);
  }
  ap_text text = {0};
  ap_axes_print(&text, to->layout.mesh, axes);
  ap_phrase made = phrase("%s", text.failed ? "?" : text.data);
  ap_text_release(&text);
  return made;
}

/* NULL if memory ran out. */
static family *family_of(gathering *g, const ap_instruction *instruction, const tally *t) {
  ap_arena *arena = &g->explanation->arena;
  ap_phrase axes = axes_phrase(&t->step, t->from, t->to), shape = ap_shape_phrase(t->from);
  ap_phrase change =
      phrase("%s -> %s", ap_layout_phrase(t->from).text, ap_layout_phrase(t->to).text);
  const char *cause = instruction->cause && *instruction->cause ? instruction->cause : change.text;
  ap_text key = {0};
  ap_text_printf(&key, "%d %s %s %s ", t->step.kind, axes.text, shape.text, change.text);
  append_without_numbers(&key, cause);
  bool is_new;
  family *f = key.failed ? NULL
                         : ap_map_insert(&g->families_by_text, arena, key.data, key.length,
                                         sizeof *f, &is_new);
  ap_text_release(&key);
  if (!f)
    return NULL;
  if (!is_new) {
    mask_differences(f->cause, cause);
    return f;
  }
  *f = (family){.order = g->families.count,
                .first = instruction,
                .axes = axes,
                .shape = shape,
                .cause = ap_arena_string(arena, cause, strlen(cause))};
  return f->cause && AP_PUSH(arena, &g->families, f) ? f : NULL;
}

static ap_status add_collective(gathering *g, const ap_plan_program *program, int64_t index,
                                int64_t times, ap_error *err) {
  explanation *s = g->explanation;
  const ap_instruction *instruction = &program->instructions[index];
  tally found = {.instruction = instruction,
                 .from = ap_operand_type(s->plan, program, instruction, 0),
                 .to = ap_operand_type(s->plan, program, instruction, 1)};
  ap_collective_step(instruction, found.from, found.to, &found.step);
  found.family = family_of(g, instruction, &found);
  const void *key[] = {found.family, found.from, found.to};
  bool is_new;
  tally *t = ap_map_insert(&g->tallies_by_types, &s->arena, key, sizeof key, sizeof *t, &is_new);
  if (!found.family || !t || (is_new && !AP_PUSH(&s->arena, &g->tallies, t)))
    return ap_out_of_memory(err);
  found.family->is_bucketed |= instruction->joins_next || (index > 0 && instruction[-1].joins_next);
  found.times = t->times + times;
  *t = found;
  return AP_OK;
}

static void weigh_rank(const gathering *g, int64_t rank) {
  for (int64_t i = 0; i < g->tallies.count; i++)
    g->tallies.items[i]->family->current = (load){0};
  for (int64_t i = 0; i < g->tallies.count; i++) {
    const tally *t = g->tallies.items[i];
    family *f = t->family;
    int64_t bytes =
        ap_received_by(g->explanation->plan, t->instruction, &t->step, t->from, t->to, rank);
    f->current.times += bytes > 0 ? t->times : 0;
    f->current.bytes += bytes * t->times;
    if (f->current.bytes > f->heaviest.bytes)
      f->heaviest = f->current;
  }
}

static ap_status add_program(gathering *g, const ap_plan_program *program, const rank_list *ranks,
                             ap_error *err) {
  explanation *s = g->explanation;
  const int64_t *runs = ap_count_runs(program, &s->arena);
  if (!runs)
    return ap_out_of_memory(err);
  g->tallies_by_types = (ap_map){0};
  g->tallies.count = 0;
  for (int64_t i = 0; i < program->num_instructions; i++)
    if (runs[i] > 0 && program->instructions[i].opcode == AP_OP_COLLECTIVE &&
        !ap_is_overflow(&program->instructions[i]))
      AP_TRY(add_collective(g, program, i, runs[i], err));
  for (int64_t i = 0; i < ranks->count; i++)
    if (s->rank == AP_ALL_RANKS || s->rank == ranks->items[i])
      weigh_rank(g, ranks->items[i]);
  return AP_OK;
}

static int compare_heaviest_first(const void *a, const void *b) {
  const family *x = *(family *const *)a, *y = *(family *const *)b;
  if (x->heaviest.bytes != y->heaviest.bytes)
    return x->heaviest.bytes > y->heaviest.bytes ? -1 : 1;
  return x->order < y->order ? -1 : 1;
}

static ap_status add_role(explanation *s, int role, table *t, ap_error *err) {
  gathering g = {.explanation = s};
  for (int64_t i = 0; i < s->plan->num_programs; i++)
    AP_TRY(add_program(&g, &s->by_role[role].programs[i], &s->ranks[i], err));
  if (g.families.count > 0)
    qsort((void *)g.families.items, (size_t)g.families.count, sizeof(family *),
          compare_heaviest_first);
  for (int64_t i = 0; i < g.families.count && g.families.items[i]->heaviest.bytes > 0; i++) {
    const family *f = g.families.items[i];
    if (f->is_bucketed)
      t->footnote = "+ marks a bucket, in which several tensors share one call.";
    AP_TRY_PUSH(
        &s->arena, &t->rows, err,
        (table_row){
            .section = i == 0 ? roles[role].name : NULL,
            .cells = {phrase("%" PRId64, f->heaviest.times),
                      phrase("%s%s", ap_step_name(f->first->collective), f->is_bucketed ? "+" : ""),
                      f->axes, f->shape, bytes_phrase(f->heaviest.bytes / f->heaviest.times),
                      bytes_phrase(f->heaviest.bytes),
                      line_phrase(f->first->location ? f->first->location : "")},
            .note = f->cause});
  }
  return AP_OK;
}

ap_status explain_collectives(explanation *s, ap_error *err) {
  static const table_column columns[] = {{"times", true},    {"kind", false}, {"over", false},
                                         {"tensor", false},  {"each", true},  {"in all", true},
                                         {"first at", false}};
  table *t = &s->tables[COLLECTIVE_TABLE];
  *t = (table){
      .title =
          s->rank == AP_ALL_RANKS
              ? phrase("Collectives and their causes, with the most bytes that any rank receives")
              : phrase("Collectives and their causes, with the bytes that rank %" PRId64
                       " receives",
                       s->rank),
      .num_columns = AP_COUNT(columns),
      .columns = columns};
  for (int role = 0; role < NUM_ROLES; role++)
    AP_TRY(add_role(s, role, t, err));
  return AP_OK;
}
