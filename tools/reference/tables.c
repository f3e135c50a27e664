#include "tools/reference/tables.h"

#include "dialects/bridge.h"
#include "ir/ops/builtin.h"
#include "passes/passes.h"
#include "tools/autopar/command.h"

static void put_cell_text(ap_text *page, const char *text) {
  for (; *text; text++) {
    ap_text_puts(page, *text == '|' ? "\\" : "");
    ap_text_append(page, text, 1);
  }
}

static void write_flags(ap_text *page, const ap_option_info *(*flag_at)(int index)) {
  ap_text_puts(page, "| Flag | Meaning (default) |\n|---|---|\n");
  for (int i = 0; flag_at(i); i++) {
    const ap_option_info *flag = flag_at(i);
    ap_text_printf(page, "| `%s%s%s", command_dashes(flag->name), flag->name,
                   flag->value_name ? " " : "");
    put_cell_text(page, flag->value_name ? flag->value_name : "");
    ap_text_puts(page, "` | ");
    put_cell_text(page, flag->help);
    ap_text_puts(page, " |\n");
  }
}

void write_running_flags(ap_text *page) { write_flags(page, command_flag_at); }
void write_strategy_flags(ap_text *page) { write_flags(page, ap_option_info_at); }

void write_passes(ap_text *page) {
  ap_text_puts(page, "| Pass | Options | Needs | Job |\n|---|---|---|---|\n");
  for (int i = 0; ap_pass_at(i); i++) {
    const ap_pass_def *pass = ap_pass_at(i);
    ap_text_printf(page, "| `--%s` |", pass->name);
    for (int j = 0; pass->option_at(pass, j); j++)
      ap_text_printf(page, "%s `%s`", j ? "," : "", pass->option_at(pass, j)->name);
    ap_text_puts(page, " |");
    for (int j = 0; ap_pass_prerequisite(pass, j); j++)
      ap_text_printf(page, "%s `--%s`", j ? "," : "", ap_pass_prerequisite(pass, j));
    ap_text_puts(page, " | ");
    put_cell_text(page, pass->summary);
    ap_text_puts(page, " |\n");
  }
}

static void write_attribute(ap_text *page, const ap_attr_spec *spec) {
  static const char *const kinds[] = {[AP_ATTR_FLAG] = " flag",     [AP_ATTR_INT] = " integer",
                                      [AP_ATTR_INTS] = " integers", [AP_ATTR_REAL] = " number",
                                      [AP_ATTR_WORD] = "",          [AP_ATTR_RAW] = " attribute"};
  ap_text_printf(page, " `%s`:%s%s", spec->name,
                 spec->optional && spec->kind != AP_ATTR_FLAG ? " optional" : "",
                 kinds[spec->kind]);
  for (int i = 0; spec->words && spec->words[i]; i++)
    ap_text_printf(page, "%s \"%s\"", i ? "," : "", spec->words[i]);
}

/* All but the name. */
static void write_signature(ap_text *row, const ap_op_def *def) {
  ap_text_printf(row, " | %d", def->min_operands);
  if (def->max_operands > def->min_operands)
    ap_text_printf(row, " to %d", def->max_operands);
  ap_text_puts(row, " |");
  for (int i = 0; i < AP_MAX_ATTRS && def->attrs[i].name; i++) {
    ap_text_puts(row, i ? ";" : "");
    write_attribute(row, &def->attrs[i]);
  }
  ap_text_printf(row, " | %s |\n", def->gradient || ap_changes_layout(def) ? "yes" : "no");
}

/* Neighbours that differ only in name share a row. */
void write_ops(ap_text *page) {
  ap_text_puts(page, "| Op | Operands | Attributes | Has a gradient |\n|---|---|---|---|\n");
  ap_text open = {0};
  for (int group = 0; group < ap_builtin_ops.num_groups; group++)
    for (const ap_op_def *def = ap_builtin_ops.groups[group]; def->name; def++) {
      ap_text row = {0};
      write_signature(&row, def);
      page->failed |= row.failed;
      bool joins = open.data && row.data && strcmp(open.data, row.data) == 0;
      ap_text_append(page, open.data, joins ? 0 : open.length);
      ap_text_printf(page, "%s `%s`", joins ? "," : "|", def->name + strlen("ap."));
      ap_text_release(&open);
      open = row;
    }
  ap_text_append(page, open.data, open.length);
  ap_text_release(&open);
}
