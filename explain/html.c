/* An explanation as one page, with no script and nothing to fetch. */
#include <string.h>

#include "base/unicode.h"
#include "explain/charts.h"
#include "runtime/io/file.h"

static const char style[] =
    ":root{color-scheme:light dark;--page:#fff;--ink:#1c2330;--faint:#667085;--rule:#e4e7ec;"
    "--idle:#f0f2f5}\n"
    "@media(prefers-color-scheme:dark){:root{--page:#14171c;--ink:#e6e9ee;--faint:#98a2b3;"
    "--rule:#2b313b;--idle:#232830}}\n"
    "body{max-width:1136px;margin:24px auto;padding:0 24px;background:var(--page);color:var(--ink);"
    "font:14px/1.45 system-ui,sans-serif}\n"
    "h1{margin:0;font-size:22px;overflow-wrap:anywhere}h2{margin:22px 0 2px;font-size:16px}\n"
    "h2 span{float:right;color:var(--faint);font-size:13px;font-weight:400}\n"
    "p{margin:2px 0 8px;color:var(--faint)}code,.note{font:12px ui-monospace,monospace}\n"
    "dl{display:flex;flex-wrap:wrap;gap:8px 40px;margin:14px 0}dt{color:var(--faint)}"
    "dd{margin:0;font-size:22px;font-weight:600}\n"
    "svg{display:block;width:100%}text{fill:var(--ink);font-size:12px}"
    ".faint{fill:var(--faint);font-size:11px}\n"
    ".job{fill:#fff;font-size:11px;text-anchor:middle;pointer-events:none}\n"
    "rect,path{fill:var(--paint)}.apart{stroke:var(--page);stroke-width:1}\n"
    "i{display:inline-block;width:10px;height:10px;margin:0 5px 0 14px;background:var(--paint)}\n"
    ".idle{--paint:var(--idle)}.P{--paint:#8b5cf6}.O{--paint:#d6336c}\n"
    ".F{--paint:#3b82e0}.F.shade1{--paint:#1d4f9c}.F.shade2{--paint:#132f5e}\n"
    ".B{--paint:#e07b28}.B.shade1{--paint:#a34e0c}.B.shade2{--paint:#6b3205}\n"
    ".W{--paint:#2a9d78}.W.shade1{--paint:#17694f}.W.shade2{--paint:#0c4231}\n"
    ".live{--paint:#8fb8ee}.resident{--paint:#64748b}\n"
    "table{margin:6px 0;border-collapse:collapse}th{color:var(--faint);font-weight:400}\n"
    "td,th{padding:3px 18px 3px 0;border-bottom:1px solid var(--rule);text-align:left;"
    "vertical-align:baseline;white-space:nowrap}\n"
    ".figure{text-align:right;font-variant-numeric:tabular-nums}"
    ".section{padding-top:10px;color:var(--ink);font-weight:600}\n"
    ".note{color:var(--faint);white-space:normal}\n";

static void put_escaped(ap_text *page, const char *text) {
  size_t start = page->length;
  for (; *text; text++)
    if (strchr("<>&\"'", *text))
      ap_text_printf(page, "&#%d;", *text);
    else
      ap_text_append(page, text, 1);
  if (page->length > start)
    ap_make_printable(page->data + start, page->length - start, "");
}

static void put_element(ap_text *page, const char *tag, const char *attributes, const char *text) {
  ap_text_printf(page, "<%s%s>", tag, attributes);
  put_escaped(page, text);
  ap_text_printf(page, "</%s>", tag);
}

static void put_figure(ap_text *page, const char *name, ap_phrase figure) {
  ap_text_printf(page, "<div><dt>%s</dt><dd>%s</dd></div>\n", name, figure.text);
}

