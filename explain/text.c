/* An explanation as text for a terminal. */
#include <string.h>

#include "base/checked.h"
#include "base/unicode.h"
#include "explain/explanation.h"

enum { LINE_WIDTH = 100, INDENT = 2, GAP = 2 };

/* Names come from the program, and must not steer the terminal. */
static void put(FILE *stream, const char *text, size_t length) {
  for (size_t i = 0, taken; i < length; i += taken + !taken) {
    uint32_t code;
    taken = ap_utf8_next(text + i, length - i, &code);
    if (taken > 0 && ap_is_printable(code))
      fwrite(text + i, 1, taken, stream);
    else
      fputc('?', stream);
  }
}

/* Breaks lines at spaces. All but the first start `hang` columns further in. */
static void put_paragraph(FILE *stream, int indent, int hang, const char *text) {
  for (int margin = indent; *text; margin = indent + hang) {
    size_t length = strlen(text), room = (size_t)(LINE_WIDTH - margin);
    if (length > room) {
      const char *space = memrchr(text, ' ', room + 1);
      length = space ? (size_t)(space - text) : strcspn(text, " ");
    }
    fprintf(stream, "%*s", margin, "");
    put(stream, text, length);
    fputc('\n', stream);
    text += length + strspn(text + length, " ");
  }
}

/* A last cell that does not fit loses its start, since a place ends with its line. */
static void put_row(FILE *stream, const table *t, const int *widths, const table_row *row) {
  enum { LEAST_ROOM = 12 };
  int blank = INDENT, used = INDENT;
  for (int i = 0; i < t->num_columns; i++) {
    const char *text = row ? row->cells[i].text : t->columns[i].heading;
    int length = (int)strlen(text), spare = widths[i] - length;
    int room = (int)ap_max(LINE_WIDTH - used, LEAST_ROOM);
    bool is_cut = i == t->num_columns - 1 && length > room;
    blank += t->columns[i].is_figure ? spare : 0;
    if (length > 0) {
      fprintf(stream, "%*s%s", blank, "", is_cut ? "..." : "");
      text += is_cut ? length - room + 3 : 0;
      put(stream, text, strlen(text));
      blank = 0;
    }
    blank += GAP + (t->columns[i].is_figure ? 0 : spare);
    used += widths[i] + GAP;
  }
  fputc('\n', stream);
}

void table_print(FILE *stream, const table *t) {
  int widths[MOST_COLUMNS] = {0};
  for (int i = 0; i < t->num_columns; i++) {
    widths[i] = (int)strlen(t->columns[i].heading);
    for (int64_t j = 0; j < t->rows.count; j++)
      widths[i] = (int)ap_max(widths[i], (int64_t)strlen(t->rows.items[j].cells[i].text));
  }
  fputc('\n', stream);
  put_paragraph(stream, 0, 0, t->title.text);
  put_row(stream, t, widths, NULL);
  for (int64_t i = 0; i < t->rows.count; i++) {
    const table_row *row = &t->rows.items[i];
    if (row->section)
      fprintf(stream, "%*s%s\n", INDENT, "", row->section);
    put_row(stream, t, widths, row);
    if (row->note)
      put_paragraph(stream, INDENT + widths[0] + 2 * GAP, GAP, row->note);
  }
  if (t->footnote)
    put_paragraph(stream, INDENT, 0, t->footnote);
}

void explanation_print(const explanation *s, FILE *stream) {
  const ap_plan *plan = s->plan;
  put_paragraph(stream, 0, 0, s->name);
  put_paragraph(stream, INDENT, 0, s->summary);
  put_paragraph(stream, INDENT, 0, s->flags);
  for (int i = 0; i < NUM_TABLES; i++)
    if (s->tables[i].rows.count > 0)
      table_print(stream, &s->tables[i]);
  if (plan->num_warnings > 0)
    fputs("\nWarnings\n", stream);
  for (int64_t i = 0; i < plan->num_warnings; i++)
    put_paragraph(stream, INDENT, GAP, plan->warnings[i]);
}
