#include "tools/autopar/trial.h"

#include <math.h>
#include <stdlib.h>

#include "base/hash.h"
#include "runtime/host/elements.h"
#include "tools/autopar/launch.h"
#include "tools/autopar/outputs.h"
#include "tools/autopar/progress.h"

/* Moves a value by up to a few units in its last place. Equal sizes move equally, so ties survive,
 * and round numbers stay, since a program may compare them with its constants. */
static double nudged(const trial *t, ap_dtype dtype, double value) {
  int exponent;
  double digits = frexp(value, &exponent) * (dtype == AP_F32 ? 0x1p12 : 0x1p6);
  if (!isfinite(value) || digits == floor(digits))
    return value;
  double key[] = {fabs(value), (double)t->nudge};
  double noise = 0x1p-63 * (double)(int64_t)ap_hash(key, sizeof key);
  return value * (1 + noise * (t->precision == AP_F32 ? 0x1p-22 : 0x1p-8));
}

static ap_status nudge_tensor(const trial *t, int64_t tensor, ap_error *err) {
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

static ap_status feed_step(const trial *t, const inputs *in, int64_t step, ap_error *err) {
  for (int64_t tensor = 0; tensor < t->plan->num_tensors; tensor++) {
    bool fed;
    AP_TRY(inputs_feed(in, t->plan, t->session, tensor, step, err, &fed));
    if (fed && t->nudge)
      AP_TRY(nudge_tensor(t, tensor, err));
  }
  return AP_OK;
}

static ap_status take_step(const trial *t, const command *c, int64_t step, ap_error *err,
                           double *out_loss) {
  /* So the timeout holds for a step of the reference, and not for all of them. */
  if (t->waiting)
    AP_TRY(launch_follow(t->waiting, &(int64_t){TRIAL_GOES_ON}, err));
  if (c->trace && step == c->steps && !t->is_reference)
    AP_TRY(ap_session_start_trace(t->session, err));
  double factor = lr_schedule_factor(&c->lr_schedule, step - 1, c->steps);
  return ap_session_step(t->session, factor * ap_plan_learning_rate(t->plan), err, out_loss);
}

ap_status trial_run(trial *t, const command *c, const inputs *in, ap_error *err) {
  ap_session_config config = {
      .seed = c->seed, .timeout_seconds = c->timeout_seconds, .ignores_launcher = t->is_reference};
  AP_TRY(ap_session_open(t->plan, &config, err, &t->session));
  AP_TRY(launch_compare_flags(t->session, c, err));
  ap_status status = feed_step(t, in, 0, err);
  progress shown = progress_start(command_log(c), c->steps);
  for (int64_t step = 1; status == AP_OK && step <= c->steps; step++) {
    double loss;
    status = take_step(t, c, step, err, &loss);
    if (status == AP_OK && t->shows_progress)
      progress_show(&shown, step, loss, ap_session_skipped(t->session));
    if (status == AP_OK && step < c->steps)
      status = feed_step(t, in, step, err);
  }
  progress_clear(&shown);
  return status;
}
