/* Writes the reference tables into their places in docs/, or with --check only compares them. */
#include <stdlib.h>

#include "ir/ops/builtin.h"
#include "runtime/io/file.h"
#include "tools/reference/tables.h"

enum { MOST_PAGE_BYTES = 1 << 20 };

static const char end_mark[] = "<!-- end -->\n";

typedef struct place {
  const char *page, *source;
  void (*write)(ap_text *page);
} place;

static const place places[] = {
    {"reference/command.md", "tools/autopar/command.c", write_running_flags},
    {"reference/command.md", "passes/options.c", write_strategy_flags},
    {"internals/passes.md", "passes/table.c", write_passes},
    {"reference/ops.md", "ir/ops/", write_ops},
};

static ap_status compose(const place *p, const ap_text *old, ap_error *err, ap_text *page) {
  char mark[128];
  snprintf(mark, sizeof mark, "<!-- written from %s by `ninja -C build update-docs` -->\n",
           p->source);
  const char *start = strstr(old->data, mark), *end = start ? strstr(start, end_mark) : NULL;
  if (!end)
    return ap_fail(err, AP_INVALID, "it lacks these lines:\n%s%s", mark, end_mark);
  ap_text_append(page, old->data, (size_t)(start - old->data));
  ap_text_printf(page, "%s\n", mark);
  p->write(page);
  ap_text_printf(page, "\n%s", end);
  return page->failed ? ap_out_of_memory(err) : AP_OK;
}

/* What an op means is in no table, so it is written by hand, before the generated part. */
static ap_status check_ops_are_described(const char *page, ap_error *err) {
  const char *generated = strstr(page, "<!-- written from");
  for (int group = 0; group < ap_builtin_ops.num_groups; group++)
    for (const ap_op_def *def = ap_builtin_ops.groups[group]; def->name; def++) {
      char bare[128], full[128];
      snprintf(bare, sizeof bare, "`%s`", def->name + strlen("ap."));
      snprintf(full, sizeof full, "%s ", def->name);
      size_t by_hand = (size_t)(generated - page);
      if (!memmem(page, by_hand, bare, strlen(bare)) && !memmem(page, by_hand, full, strlen(full)))
        return ap_fail(err, AP_INVALID, "it does not say what %s does", def->name);
    }
  return AP_OK;
}

static ap_status refresh(const place *p, const char *path, bool only_checks, ap_error *err) {
  ap_text old, page = {0};
  AP_TRY(ap_file_read(path, MOST_PAGE_BYTES, err, &old));
  ap_status status = compose(p, &old, err, &page);
  if (status == AP_OK && strcmp(old.data, page.data) != 0)
    status = only_checks ? ap_fail(err, AP_INVALID,
                                   "it is behind %s; run ninja -C build update-docs", p->source)
                         : ap_file_write(path, page.data, page.length, err);
  if (status == AP_OK && p->write == write_ops)
    status = check_ops_are_described(page.data, err);
  if (status == AP_INVALID)
    ap_error_prefix(err, "%s", path);
  ap_text_release(&old);
  ap_text_release(&page);
  return status;
}

int main(int argc, char **argv) {
  bool only_checks = argc == 3 && strcmp(argv[1], "--check") == 0;
  if (argc != 2 + only_checks) {
    fputs("usage: write-reference [--check] DOCS_FOLDER\n", stderr);
    return EXIT_FAILURE;
  }
  int outcome = EXIT_SUCCESS;
  for (int i = 0; i < AP_COUNT(places); i++) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", argv[argc - 1], places[i].page);
    ap_error err;
    if (refresh(&places[i], path, only_checks, &err) != AP_OK) {
      fprintf(stderr, "%s\n", err.message);
      outcome = EXIT_FAILURE;
    }
  }
  return outcome;
}
