/* One step on every rank, its loss, and the message for an id or a label that is out of range. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/hash.h"
#include "runtime/host/elements.h"
#include "runtime/host/machine.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"

static const ap_type *scalar_type(const ap_session *session, int scalar) {
  return &session->plan
              ->types[session->plan->bindings[session->hosted->scalar_bindings[scalar]].type];
}

static ap_status share_outcomes(ap_session *session, ap_executor *executor, ap_error *err) {
  ap_rank_outcome *all = session->hosted->outcomes;
  int64_t tally_bytes = session->hosted->tally_size * (int64_t)sizeof *executor->tally;
  ap_status status =
      ap_processes_gather(session, executor, &all[executor->rank], sizeof *all, all, err);
  if (status == AP_OK && tally_bytes > 0)
    status = ap_processes_gather(session, executor, executor->tally, tally_bytes,
                                 session->hosted->tallies, err);
  if (status != AP_OK)
    ap_error_prefix(err, "after step %" PRId64, all[executor->rank].control.step);
  return status;
}

/* Copies of a parameter would drift apart, and no result would show it. */
static ap_status check_rates_agree(ap_session *session, ap_error *err) {
  double first = session->hosted->outcomes[0].control.learning_rate;
  for (int64_t rank = 1; session->plan->trains && rank < session->plan->world_size; rank++) {
    double rate = session->hosted->outcomes[rank].control.learning_rate;
    if (rate == first || (isnan(rate) && isnan(first)))
      continue;
    session->failed = true;
    return ap_fail(err, AP_INVALID,
                   "rank %" PRId64 " has the learning rate %.17g and rank 0 the rate %.17g; every "
                   "process needs the same",
                   rank, rate, first);
  }
  return AP_OK;
}

static ap_status step_rank(ap_session *session, ap_executor *executor, void *context,
                           ap_error *err) {
  ap_rank_outcome *outcome = &session->hosted->outcomes[executor->rank];
  outcome->control = *(const ap_control *)context;
  AP_TRY(ap_executor_step(executor, &outcome->control, err));
  if (ap_session_was_interrupted(session)) {
    session->last_finished[executor - session->ranks] = outcome->control.step;
    return AP_OK;
  }
  outcome->counted = executor->counted;
  for (int scalar = 0; scalar < AP_NUM_SCALARS; scalar++) {
    int64_t binding = session->hosted->scalar_bindings[scalar];
    const char *addend = binding < 0 ? NULL : ap_bound_region(executor, binding).data;
    if (addend)
      AP_TRY(executor->device->table->read(executor->device, &outcome->scalars[scalar], addend,
                                           ap_dtype_bytes(scalar_type(session, scalar)->dtype),
                                           err));
  }
  session->last_finished[executor - session->ranks] = outcome->control.step;
  return session->launcher ? share_outcomes(session, executor, err) : AP_OK;
}

static double assemble_scalar(ap_session *session, int scalar, double if_absent) {
  if (session->hosted->scalar_bindings[scalar] < 0)
    return if_absent;
  const ap_type *type = scalar_type(session, scalar);
  union {
    int64_t i64;
    float f32;
    uint16_t bf16;
  } value = {0};
  for (int64_t rank = 0; rank < session->plan->world_size; rank++)
    session->blocks[rank] = &session->hosted->outcomes[rank].scalars[scalar];
  ap_session_assemble(session, type, &value);
  return ap_element_get(type->dtype, &value, 0);
}

/* Writes the place, as "ids[2, 7]", if there is none yet and the tensor holds the value. */
static void find_value(ap_session *session, int64_t tensor, int64_t value, ap_text *place) {
  const ap_binding *binding = ap_tensor_binding(session->plan, tensor);
  const ap_type *type = &session->plan->types[binding->type];
  int64_t count = ap_type_elements(type), index = 0;
  int64_t *values = calloc((size_t)count + 1, sizeof *values);
  ap_error ignored;
  if (!values || ap_session_fetch_everywhere(session, tensor, values,
                                             count * (int64_t)sizeof *values, &ignored) != AP_OK)
    count = 0;
  while (index < count && values[index] != value)
    index++;
  free(values);
  if (index == count || place->length > 0)
    return;
  ap_text_printf(place, "%.200s[", binding->name);
  for (int dim = 0; dim < type->rank; dim++) {
    count /= type->shape[dim];
    ap_text_printf(place, "%s%" PRId64, dim ? ", " : "", index / count % type->shape[dim]);
  }
  ap_text_puts(place, "]");
}

/* Whether a step with an index out of range has written what later steps read. */
static bool spoils_state(const ap_session *session) {
  const ap_plan *plan = session->plan;
  bool writes = plan->trains;
  for (int64_t i = 0; i < plan->num_bindings; i++) {
    if (ap_binding_counts_faults(&plan->bindings[i]))
      return false;
    writes |= !session->trains && plan->bindings[i].role == AP_BINDING_BUFFER;
  }
  return writes;
}

/* The ops whose kernels report this bound. Layers repeat them. */
static void list_checks(const ap_plan_program *program, int64_t bound, ap_text *ops) {
  enum { LONGEST_LIST = 400 };
  for (int64_t i = 0; i < program->num_instructions; i++)
    for (const char *line = program->instructions[i].checks; line && *line; line += *line == '\n') {
      char *rest;
      bool fits = strtoll(line, &rest, 10) == bound;
      size_t length = strcspn(rest, "\n");
      line = rest + length;
      if (fits && ops->length < LONGEST_LIST &&
          !(ops->data && memmem(ops->data, ops->length, rest, length)))
        ap_text_printf(ops, "%s%.*s", ops->length > 0 ? " or" : ", in", (int)length, rest);
    }
}

