#include "tools/autopar/runner.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/hash.h"
#include "runtime/host/elements.h"
#include "runtime/host/machine.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"
#include "tools/autopar/launch.h"
#include "tools/autopar/outputs.h"
#include "tools/autopar/progress.h"
#include "tools/autopar/resume.h"
#include "tools/autopar/signals.h"
#include "tools/autopar/watchdog.h"

/* Moves a value by up to a few units in its last place. Equal sizes move equally, so ties survive,
 * and round numbers stay, since a program may compare them with its constants. */
static double nudged(const runner *t, ap_dtype dtype, double value) {
  int exponent;
  double digits = frexp(value, &exponent) * (dtype == AP_F32 ? 0x1p12 : 0x1p6);
  if (!isfinite(value) || digits == floor(digits))
    return value;
  double key[] = {fabs(value), (double)t->nudge};
  double noise = 0x1p-63 * (double)(int64_t)ap_hash(key, sizeof key);
  return value * (1 + noise * (t->precision == AP_F32 ? 0x1p-22 : 0x1p-8));
}

static ap_status nudge_tensor(const runner *t, int64_t tensor, ap_error *err) {
  ap_tensor_info info;
  if (!ap_plan_tensor(t->plan, tensor, &info) || !ap_dtype_is_float(info.dtype))
    return AP_OK;
  void *data;
  ap_status status = fetch_whole(t->plan, t->session, tensor, err, &data);
  if (status == AP_OK) {
    for (int64_t i = 0, count = info.bytes / ap_dtype_bytes(info.dtype); i < count; i++)
      ap_element_set(info.dtype, data, i,
                     nudged(t, info.dtype, ap_element_get(info.dtype, data, i)));
    status = ap_session_feed(t->session, tensor, data, info.bytes, err);
  }
  free(data);
  return status;
}

static ap_status feed_step(runner *t, const inputs *in, ap_error *err) {
  int64_t step = t->steps_taken;
  for (int64_t tensor = 0; tensor < t->plan->num_tensors; tensor++) {
    bool fed;
    AP_TRY(inputs_feed(in, t->session, tensor, step, &t->flaw, err, &fed));
    ap_binding_role role = ap_tensor_binding(t->plan, tensor)->role;
    bool is_loaded = step == 0 && (role == AP_BINDING_PARAM || role == AP_BINDING_BUFFER);
    if ((fed || is_loaded) && t->nudge)
      AP_TRY(nudge_tensor(t, tensor, err));
  }
  return AP_OK;
}

static bool needs_save(const runner *t, const command *c) {
  return c->checkpoint && !t->is_reference && t->steps_saved < t->steps_taken;
}

static ap_status save(runner *t, const command *c, ap_error *err) {
  if (!needs_save(t, c))
    return AP_OK;
  double start = ap_seconds_now();
  AP_TRY(resume_save(c, t->session, err));
  t->save_seconds = ap_seconds_now() - start;
  t->steps_saved = t->steps_taken;
  return AP_OK;
}

/* What a process has to say before a step. The largest counts. */
enum { ALL_IS_WELL, SAVE_IS_URGENT, BATCH_LOOKS_WRONG, INPUT_IS_FLAWED, SIGNALS_START };

/* After one false alarm about a batch there would be one at every step. */
static int64_t look_ahead(const runner *t, const command *c, const inputs *in) {
  bool is_urgent = !t->is_reference && atomic_exchange(signals_urgency(), false);
  if (signals_received() && !t->is_reference)
    return SIGNALS_START + signals_received();
  if (t->flaw.status != AP_OK)
    return INPUT_IS_FLAWED;
  return needs_save(t, c) && !t->doubted_step && inputs_look_wrong(in, t->session, t->steps_taken)
             ? BATCH_LOOKS_WRONG
         : is_urgent ? SAVE_IS_URGENT
                     : ALL_IS_WELL;
}

static ap_status report_flaw(ap_session *session, ap_executor *executor, void *context,
                             ap_error *err) {
  (void)session, (void)executor;
  const input_flaw *flaw = context;
  *err = flaw->error;
  return flaw->status;
}

/* A step with a wrong id spoils the state, so the save comes before it. */
static ap_status prepare_step(runner *t, const command *c, const inputs *in, ap_error *err) {
  if (t->steps_taken > 0)
    AP_TRY(feed_step(t, in, err));
  int64_t news;
  AP_TRY(ap_session_agree(t->session, look_ahead(t, c, in), err, &news));
  t->signal = ap_max(news - SIGNALS_START, 0);
  if (news == ALL_IS_WELL)
    return AP_OK;
  AP_TRY(save(t, c, err));
  if (news == BATCH_LOOKS_WRONG || news == INPUT_IS_FLAWED)
    t->doubted_step = t->steps_saved;
  return news == INPUT_IS_FLAWED ? ap_session_attempt(t->session, report_flaw, &t->flaw, err)
                                 : AP_OK;
}

/* A step that was refused has changed nothing. The refusal is what the user must hear of. */
static ap_status save_what_is_left(runner *t, const command *c, ap_status refusal) {
  ap_error ignored;
  if (!t->session->failed && save(t, c, &ignored) == AP_OK)
    t->doubted_step = t->steps_saved;
  return refusal;
}

static ap_status check_finite(const runner *t, ap_error *err) {
  bool updates = strcmp(ap_plan_optimizer(t->plan), "none") != 0;
  return updates ? ap_session_check_finite(t->session, err) : AP_OK;
}

