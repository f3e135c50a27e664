/* A tensor passes if it is within a fraction of its norm. That is no yardstick for one that is
 * mostly rounding noise, as a sum that cancels is, so for a tensor that misses it the reference
 * runs again with its inputs nudged in their last bits: a difference of the size that this alone
 * causes says nothing against the plan. */
#include "tools/autopar/compare.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "runtime/host/elements.h"
#include "runtime/plan/query.h"
#include "tools/autopar/launch.h"
#include "tools/autopar/outputs.h"

static const double f32_tolerance = 1e-4, bf16_tolerance = 3e-2;
/* An all-zero reference has no scale, so each element may be this part of the tolerance. */
static const double part_for_zeros = 1e-2;
enum { NUDGED_RUNS = 3, NOISE_MARGIN = 4 };

typedef struct difference {
  double distance, norm; /* over the elements that are finite in both */
  int64_t mismatches;    /* integers that differ, and floats of which one is not finite */
  int64_t first_mismatch;
} difference;

typedef struct verdict {
  int64_t tensor; /* of the reference */
  difference found;
  double allowed, noise;
} verdict;

typedef struct comparison {
  ap_arena arena;
  runner reference;
  AP_VEC(verdict) verdicts;
} comparison;

static difference measure(const ap_type *type, const void *got, const void *want) {
  difference d = {0};
  for (int64_t i = 0, count = ap_type_elements(type); i < count; i++) {
    double a = ap_element_get(type->dtype, got, i), b = ap_element_get(type->dtype, want, i);
    if (ap_dtype_is_float(type->dtype) && isfinite(a) && isfinite(b)) {
      d.distance += (a - b) * (a - b);
      d.norm += b * b;
      continue;
    }
    bool same = type->dtype == AP_I64 ? ((const int64_t *)got)[i] == ((const int64_t *)want)[i]
                                      : a == b || (isnan(a) && isnan(b));
    if (!same && d.mismatches++ == 0)
      d.first_mismatch = i;
  }
  d.distance = sqrt(d.distance);
  d.norm = sqrt(d.norm);
  return d;
}

static ap_status measure_tensor(const runner *run, int64_t tensor, const runner *reference,
                                int64_t wanted, ap_error *err, difference *out_difference) {
  AP_TRY(launch_follow(run->session, &tensor, err));
  void *got = NULL, *want = NULL;
  ap_status status = fetch_whole(run->plan, run->session, tensor, err, &got);
  if (status == AP_OK)
    status = fetch_whole(reference->plan, reference->session, wanted, err, &want);
  if (status == AP_OK)
    *out_difference = measure(ap_tensor_type(reference->plan, wanted), got, want);
  free(got);
  free(want);
  return status;
}

static bool is_compared(const ap_binding *binding) {
  return binding->role == AP_BINDING_RESULT || binding->role == AP_BINDING_GRADIENT ||
         binding->role == AP_BINDING_BUFFER;
}

static const char *suffix_of(const ap_binding *binding) {
  return binding->role == AP_BINDING_GRADIENT ? ".grad" : "";
}

static ap_status find_twin(const ap_plan *plan, int64_t tensor, const ap_plan *other, ap_error *err,
                           int64_t *out_twin) {
  const ap_binding *binding = ap_tensor_binding(plan, tensor);
  for (*out_twin = 0; *out_twin < other->num_tensors; ++*out_twin) {
    const ap_binding *twin = ap_tensor_binding(other, *out_twin);
    const ap_type *a = ap_tensor_type(plan, tensor), *b = ap_tensor_type(other, *out_twin);
    if (twin->role == binding->role && strcmp(twin->name, binding->name) == 0 &&
        a->dtype == b->dtype && ap_type_same_shape(a, b))
      return AP_OK;
  }
  return ap_fail(err, AP_FAILED, "check failed: only one of the two runs has '%s%s'", binding->name,
                 suffix_of(binding));
}

static ap_dtype precision_of(const ap_plan *plan) {
  for (int64_t i = 0; i < plan->num_types; i++)
    if (plan->types[i].dtype == AP_BF16)
      return AP_BF16;
  return AP_F32;
}

static ap_status judge_all(comparison *c, const runner *run, ap_error *err) {
  const ap_plan *reference = c->reference.plan;
  double tolerance = precision_of(run->plan) == AP_BF16 ? bf16_tolerance : f32_tolerance;
  int64_t twin;
  for (int64_t i = 0; i < run->plan->num_tensors; i++)
    if (is_compared(ap_tensor_binding(run->plan, i)))
      AP_TRY(find_twin(run->plan, i, reference, err, &twin));
  for (int64_t i = 0; i < reference->num_tensors; i++) {
    if (!is_compared(ap_tensor_binding(reference, i)))
      continue;
    verdict v = {.tensor = i};
    AP_TRY(find_twin(reference, i, run->plan, err, &twin));
    AP_TRY(measure_tensor(run, twin, &c->reference, i, err, &v.found));
    double elements = (double)ap_type_elements(ap_tensor_type(reference, i));
    v.allowed = tolerance * (v.found.norm > 0 ? v.found.norm : part_for_zeros * sqrt(elements));
    AP_TRY_PUSH(&c->arena, &c->verdicts, err, v);
  }
  return AP_OK;
}

/* Above 1 for a tensor that fails. */
static double severity(const verdict *v) {
  if (v->found.mismatches > 0)
    return INFINITY;
  return v->found.distance == 0 ? 0 : v->found.distance / fmax(v->allowed, NOISE_MARGIN * v->noise);
}

