/* All that `explain` says about a plan, ready to be set as text or as a page. */
#ifndef AP_EXPLAIN_EXPLANATION_H
#define AP_EXPLAIN_EXPLANATION_H

#include <stdio.h>

#include "explain/phrases.h"
#include "explain/schedule.h"
#include "runtime/plan/forecast.h"

enum { MOST_COLUMNS = 7 };

typedef struct table_column {
  const char *heading;
  bool is_figure;
} table_column;

typedef struct table_row {
  const char *section; /* unless NULL, the heading of a section that starts with this row */
  ap_phrase cells[MOST_COLUMNS];
  const char *note; /* unless NULL, a sentence about the row */
} table_row;

typedef struct table {
  ap_phrase title;
  const char *footnote; /* may be NULL */
  int num_columns;
  const table_column *columns;
  AP_VEC(table_row) rows;
} table;

typedef struct role_info {
  char kind;
  const char *name;
} role_info;

enum { NUM_ROLES = 5 };
/* In the order of a step. */
extern const role_info roles[NUM_ROLES];

enum { TIME_TABLE, RANK_TABLE, ROLE_TABLE, COLLECTIVE_TABLE, KERNEL_TABLE, NUM_TABLES };

typedef struct explanation {
  ap_arena arena;
  const ap_plan *plan;
  const char *name;
  int64_t rank; /* the only one that the tables cover, or AP_ALL_RANKS */
  const char *summary, *flags;
  rank_list *ranks; /* by program */
  schedule schedule;
  ap_plan by_role[NUM_ROLES]; /* views of the plan, each with the jobs of one role only */
  ap_figures most; /* the most bytes received, held as state and held at the peak by any rank */
  table tables[NUM_TABLES]; /* one with no rows is left out */
} explanation;

/* `rank` is in the world, or AP_ALL_RANKS. Borrows `plan` and `name`. Whether or not it fails, the
 * caller releases `out_explanation->arena`. */
AP_NODISCARD ap_status explain_plan(const ap_plan *plan, const char *name, int64_t rank,
                                    ap_error *err, explanation *out_explanation);

/* The part of explain_plan() that fills the table of collectives. */
AP_NODISCARD ap_status explain_collectives(explanation *s, ap_error *err);

/* And the table of the ops that no library takes. */
AP_NODISCARD ap_status explain_fallbacks(explanation *s, ap_error *err);

/* And the table of where the predicted time goes. */
AP_NODISCARD ap_status explain_times(explanation *s, ap_error *err);

/* In 100 columns. */
void table_print(FILE *stream, const table *t);
void explanation_print(const explanation *s, FILE *stream);

typedef void printer(const void *subject, FILE *stream);
/* The caller frees the text. */
AP_NODISCARD ap_status print_to_text(printer *print, const void *subject, ap_error *err,
                                     char **out_text);

/* One page that needs no other file. */
AP_NODISCARD ap_status explanation_write_html(explanation *s, const char *path, ap_error *err);

#endif
