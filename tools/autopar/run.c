/* The verb `run`. What can be refused is refused before the first step, and the output file is
 * replaced last, so a failed run leaves the old one. */
#include "tools/autopar/run.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "autopar/compiler.h"
#include "runtime/transport/launcher.h"
#include "tools/autopar/clashes.h"
#include "tools/autopar/compare.h"
#include "tools/autopar/launch.h"
#include "tools/autopar/outputs.h"
#include "tools/autopar/resume.h"
#include "tools/autopar/signals.h"

typedef struct run {
  inputs inputs;
  outputs outputs;
  ap_plan *reference;
  runner runner;
  char *report;
  bool was_stopped;
  char trace_path[PATH_MAX + 32]; /* of a follower */
} run;

static ap_status write_report(run *r, const command *c, const source *s, ap_error *err) {
  AP_TRY(ap_session_report(r->runner.session, c->rank, s->compile_seconds, err, &r->report));
  if (c->json) {
    puts(r->report);
    fflush(stdout);
  }
  if (!c->report)
    return AP_OK;
  ap_file_writer writer;
  AP_TRY(ap_file_begin(c->report, err, &writer));
  ap_file_append(&writer, r->report, strlen(r->report));
  ap_file_append(&writer, "\n", 1);
  return ap_file_commit(&writer, true, err);
}

static void note_idle_flags(const command *c, const ap_plan *plan) {
  if (c->plan_path)
    fputs("note: run ignores -o; its tensors go to --output\n", stderr);
  if (!plan->trains && (c->lr_schedule.warmup_steps > 0 || c->lr_schedule.decays))
    fputs("note: --lr-schedule does nothing without --optimizer\n", stderr);
  if (c->grads && !(plan->trains && c->output))
    fprintf(stderr, "note: --grads does nothing without %s\n",
            plan->trains ? "--output" : "--optimizer");
}

/* The output and the trace are those of the last step, so a run that stops early has neither. */
static ap_status stop(run *r, const command *c, const source *s, ap_error *err) {
  r->was_stopped = true;
  if (c->report || c->json)
    AP_TRY(write_report(r, c, s, err));
  int64_t done = ap_session_steps_done(r->runner.session), left = c->steps - r->runner.steps_taken;
  if (!c->is_follower && r->runner.steps_taken == 0)
    fputs("autopar: stopped before any step was finished\n", stderr);
  else if (!c->is_follower && c->checkpoint && left > 0)
    fprintf(stderr,
            "autopar: stopped and saved after step %" PRId64
            "; continue with --resume %s --steps %" PRId64 "\n",
            done, c->checkpoint, left);
  else if (!c->is_follower)
    fprintf(stderr, "autopar: stopped after step %" PRId64 ", %s\n", done,
            c->checkpoint ? "and saved" : "with no --checkpoint to save to");
  return AP_OK;
}

static ap_status run_in(run *r, const command *c, const source *s, ap_error *err) {
  const ap_plan *plan = s->plan;
  if (!c->is_follower)
    note_idle_flags(c, plan);
  AP_TRY(resume_prepare(c, plan, err, &r->inputs));
  AP_TRY(inputs_open(c, plan, err, &r->inputs));
  AP_TRY(outputs_prepare(&r->outputs, c, plan, err));
  AP_TRY(clashes_check_inputs(c, &r->inputs.files, &r->outputs, err));
  if (c->check && !c->is_follower)
    AP_TRY(ap_compile_reference(s->program.data, s->program.length, s->name, c->options, err,
                                &r->reference));

  r->runner = (runner){.plan = plan, .shows_progress = plan->trains && !c->is_follower};
  AP_TRY(runner_open(&r->runner, c, err));
  AP_TRY(inputs_compare_files(&r->inputs, r->runner.session, err));
  AP_TRY(resume_start(c, plan, r->runner.session, &r->inputs, err));
  AP_TRY(runner_take_steps(&r->runner, c, &r->inputs, err));
  /* After the last step only the files are left, unless the check runs all the steps again. */
  if (r->runner.signal && (r->runner.steps_taken < c->steps || c->check))
    return stop(r, c, s, err);
  if (c->check)
    signals_restore();
  if (!c->output && !plan->trains)
    AP_TRY(outputs_summarize(command_log(c), plan, r->runner.session, err));
  if (c->report || c->json)
    AP_TRY(write_report(r, c, s, err));
  if (c->trace)
    AP_TRY(ap_session_write_trace(r->runner.session, c->trace, err));
  if (c->check)
    AP_TRY(compare_with_reference(&r->runner, r->reference, c, &r->inputs, err));
  return c->output ? outputs_write(&r->outputs, c->output, plan, r->runner.session, err) : AP_OK;
}

/* Rank 0 has it alone, since a name with a number added would be a new file among the devices. */
static bool is_stream(const char *path) {
  struct stat info;
  return strcmp(path, "/dev/stdout") == 0 || (stat(path, &info) == 0 && !S_ISREG(info.st_mode));
}

/* A follower goes through the same fetches as rank 0, which needs its blocks, and keeps nothing
 * but its own trace. */
static ap_status follow_if_launched(run *r, command *c, ap_error *err) {
  static const char nowhere[] = "/dev/null";
  ap_launcher launcher;
  AP_TRY(ap_launcher_detect(err, &launcher));
  /* Open MPI writes to the socket of a rank that has died, which must not end this one unheard. */
  if (launcher.world_size > 1)
    signal(SIGPIPE, SIG_IGN);
  c->is_follower = launcher.rank > 0;
  if (!c->is_follower)
    return AP_OK;
  c->output = c->output ? nowhere : NULL;
  c->report = NULL;
  c->json = false;
  if (c->trace && strcmp(c->trace, "-") != 0) {
    snprintf(r->trace_path, sizeof r->trace_path, "%s.%" PRId64, c->trace, launcher.rank);
    c->trace = is_stream(c->trace) ? nowhere : r->trace_path;
  }
  return freopen(nowhere, "w", stdout) ? AP_OK : ap_fail(err, AP_IO, "cannot open %s", nowhere);
}

ap_status run_plan(const command *c, const source *s, ap_error *err, int *out_signal) {
  command own = *c;
  run r = {0};
  AP_TRY(follow_if_launched(&r, &own, err));
  ap_status status = run_in(&r, &own, s, err);
  status = launch_conclude(r.runner.session, status, err);
  *out_signal = r.was_stopped ? (int)r.runner.signal : 0;
  free(r.report);
  ap_session_close(r.runner.session);
  ap_plan_destroy(r.reference);
  outputs_release(&r.outputs);
  inputs_close(&r.inputs);
  return status;
}
