/* The report as JSON. A program's lists of parameters and jobs are most of the text, so they are
 * encoded once and spliced into the object of each of its ranks. */
#include <jansson.h>
#include <math.h>
#include <stdlib.h>

#include "explain/expert_tokens.h"
#include "explain/report_parts.h"
#include "runtime/plan/query.h"

/* jansson's setters fail on a NULL container or value, so one flag catches every failure. */
typedef struct report {
  const ap_plan *plan;
  const ap_session *session; /* NULL for a prediction */
  ap_forecast forecast;
  ap_text *lists; /* by program, and then for idle ranks: the members "params" and "jobs" */
  ap_text text;
  int failed;
} report;

/* Appends the members of an object, without its braces, and releases the object. */
static void append_members(report *r, ap_text *text, json_t *object) {
  char *members = json_dumps(object, JSON_EMBED | JSON_REAL_PRECISION(9));
  r->failed |= !members;
  ap_text_puts(text, members ? members : "");
  r->failed |= text->failed;
  free(members);
  json_decref(object);
}

static bool holds_copy(const ap_plan *plan, const ap_plan_program *program, int64_t tensor) {
  for (int64_t copy = plan->first_copies[tensor]; copy >= 0; copy = plan->next_copies[copy])
    if (program->bound_buffers[copy] >= 0)
      return true;
  return false;
}

static json_t *describe_lists(report *r, const ap_plan_program *program) {
  json_t *params = json_array(), *jobs = json_array();
  for (int64_t i = 0; program && i < r->plan->num_tensors; i++) {
    const ap_binding *binding = ap_tensor_binding(r->plan, i);
    if (binding->role == AP_BINDING_PARAM && holds_copy(r->plan, program, i))
      r->failed |= json_array_append_new(params, json_string(binding->name));
  }
  for (int64_t i = 0; program && i < program->num_jobs; i++) {
    const ap_job *job = &program->jobs[i];
    if (job->kind == 'T')
      continue;
    r->failed |=
        json_array_append_new(jobs, json_pack("[s#II]", &job->kind, 1, (json_int_t)job->micro_batch,
                                              (json_int_t)job->chunk));
  }
  return json_pack("{soso}", "params", params, "jobs", jobs);
}

static const ap_text *lists_of(report *r, int64_t rank) {
  const ap_plan_program *program = ap_plan_program_of(r->plan, rank);
  ap_text *lists = &r->lists[program ? program - r->plan->programs : r->plan->num_programs];
  if (lists->length == 0)
    append_members(r, lists, describe_lists(r, program));
  return lists;
}

static ap_status check_size(report *r, ap_error *err) {
  enum { MOST_GIB = 4 };
  for (int64_t rank = 0, bytes = 0; rank < r->plan->world_size; rank++) {
    bytes += (int64_t)lists_of(r, rank)->length;
    if (bytes > (int64_t)MOST_GIB << 30)
      return ap_fail(err, AP_INVALID,
                     "the report on all ranks is over the limit of %d GiB; choose one with --rank",
                     MOST_GIB);
  }
  return AP_OK;
}

static ap_status add_rank(report *r, int64_t rank, ap_error *err) {
  ap_figures figures;
  AP_TRY(ap_forecast_rank(&r->forecast, rank, err, &figures));
  ap_figures calls = r->session ? r->session->hosted->outcomes[rank].counted : figures;
  json_t *collectives = json_object();
  for (int kind = 0; kind < AP_NUM_COLLECTIVES; kind++)
    if (calls.collectives[kind] > 0)
      r->failed |= json_object_set_new(collectives, ap_step_name((ap_step_kind)kind),
                                       json_integer(calls.collectives[kind]));
  json_t *libraries = json_object();
  for (int family = 0; family < AP_NUM_CALL_FAMILIES; family++)
    r->failed |= json_object_set_new(libraries, ap_call_families[family],
                                     json_integer(calls.library_calls[family]));
  json_t *entry = json_pack(
      "{sIsIsosIsIsosIsIsIsI}", "rank", (json_int_t)rank, "received_bytes",
      (json_int_t)calls.received_bytes, "collectives", collectives, "matmul_flops",
      (json_int_t)calls.matmul_flops, "attention_flops", (json_int_t)figures.attention_flops,
      "library_calls", libraries, "launches", (json_int_t)calls.launches, "kernel_bytes",
      (json_int_t)calls.kernel_bytes, "state_bytes", (json_int_t)figures.state_bytes, "peak_bytes",
      (json_int_t)figures.peak_bytes);
  const ap_text *lists = lists_of(r, rank);
  ap_text_puts(&r->text, "{");
  append_members(r, &r->text, entry);
  ap_text_puts(&r->text, ", ");
  ap_text_append(&r->text, lists->data, lists->length);
  ap_text_puts(&r->text, "}");
  return AP_OK;
}