static double part_of_tolerance(const verdict *v) {
  return v->found.distance == 0 ? 0 : v->found.distance / v->allowed;
}

static const verdict *find_worst(const comparison *c, double (*badness)(const verdict *)) {
  const verdict *worst = c->verdicts.items;
  for (int64_t i = 1; i < c->verdicts.count; i++)
    if (badness(&c->verdicts.items[i]) > badness(worst))
      worst = &c->verdicts.items[i];
  return worst;
}

static ap_status measure_noise(comparison *c, const runner *nudged, ap_error *err) {
  for (int64_t i = 0; i < c->verdicts.count; i++) {
    verdict *v = &c->verdicts.items[i];
    difference moved = {0};
    if (severity(v) > 1)
      AP_TRY(measure_tensor(nudged, v->tensor, &c->reference, v->tensor, err, &moved));
    v->noise = fmax(v->noise, moved.distance);
  }
  return AP_OK;
}

static ap_phrase describe(const comparison *c, const verdict *v) {
  const ap_binding *binding = ap_tensor_binding(c->reference.plan, v->tensor);
  const difference *d = &v->found;
  ap_phrase phrase;
  if (d->mismatches > 0)
    snprintf(phrase.text, sizeof phrase.text,
             "'%.120s%s' differs in %" PRId64 " elements, first in element %" PRId64, binding->name,
             suffix_of(binding), d->mismatches, d->first_mismatch);
  else
    snprintf(phrase.text, sizeof phrase.text, "'%.120s%s' differs by %.2g%s", binding->name,
             suffix_of(binding), d->norm > 0 ? d->distance / d->norm : d->distance,
             d->norm > 0 ? " of its norm" : "");
  return phrase;
}

static int64_t count_noisy(const comparison *c) {
  int64_t noisy = 0;
  for (int64_t i = 0; i < c->verdicts.count; i++)
    noisy += part_of_tolerance(&c->verdicts.items[i]) > 1;
  return noisy;
}

static ap_status conclude(const comparison *c, FILE *log, ap_error *err) {
  const verdict *worst = find_worst(c, severity);
  if (severity(worst) > 1)
    return ap_fail(err, AP_FAILED, "check against one rank failed: %s", describe(c, worst).text);
  worst = find_worst(c, part_of_tolerance);
  int64_t noisy = count_noisy(c);
  fprintf(log, "check against one rank passed for %" PRId64 " tensor%s; at worst, %s\n",
          c->verdicts.count, c->verdicts.count == 1 ? "" : "s",
          ap_name_phrase(describe(c, worst).text).text);
  if (noisy > 0)
    fprintf(log,
            "note: %" PRId64 " of them missed the tolerance, but one rank moves about as far when "
            "the last bits of its inputs change\n",
            noisy);
  return AP_OK;
}

static ap_status compare_in(comparison *c, const runner *run, const command *cmd, const inputs *in,
                            ap_error *err) {
  AP_TRY(runner_run(&c->reference, cmd, in, err));
  AP_TRY(judge_all(c, run, err));
  if (!c->verdicts.items)
    return ap_fail(err, AP_FAILED, "check failed: the program has no result to compare");
  for (uint64_t seed = 1; seed <= NUDGED_RUNS; seed++) {
    const verdict *worst = find_worst(c, severity);
    if (severity(worst) <= 1 || worst->found.mismatches > 0)
      break;
    runner nudged = {.plan = c->reference.plan,
                     .is_reference = true,
                     .waiting = run->session,
                     .nudge = seed,
                     .precision = precision_of(run->plan)};
    ap_status status = runner_run(&nudged, cmd, in, err);
    if (status == AP_OK)
      status = measure_noise(c, &nudged, err);
    ap_session_close(nudged.session);
    AP_TRY(status);
  }
  return conclude(c, command_log(cmd), err);
}

/* Supplies the process's blocks of whatever rank 0 fetches. */
static ap_status follow_judging(const runner *run, ap_error *err) {
  for (;;) {
    int64_t tensor = CHECK_HAS_PASSED;
    AP_TRY(launch_follow(run->session, &tensor, err));
    if (tensor == CHECK_HAS_PASSED)
      return AP_OK;
    if (tensor == CHECK_HAS_FAILED)
      return launch_fail_together(run->session, AP_FAILED, err);
    void *unwritten = NULL;
    ap_status status = tensor == CHECK_GOES_ON
                           ? AP_OK
                           : fetch_whole(run->plan, run->session, tensor, err, &unwritten);
    free(unwritten);
    AP_TRY(status);
  }
}

ap_status compare_with_reference(const runner *run, const ap_plan *reference, const command *c,
                                 const inputs *in, ap_error *err) {
  if (c->is_follower)
    return follow_judging(run, err);
  comparison state = {
      .reference = {.plan = reference, .is_reference = true, .waiting = run->session}};
  ap_status status = compare_in(&state, run, c, in, err);
  ap_session_close(state.reference.session);
  ap_arena_release(&state.arena);
  if (status == AP_OK)
    return launch_follow(run->session, &(int64_t){CHECK_HAS_PASSED}, err);
  ap_error ignored;
  return launch_follow(run->session, &(int64_t){CHECK_HAS_FAILED}, &ignored) == AP_OK
             ? launch_fail_together(run->session, status, err)
             : status;
}