/* Weights that are not finite soon show in the loss, so only then is a pass over them worth it. */
static ap_status conclude_step(runner *t, const command *c, double loss, ap_error *err) {
  int64_t done = ap_session_steps_done(t->session);
  ap_status status =
      isfinite(loss) || ap_session_skipped(t->session) ? AP_OK : check_finite(t, err);
  if (status != AP_OK)
    ap_error_prefix(err, "step %" PRId64, done);
  bool is_due = c->checkpoint_every && done % c->checkpoint_every == 0;
  return status == AP_OK && is_due ? save(t, c, err) : status;
}

/* One bad batch may cost a short run all its steps. */
static ap_status report_skips(const runner *t, const command *c, ap_error *err) {
  enum { FEWEST_TO_FAIL = 10 };
  if (t->steps_skipped == c->steps && c->steps >= FEWEST_TO_FAIL)
    return ap_fail(err, AP_INVALID,
                   "every step was skipped, since a gradient was not finite; nothing was trained");
  if (t->steps_skipped > 0 && !c->is_follower)
    fprintf(stderr,
            "note: skipped the update in %" PRId64 " of %" PRId64
            " steps, since a gradient was not finite\n",
            t->steps_skipped, t->steps_taken);
  return AP_OK;
}

/* A save looks at the weights itself. */
static ap_status conclude_run(runner *t, const command *c, ap_error *err) {
  AP_TRY(report_skips(t, c, err));
  if (t->signal)
    return AP_OK;
  AP_TRY(c->checkpoint ? save(t, c, err) : check_finite(t, err));
  return ap_session_agree(t->session, signals_received(), err, &t->signal);
}

static void show_new_warnings(runner *t, const command *c) {
  for (const char *warning; (warning = ap_session_warning(t->session, t->warnings_shown));
       t->warnings_shown++)
    if (!c->is_follower && !t->is_reference)
      fprintf(stderr, "note: %s\n", warning);
}

static ap_status take_step(runner *t, const command *c, const inputs *in, progress *shown,
                           ap_error *err) {
  progress_begin_step(shown);
  AP_TRY(prepare_step(t, c, in, err));
  if (t->signal)
    return AP_OK;
  /* So the timeout holds for a step of the reference, and not for all of them. */
  if (t->waiting)
    AP_TRY(launch_follow(t->waiting, &(int64_t){CHECK_GOES_ON}, err));
  if (c->trace && t->steps_taken + 1 == c->steps && !t->is_reference)
    AP_TRY(ap_session_start_trace(t->session, err));
  int64_t done = ap_session_steps_done(t->session);
  double loss, factor = lr_schedule_factor(&c->lr_schedule, done, shown->last);
  ap_status status =
      ap_session_step(t->session, factor * ap_plan_learning_rate(t->plan), err, &loss);
  if (status != AP_OK)
    return save_what_is_left(t, c, status);
  if (ap_session_was_interrupted(t->session))
    return AP_OK;
  t->steps_taken++;
  t->steps_skipped += ap_session_skipped(t->session);
  double seconds_to_stop = t->can_interrupt ? 0 : ap_seconds_now() - shown->step_start;
  if (ap_session_warning(t->session, t->warnings_shown))
    progress_clear(shown);
  show_new_warnings(t, c);
  if (t->shows_progress)
    progress_show(shown, done + 1, loss, ap_session_skipped(t->session));
  if (t->is_reference)
    return AP_OK;
  AP_TRY(conclude_step(t, c, loss, err));
  if (c->checkpoint && t->shows_progress && !t->has_warned && t->steps_taken < c->steps)
    t->has_warned = signals_warn_if_too_slow(seconds_to_stop + t->save_seconds);
  return AP_OK;
}

ap_status runner_open(runner *t, const command *c, ap_error *err) {
  ap_session_config config = {
      .seed = c->seed, .timeout_seconds = c->timeout_seconds, .ignores_launcher = t->is_reference};
  AP_TRY(ap_session_open(t->plan, &config, err, &t->session));
  show_new_warnings(t, c);
  return launch_compare_flags(t->session, c, err);
}

ap_status runner_take_steps(runner *t, const command *c, const inputs *in, ap_error *err) {
  AP_TRY(feed_step(t, in, err));
  if (!t->is_reference)
    signals_defer(c->checkpoint != NULL, t->session->launcher != NULL);
  if (!t->is_reference && c->checkpoint)
    AP_TRY(ap_session_allow_interruption(t->session, signals_urgency(), err, &t->can_interrupt));
  int64_t before = ap_session_steps_done(t->session);
  progress shown =
      progress_start(command_log(c), before, before + ap_min(c->steps, INT64_MAX - before));
  ap_status status = AP_OK;
  watchdog dog;
  watchdog_start(t->session, &dog);
  while (status == AP_OK && t->steps_taken < c->steps && !t->signal)
    status = take_step(t, c, in, &shown, err);
  if (status == AP_OK && !t->is_reference)
    status = conclude_run(t, c, err);
  watchdog_stop(&dog);
  progress_clear(&shown);
  if (status != AP_OK && t->doubted_step > 0 && t->doubted_step == t->steps_taken &&
      !c->is_follower)
    fprintf(stderr, "note: saved after step %" PRId64 "; mend the input, and use --resume %s\n",
            before + t->steps_taken, c->checkpoint);
  return status;
}

ap_status runner_run(runner *t, const command *c, const inputs *in, ap_error *err) {
  AP_TRY(runner_open(t, c, err));
  if (in->checkpoint)
    AP_TRY(ap_checkpoint_reload(in->checkpoint, t->session, err));
  return runner_take_steps(t, c, in, err);
}