/* JSON has no NaN or infinity. */
static json_t *number_or_null(double value) {
  return isfinite(value) ? json_real(value) : json_null();
}

static json_t *describe_steps(report *r) {
  json_t *steps = json_array();
  for (int64_t i = 0; i < r->session->steps.count; i++) {
    const ap_step_record *step = &r->session->steps.items[i];
    json_t *entry =
        json_pack("{sosf}", "loss", number_or_null(step->loss), "seconds", step->seconds);
    if (r->session->trains)
      r->failed |= json_object_set_new(entry, "lr", number_or_null(step->learning_rate));
    if (isfinite(step->gradient_norm))
      r->failed |= json_object_set_new(entry, "grad_norm", json_real(step->gradient_norm));
    if (step->skipped)
      r->failed |= json_object_set_new(entry, "skipped", json_true());
    if (step->replayed)
      r->failed |= json_object_set_new(entry, "replayed", json_true());
    r->failed |= json_array_append_new(steps, entry);
  }
  return steps;
}

static ap_status compose(report *r, int64_t rank, double compile_seconds, ap_error *err) {
  AP_TRY_NEW(&r->forecast.arena, r->lists, r->plan->num_programs + 1, err);
  ap_prediction prediction;
  AP_TRY(r->plan->cluster ? ap_predict(r->plan, &r->forecast.arena, err, &prediction) : AP_OK);
  json_t *head = json_pack("{sf}", "compile_seconds", compile_seconds);
  if (r->session && r->session->steps_before > 0)
    r->failed |= json_object_set_new(head, "steps_before", json_integer(r->session->steps_before));
  if (r->session)
    r->failed |= json_object_set_new(head, "steps", describe_steps(r));
  if (r->session && r->session->hosted->tally_size > 0)
    r->failed |= json_object_set_new(head, "expert_tokens", ap_describe_expert_tokens(r->session));
  r->failed |= json_object_set_new(head, "strategy", ap_describe_strategy(r->plan));
  if (r->plan->cluster)
    r->failed |= json_object_set_new(head, "predicted", ap_describe_prediction(&prediction));
  ap_text_puts(&r->text, "{");
  append_members(r, &r->text, head);
  ap_text_puts(&r->text, ", \"ranks\": [");
  AP_TRY(rank == AP_ALL_RANKS ? check_size(r, err) : AP_OK);
  AP_TRY(add_rank(r, rank == AP_ALL_RANKS ? 0 : rank, err));
  for (int64_t i = 1; rank == AP_ALL_RANKS && !r->failed && i < r->plan->world_size; i++) {
    ap_text_puts(&r->text, ", ");
    AP_TRY(add_rank(r, i, err));
  }
  ap_text_puts(&r->text, "]}");
  if (r->text.failed)
    return ap_out_of_memory(err);
  return r->failed
             ? ap_fail(err, AP_INVALID, "cannot write the report: a parameter's name is not UTF-8")
             : AP_OK;
}

static ap_status write_report(report r, int64_t rank, double compile_seconds, ap_error *err,
                              char **out_json) {
  r.forecast.plan = r.plan;
  ap_status status = compose(&r, rank, compile_seconds, err);
  for (int64_t i = 0; r.lists && i <= r.plan->num_programs; i++)
    ap_text_release(&r.lists[i]);
  ap_arena_release(&r.forecast.arena);
  if (status != AP_OK)
    ap_text_release(&r.text);
  *out_json = r.text.data;
  return status;
}

ap_status ap_plan_report(const ap_plan *plan, int64_t rank, double compile_seconds, ap_error *err,
                         char **out_json) {
  return write_report((report){.plan = plan}, rank, compile_seconds, err, out_json);
}

ap_status ap_session_report(ap_session *session, int64_t rank, double compile_seconds,
                            ap_error *err, char **out_json) {
  *out_json = NULL;
  AP_TAKE_TURN(session, err);
  return write_report((report){.plan = session->plan, .session = session}, rank, compile_seconds,
                      err, out_json);
}
