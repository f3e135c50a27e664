#include "runtime/session/interruption.h"

#include "runtime/executor/commit_point.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"

enum { UNDECIDED, COMMITTED, ABANDONED };

/* Among threads the first to decide does so for all, so none has to wait. */
static bool decide(ap_interruption *in, int verdict) {
  int undecided = UNDECIDED;
  atomic_compare_exchange_strong(&in->verdict, &undecided, verdict);
  return in->verdict == ABANDONED;
}

static bool gives_up(ap_step_gate *gate) {
  ap_interruption *in = (ap_interruption *)gate;
  return *in->request && decide(in, ABANDONED);
}

static ap_status poll_processes(ap_interruption *in, ap_executor *executor, ap_error *err) {
  AP_TRY(executor->endpoint->table->drain(executor->endpoint, err));
  int64_t *votes = in->session->votes, own = gives_up(&in->gate);
  AP_TRY(ap_processes_gather(in->session, executor, &own, sizeof own, votes, err));
  for (int64_t rank = 0; rank < executor->plan->world_size; rank++)
    if (votes[rank])
      decide(in, ABANDONED);
  return AP_OK;
}

/* A thread with nothing left to do, such as an idle rank, leaves the decision to the others. */
static ap_status arrive(ap_step_gate *gate, ap_executor *executor, bool is_at_end, ap_error *err,
                        bool *out_stops) {
  ap_interruption *in = (ap_interruption *)gate;
  if (in->session->launcher)
    AP_TRY(poll_processes(in, executor, err));
  *out_stops = !is_at_end && decide(in, COMMITTED);
  return AP_OK;
}

ap_status ap_session_allow_interruption(ap_session *session, const atomic_bool *request,
                                        ap_error *err, bool *out_allowed) {
  AP_TRY(ap_commit_points_agree(session->plan, err, out_allowed));
  if (!*out_allowed)
    return AP_OK;
  session->interruption =
      (ap_interruption){.gate = {gives_up, arrive}, .session = session, .request = request};
  for (ap_executor *e = session->ranks; e < session->ranks + session->num_ranks; e++) {
    e->gate = &session->interruption.gate;
    e->commit_point = ap_commit_point(e->program);
  }
  return AP_OK;
}

bool ap_session_was_interrupted(const ap_session *session) {
  return session->interruption.verdict == ABANDONED;
}

void ap_interruption_reset(ap_interruption *interruption) { interruption->verdict = UNDECIDED; }
