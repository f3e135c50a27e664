/* autopar: runs, compiles and explains programs, and finds their strategies. */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "explain/explanation.h"
#include "runtime/device/device.h"
#include "tools/autopar/clashes.h"
#include "tools/autopar/launch.h"
#include "tools/autopar/probe.h"
#include "tools/autopar/run.h"

enum { EXIT_WRONG_COMMAND_LINE = 2, EXIT_BY_SIGNAL = 128 };

static ap_status compile_plan(const command *c, const source *s, ap_error *err) {
  const char *archs = ap_options_get(c->options, "arch");
  if (archs)
    AP_TRY(ap_cuda_embed_images(s->plan, archs, err));
  return ap_plan_save(s->plan, c->plan_path, err);
}

static ap_status explain_to_people(const command *c, const source *s, ap_error *err) {
  explanation found;
  ap_status status = explain_plan(s->plan, s->name, c->rank, err, &found);
  if (status == AP_OK && c->html)
    status = explanation_write_html(&found, c->html, err);
  if (status == AP_OK && !c->json)
    explanation_print(&found, command_log(c));
  ap_arena_release(&found.arena);
  return status;
}

static ap_status explain_source(const command *c, const source *s, ap_error *err) {
  if (c->html || !c->json)
    AP_TRY(explain_to_people(c, s, err));
  if (!c->json)
    return AP_OK;
  char *report;
  AP_TRY(ap_plan_report(s->plan, c->rank, s->compile_seconds, err, &report));
  puts(report);
  free(report);
  return AP_OK;
}

static ap_status list_strategies(const command *c, ap_error *err) {
  ap_search *found;
  char *text;
  AP_TRY(source_search(c, err, &found));
  ap_status status = (c->json ? ap_search_report : ap_search_explain)(found, err, &text);
  ap_search_destroy(found);
  AP_TRY(status);
  printf("%s%s", text, c->json ? "\n" : "");
  free(text);
  return AP_OK;
}

static ap_status apply_verb(const command *c, const source *s, ap_error *err, int *out_signal) {
  if (ap_options_get(c->options, "arch") && s->plan->target != AP_TARGET_CUDA)
    return ap_fail(err, AP_BAD_OPTION, "--arch needs --target cuda");
  if (c->verb == VERB_COMPILE)
    return compile_plan(c, s, err);
  if (c->rank >= s->plan->world_size)
    return ap_fail(err, AP_BAD_OPTION, "--rank %" PRId64 ": the plan has ranks 0 to %" PRId64,
                   c->rank, s->plan->world_size - 1);
  return c->verb == VERB_RUN ? run_plan(c, s, err, out_signal) : explain_source(c, s, err);
}

static ap_status obey(command *c, ap_error *err, int *out_signal) {
  ap_status status = AP_OK;
  if (c->help) {
    command_print_help(stdout);
  } else if (c->version) {
    puts("autopar " AP_VERSION);
  } else if (c->verb == VERB_SEARCH) {
    status = list_strategies(c, err);
  } else if (c->verb == VERB_PROBE) {
    status = probe_cluster(c, err);
  } else {
    AP_TRY(clashes_check_flags(c, err));
    source s;
    status = source_open(c, err, &s);
    if (status == AP_OK)
      status = apply_verb(c, &s, err, out_signal);
    source_close(&s);
  }
  if ((fflush(stdout) != 0 || ferror(stdout)) && status == AP_OK && !*out_signal)
    return ap_fail(err, AP_IO, "cannot write to standard output: %s", strerror(errno));
  return status;
}

int main(int argc, char **argv) {
  /* A file over the process's limit is then a write that fails, and says so. */
  signal(SIGXFSZ, SIG_IGN);
  ap_error err;
  command c;
  int stopped_by = 0;
  ap_status status = command_parse(argc, argv, &err, &c);
  bool understood = status == AP_OK;
  if (understood)
    status = obey(&c, &err, &stopped_by);
  ap_options_destroy(c.options);
  if (status == AP_OK)
    return stopped_by ? EXIT_BY_SIGNAL + stopped_by : EXIT_SUCCESS;
  if (!understood)
    launch_print_failure(&err, status == AP_BAD_OPTION ? "See 'autopar --help'.\n" : "");
  else if (c.verb == VERB_RUN || c.verb == VERB_PROBE)
    launch_print_failure(&err, launch_advice(&c));
  else
    fprintf(stderr, "autopar: %s\n", err.message);
  return status == AP_BAD_OPTION ? EXIT_WRONG_COMMAND_LINE : EXIT_FAILURE;
}