/* The value may be valid in another input, so those made for this bound are searched first. */
static void find_input(ap_session *session, const ap_control *fault, ap_text *place) {
  const ap_plan *plan = session->plan;
  for (int pass = 0; pass < 2; pass++)
    for (int64_t i = 0; i < plan->num_tensors; i++) {
      const ap_binding *binding = ap_tensor_binding(plan, i);
      if (binding->role == AP_BINDING_INPUT && plan->types[binding->type].dtype == AP_I64 &&
          (binding->index_bound == fault->fault_bound) == (pass == 0))
        find_value(session, i, fault->fault_value, place);
    }
}

static ap_status explain_fault(ap_session *session, int64_t rank, ap_error *err) {
  const ap_control *fault = &session->hosted->outcomes[rank].control;
  ap_text text = {0};
  if (fault->fault_bound == AP_FAULT_DIVISOR) {
    ap_text_puts(&text, "an integer is divided by 0");
  } else if (fault->fault_bound == AP_FAULT_ASSERTION) {
    ap_text_puts(&text, "an assertion fails");
  } else {
    find_input(session, fault, &text);
    ap_text_printf(&text, "%s is %" PRId64 ", outside the range 0 to %" PRId64,
                   text.length > 0 ? "" : "an id or a label", fault->fault_value,
                   fault->fault_bound - 1);
  }
  ap_text ops = {0};
  list_checks(ap_plan_program_of(session->plan, rank), fault->fault_bound, &ops);
  ap_error_set(err, "step %" PRId64 ": %s%s", fault->step,
               text.failed ? "a check fails" : text.data, ops.data && !ops.failed ? ops.data : "");
  ap_text_release(&text);
  ap_text_release(&ops);
  if (spoils_state(session))
    session->failed = true;
  return AP_INVALID;
}

/* An evaluation does not count as a step, yet must not draw as the one before it did. */
static int64_t next_seed(ap_session *session) {
  session->evaluations = session->plan->trains == session->trains ? 0 : session->evaluations + 1;
  const uint64_t parts[] = {(uint64_t)session->config.seed, (uint64_t)session->evaluations};
  return session->evaluations ? (int64_t)ap_hash(parts, sizeof parts) : session->config.seed;
}

ap_status ap_session_step(ap_session *session, double learning_rate, ap_error *err,
                          double *out_loss) {
  *out_loss = NAN;
  AP_TAKE_TURN(session, err);
  const ap_plan *plan = session->plan;
  AP_TRY(ap_session_read_bound(session, err));
  for (int64_t i = 0; i < plan->num_tensors; i++) {
    ap_binding_role role = ap_tensor_binding(plan, i)->role;
    if (ap_role_is_held(role) && role != AP_BINDING_STATE && !ap_session_is_fed(session, i))
      return ap_fail(err, AP_INVALID, "'%s' has not been fed", ap_tensor_binding(plan, i)->name);
  }
  double start = ap_seconds_now();
  AP_TRY(ap_session_compare_feeds(session, err));
  ap_interruption_reset(&session->interruption);
  AP_TRY(ap_plans_prepare(session, err));
  AP_TRY(ap_session_capture(session, err));
  ap_control control = {.step = ap_session_steps_done(session) + 1,
                        .seed = next_seed(session),
                        .learning_rate = learning_rate};
  AP_TRY(ap_session_each_rank(session, step_rank, &control, err));
  session->hosted->has_run = true;
  session->has_results = ap_session_was_interrupted(session) ? NULL : session->hosted;
  if (!session->has_results)
    return AP_OK;
  AP_TRY(check_rates_agree(session, err));
  for (int64_t rank = 0; rank < plan->world_size; rank++)
    if (session->hosted->outcomes[rank].control.faulted)
      return explain_fault(session, rank, err);
  ap_step_record record = {.loss = assemble_scalar(session, AP_LOSS, NAN),
                           .seconds = ap_seconds_now() - start,
                           .learning_rate = learning_rate,
                           .gradient_norm = sqrt(assemble_scalar(session, AP_SQUARED_NORM, NAN)),
                           .skipped = assemble_scalar(session, AP_SKIPPED, 0) != 0,
                           .replayed = session->ranks->graph && !session->ranks->times};
  *out_loss = record.loss;
  if (plan->trains == session->trains)
    AP_TRY_PUSH(&session->arena, &session->steps, err, record);
  return ap_session_write_bound(session, err);
}

int64_t ap_session_steps_done(const ap_session *session) {
  AP_AWAIT_TURN(session);
  return session->steps_before + session->steps.count;
}

double ap_session_gradient_norm(const ap_session *session) {
  AP_AWAIT_TURN(session);
  return session->steps.count > 0 ? session->steps.items[session->steps.count - 1].gradient_norm
                                  : NAN;
}

bool ap_session_skipped(const ap_session *session) {
  AP_AWAIT_TURN(session);
  return session->steps.count > 0 && session->steps.items[session->steps.count - 1].skipped;
}
