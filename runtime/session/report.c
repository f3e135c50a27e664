/* The report as JSON. Ranks that share a program share its lists of parameters and jobs. */
#include <jansson.h>
#include <math.h>

#include "runtime/plan/query.h"
#include "runtime/session/session.h"

/* jansson's setters fail on a NULL container or value, so one flag catches every failure. */
typedef struct report {
  const ap_plan *plan;
  const ap_session *session; /* NULL for a prediction */
  ap_forecast forecast;
  json_t *lists; /* by program: an object with its params and jobs */
  int failed;
} report;

static json_t *describe_lists(report *r, const ap_plan_program *program) {
  json_t *params = json_array(), *jobs = json_array();
  for (int64_t i = 0; program && i < r->plan->num_bindings; i++)
    if (r->plan->bindings[i].role == AP_BINDING_PARAM && program->bound_buffers[i] >= 0)
      r->failed |= json_array_append_new(params, json_string(r->plan->bindings[i].name));
  for (int64_t i = 0; program && i < program->num_jobs; i++) {
    const ap_job *job = &program->jobs[i];
    r->failed |=
        json_array_append_new(jobs, json_pack("[s#II]", &job->kind, 1, (json_int_t)job->micro_batch,
                                              (json_int_t)job->chunk));
  }
  return json_pack("{soso}", "params", params, "jobs", jobs);
}

static ap_status add_rank(report *r, int64_t rank, json_t *ranks, ap_error *err) {
  ap_figures figures;
  AP_TRY(ap_forecast_rank(&r->forecast, rank, err, &figures));
  ap_figures calls = r->session ? r->session->outcomes[rank].counted : figures;
  json_t *collectives = json_object();
  for (int kind = 0; kind < AP_NUM_COLLECTIVES; kind++)
    if (calls.collectives[kind] > 0)
      r->failed |= json_object_set_new(collectives, ap_step_name((ap_step_kind)kind),
                                       json_integer(calls.collectives[kind]));
  json_t *entry =
      json_pack("{sIsIsosIsIsI}", "rank", (json_int_t)rank, "received_bytes",
                (json_int_t)calls.received_bytes, "collectives", collectives, "matmul_flops",
                (json_int_t)calls.matmul_flops, "state_bytes", (json_int_t)figures.state_bytes,
                "peak_bytes", (json_int_t)figures.peak_bytes);
  const ap_plan_program *program = ap_plan_program_of(r->plan, rank);
  int64_t index = program ? program - r->plan->programs : r->plan->num_programs;
  r->failed |= json_object_update(entry, json_array_get(r->lists, (size_t)index));
  r->failed |= json_array_append_new(ranks, entry);
  return AP_OK;
}

/* JSON has no NaN or infinity, so such a loss is null. */
static json_t *describe_steps(report *r) {
  json_t *steps = json_array();
  for (int64_t i = 0; i < r->session->steps.count; i++) {
    const ap_step_record *step = &r->session->steps.items[i];
    json_t *loss = isfinite(step->loss) ? json_real(step->loss) : json_null();
    r->failed |=
        json_array_append_new(steps, json_pack("{sosf}", "loss", loss, "seconds", step->seconds));
  }
  return steps;
}

static ap_status write_report(report r, int64_t rank, double compile_seconds, ap_error *err,
                              char **out_json) {
  const ap_plan *plan = r.plan;
  r.forecast.plan = plan;
  r.lists = json_array();
  for (int64_t i = 0; i <= plan->num_programs; i++)
    r.failed |= json_array_append_new(
        r.lists, describe_lists(&r, i < plan->num_programs ? &plan->programs[i] : NULL));

  json_t *root = json_pack("{sf}", "compile_seconds", compile_seconds), *ranks = json_array();
  if (r.session)
    r.failed |= json_object_set_new(root, "steps", describe_steps(&r));
  ap_status status = rank == AP_ALL_RANKS ? AP_OK : add_rank(&r, rank, ranks, err);
  for (int64_t i = 0; rank == AP_ALL_RANKS && status == AP_OK && i < plan->world_size; i++)
    status = add_rank(&r, i, ranks, err);
  r.failed |= json_object_set_new(root, "ranks", ranks);
  *out_json = status == AP_OK && !r.failed ? json_dumps(root, JSON_REAL_PRECISION(9)) : NULL;
  json_decref(root);
  json_decref(r.lists);
  ap_arena_release(&r.forecast.arena);
  if (status == AP_OK && !*out_json)
    return ap_fail(err, AP_INVALID,
                   "cannot write the report: a parameter's name is not UTF-8, or memory ran out");
  return status;
}

ap_status ap_plan_report(const ap_plan *plan, int64_t rank, double compile_seconds, ap_error *err,
                         char **out_json) {
  return write_report((report){.plan = plan}, rank, compile_seconds, err, out_json);
}

ap_status ap_session_report(ap_session *session, int64_t rank, double compile_seconds,
                            ap_error *err, char **out_json) {
  return write_report((report){.plan = session->plan, .session = session}, rank, compile_seconds,
                      err, out_json);
}