static void put_head(const explanation *s, ap_text *page) {
  ap_text_puts(page, "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
                     "<meta name=\"viewport\" content=\"width=device-width\">\n");
  put_element(page, "title", "", s->name);
  ap_text_printf(page, "\n<style>\n%s</style></head>\n<body>\n", style);
  put_element(page, "h1", "", s->name);
  ap_text_puts(page, "\n<p>");
  put_escaped(page, s->summary);
  ap_text_puts(page, " ");
  put_element(page, "code", "", s->flags);
  ap_text_puts(page, "</p>\n<dl>\n");
  const ap_prediction *p = &s->schedule.prediction;
  put_figure(page, "predicted step", seconds_phrase(p->step_seconds));
  put_figure(page, "predicted utilisation", phrase("%.1f%%", 100 * p->mfu));
  if (s->plan->num_programs > 1 && p->step_seconds > 0)
    put_figure(page, "predicted bubble",
               phrase("%.1f%%", 100 * p->bubble_seconds / p->step_seconds));
  put_figure(page, "most received by a rank", bytes_phrase(s->most.received_bytes));
  put_figure(page, "most state on a rank", bytes_phrase(s->most.state_bytes));
  put_figure(page, "highest peak", bytes_phrase(s->most.peak_bytes));
  ap_text_puts(page, "</dl>\n");
}

static bool has_role(const explanation *s, int role) {
  for (int64_t i = 0; i < s->plan->num_programs; i++)
    if (s->by_role[role].programs[i].num_jobs > 0)
      return true;
  return false;
}

static ap_status put_charts(explanation *s, ap_text *page, ap_error *err) {
  ap_text_puts(page, "<h2>Schedule<span>");
  for (int role = 0; role < NUM_ROLES; role++)
    if (has_role(s, role))
      ap_text_printf(page, "<i class=\"%c\"></i>%s", roles[role].kind, roles[role].name);
  ap_text_puts(page, "</span></h2>\n<p>A prediction. Numbers are "
                     "micro-batches, and a stage's later chunks are darker.</p>\n");
  chart_timeline(s, page);
  ap_text_puts(page, "<h2>Memory<span><i class=\"resident\"></i>inputs and state"
                     "<i class=\"live\"></i>activations, gradients and scratch</span></h2>\n"
                     "<p>A rank's live tensors over the same time, with their peak.</p>\n");
  return chart_memory(s, page, err);
}

static void put_row(ap_text *page, const table *t, const table_row *row) {
  ap_text_puts(page, "<tr>");
  for (int i = 0; i < t->num_columns; i++)
    put_element(page, row ? "td" : "th", t->columns[i].is_figure ? " class=\"figure\"" : "",
                row ? row->cells[i].text : t->columns[i].heading);
  if (t->rows.items->note)
    put_element(page, row ? "td" : "th", row ? " class=\"note\"" : "", row ? row->note : "cause");
  ap_text_puts(page, "</tr>\n");
}

static void put_table(ap_text *page, const table *t) {
  put_element(page, "h2", "", t->title.text);
  ap_text_puts(page, "\n<table>\n");
  put_row(page, t, NULL);
  for (int64_t i = 0; i < t->rows.count; i++) {
    const table_row *row = &t->rows.items[i];
    if (row->section)
      ap_text_printf(page, "<tr><th class=\"section\" colspan=\"%d\">%s</th></tr>\n",
                     t->num_columns + 1, row->section);
    put_row(page, t, row);
  }
  ap_text_puts(page, "</table>\n");
  if (t->footnote)
    put_element(page, "p", "", t->footnote);
}

static ap_status compose(explanation *s, ap_text *page, ap_error *err) {
  put_head(s, page);
  if (s->schedule.length > 0)
    AP_TRY(put_charts(s, page, err));
  if (s->plan->num_warnings > 0)
    put_element(page, "h2", "", "Warnings");
  for (int64_t i = 0; i < s->plan->num_warnings; i++)
    put_element(page, "p", "", s->plan->warnings[i]);
  for (int i = NUM_TABLES - 1; i >= 0; i--)
    if (s->tables[i].rows.count > 0)
      put_table(page, &s->tables[i]);
  ap_text_puts(page, "</body></html>\n");
  return page->failed ? ap_out_of_memory(err) : AP_OK;
}

ap_status explanation_write_html(explanation *s, const char *path, ap_error *err) {
  ap_text page = {0};
  ap_status status = compose(s, &page, err);
  if (status == AP_OK)
    status = ap_file_write(path, page.data, page.length, err);
  ap_text_release(&page);
  return status;
}
