/* Under a launcher each process feeds whole tensors and keeps its own blocks. If the tensors
 * differed, the ranks would train on a mixture, and no result would show it. So a feed leaves a
 * fingerprint, and the processes compare theirs before a step. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/hash.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"

enum { RUN_BYTES = 1 << 17 };

static ap_status hash_runs(const ap_element_source *source, const ap_type *type, ap_hasher *hasher,
                           char *run, ap_error *err) {
  int64_t total = ap_type_elements(type), item = ap_dtype_bytes(type->dtype);
  for (int64_t first = 0, count; first < total; first += count) {
    count = ap_min(total - first, RUN_BYTES / item);
    AP_TRY(source->read(source->context, first, count, run, err));
    ap_hasher_add(hasher, run, (size_t)(count * item));
  }
  return AP_OK;
}

ap_status ap_source_fingerprint(const ap_element_source *source, const ap_type *type, ap_error *err,
                                uint64_t *out_fingerprint) {
  ap_hasher *hasher = ap_hasher_create();
  char *run = calloc(1, RUN_BYTES);
  ap_status status =
      hasher && run ? hash_runs(source, type, hasher, run, err) : ap_out_of_memory(err);
  *out_fingerprint = status == AP_OK ? ap_hasher_result(hasher) : 0;
  free(run);
  ap_hasher_destroy(hasher);
  return status;
}

ap_status ap_session_find_dissent(ap_session *session, uint64_t own, ap_error *err,
                                  int64_t *out_rank) {
  *out_rank = 0;
  if (!session->launcher)
    return AP_OK;
  session->votes[session->first_rank] = (int64_t)own;
  AP_TRY(ap_session_share(session, session->votes, sizeof *session->votes, err));
  for (int64_t rank = session->plan->world_size - 1; rank > 0; rank--)
    if (session->votes[rank] != session->votes[0])
      *out_rank = rank;
  return AP_OK;
}

static ap_status refuse_first_difference(ap_session *session, ap_error *err) {
  int64_t tensor = -1, rank = 0;
  while (rank == 0 && ++tensor < session->plan->num_tensors)
    if (session->hosted->held[tensor])
      AP_TRY(
          ap_session_find_dissent(session, session->hosted->held[tensor]->fingerprint, err, &rank));
  return ap_fail(err, AP_INVALID,
                 "step %" PRId64 ": '%.200s' differs between rank %" PRId64 " and rank 0; every "
                 "process must give the same whole tensor, of which it then takes its own block",
                 ap_session_steps_done(session) + 1,
                 rank ? ap_tensor_binding(session->plan, tensor)->name : "an input", rank);
}

ap_status ap_session_compare_feeds(ap_session *session, ap_error *err) {
  uint64_t all = 0;
  for (int64_t i = 0; session->launcher && i < session->plan->num_tensors; i++) {
    const ap_held_tensor *held = session->hosted->held[i];
    if (held && held->fingerprint)
      all += ap_hash((uint64_t[]){(uint64_t)i, held->fingerprint}, 2 * sizeof all);
  }
  int64_t rank;
  AP_TRY(ap_session_find_dissent(session, all, err, &rank));
  return rank == 0 ? AP_OK : refuse_first_difference(session, err);
}
