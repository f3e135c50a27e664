/* The tensors that a session holds for its plans, by name and layout.
 *
 * State is parameters, the optimizer's state and written buffers. It lasts as long as the session,
 * and every plan must bind it alike. An input lasts while a plan binds it, and plans that bind it
 * alike share it. */
#ifndef AP_RUNTIME_SESSION_HELD_H
#define AP_RUNTIME_SESSION_HELD_H

#include "runtime/executor/executor.h"

typedef struct ap_held_tensor {
  const char *name;
  bool is_state, is_optimizers, is_fed;
  bool is_frozen;       /* fed as frozen weights */
  uint64_t fingerprint; /* of what was fed, if that is frozen or may differ by process; or 0 */
  int64_t num_plans;    /* that bind it */
  int64_t num_copies;
  ap_type *types;   /* by copy, on the session's meshes */
  int64_t *offsets; /* in the pool, by copy and then by hosted rank; -1 where a rank has none */
  struct ap_pool *pool;
} ap_held_tensor;

/* One allocation on each hosted rank, since a GPU rounds each allocation up by much. */
typedef struct ap_pool {
  struct ap_pool *next;
  ap_arena arena;
  AP_VEC(ap_held_tensor *) tensors;
  int64_t *bytes; /* by hosted rank, as is `memory` */
  char **memory;
} ap_pool;

typedef struct ap_session ap_session;
typedef struct ap_hosted_plan ap_hosted_plan;

/* Finds each of the plan's held tensors, or lists it in a new pool that has no memory yet. Refuses
 * state that the plan binds otherwise. After a failure too, ap_held_release() undoes it. */
AP_NODISCARD ap_status ap_held_bind(ap_session *session, ap_hosted_plan *hosted, ap_error *err);
/* Once the plan is in the session: what it treats as state is state from now on. */
void ap_held_commit(ap_hosted_plan *hosted);
void ap_held_release(ap_hosted_plan *hosted);

/* On a rank's thread: what the new pools need, their memory, and the executor's addresses. */
int64_t ap_held_new_bytes(const ap_session *session, int64_t member);
AP_NODISCARD ap_status ap_held_allocate(ap_session *session, ap_executor *executor, ap_error *err);

/* Pools with no state and no bound input, or with `all` every pool: each rank frees its memory, and
 * then the session forgets them. */
void ap_held_free_pools(ap_session *session, int64_t member, bool all);
void ap_held_forget_pools(ap_session *session, bool all);

/* Whether the plan binds all the session's state. */
bool ap_held_covers_state(const ap_session *session, const ap_hosted_plan *hosted);

/* By the tensor's number in the plan in use. */
bool ap_session_is_fed(const ap_session *session, int64_t tensor);
void ap_session_mark_fed(ap_session *session, int64_t tensor);

#endif
