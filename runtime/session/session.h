/* What the parts of a session share. A session hosts a run of the world's ranks, each on a thread
 * that lives as long as the session does. */
#ifndef AP_RUNTIME_SESSION_SESSION_H
#define AP_RUNTIME_SESSION_SESSION_H

#include <stdatomic.h>

#include "autopar/runtime.h"
#include "runtime/executor/executor.h"
#include "runtime/host/team.h"

/* The scalars that the session reads after each step. */
enum { AP_LOSS, AP_SKIPPED, AP_NUM_SCALARS };

/* What a rank's last step left. */
typedef struct ap_rank_outcome {
  ap_control control;
  ap_figures counted;
  int64_t scalars[AP_NUM_SCALARS]; /* room for the rank's addend of each, in its own dtype */
} ap_rank_outcome;

typedef struct ap_step_record {
  double loss, seconds, learning_rate;
  bool skipped;
} ap_step_record;

struct ap_session {
  const ap_plan *plan;
  ap_session_config config;
  ap_arena arena;
  ap_groupings groupings;
  ap_backend *backend;
  ap_fabric *fabric;
  ap_team *team;
  int64_t first_rank, num_ranks; /* those that this process hosts */
  ap_executor *ranks;
  const ap_launcher *launcher; /* NULL unless other processes host the other ranks */
  int64_t world_grouping;      /* with a launcher: the grouping that has all ranks in one group */
  ap_rank_outcome *outcomes;   /* by rank of the world */
  void **blocks;               /* by rank of the world: its block of the tensor being fetched */
  const void **addends;        /* room for one pointer a rank */
  bool *fed;                   /* by tensor */
  struct ap_lent_tensor *lent; /* by tensor: the caller's buffer, if bound; NULL until one is */
  int64_t scalar_bindings[AP_NUM_SCALARS]; /* -1 for one that the plan lacks */
  AP_VEC(ap_step_record) steps;
  int64_t steps_before;     /* those of the checkpoint that was loaded */
  AP_VEC(ap_setting) notes; /* the texts are from malloc() */
  int64_t *votes;           /* room for one number a rank */
  atomic_bool failed;

  /* A call returns only when all of this process's ranks have. These let another thread see that
   * one of them never will. */
  ap_wait_board board;            /* of MPI */
  _Atomic int64_t *last_finished; /* by hosted rank: the number of its last step */
  atomic_bool has_first_failure;
  ap_error first_failure;
};

typedef ap_status ap_rank_task(ap_session *session, ap_executor *executor, void *context,
                               ap_error *err);

/* Runs the task on each hosted rank's own thread. The first failure stops the others' waits, is the
 * one reported, and ends the session. */
AP_NODISCARD ap_status ap_session_each_rank(ap_session *session, ap_rank_task *task, void *context,
                                            ap_error *err);

/* Ends the session for a failure outside it, and with it the other processes' waits. */
void ap_session_abandon(ap_session *session, const ap_error *reason);

/* A tensor's elements, numbered in row-major order. The ranks' threads call both functions. */
typedef struct ap_element_source {
  ap_status (*read)(void *context, int64_t first, int64_t count, void *target, ap_error *err);
  /* The rank has read all that it needs from `first` up to `end`. May be NULL. */
  void (*release)(void *context, int64_t first, int64_t end);
  void *context;
} ap_element_source;

/* As ap_session_feed(). A rank reads only its own block, and holds little of it at a time. */
AP_NODISCARD ap_status ap_session_feed_runs(ap_session *session, int64_t tensor,
                                            const ap_element_source *source, ap_error *err);

/* As ap_session_each_rank(), for a task that waits for no other rank and whose failure does no harm
 * to the session. Every process gets the failure of the lowest rank that had one. */
AP_NODISCARD ap_status ap_session_attempt(ap_session *session, ap_rank_task *task, void *context,
                                          ap_error *err);

/* `entries` has `bytes`, a multiple of 8, for each rank of the world. Fills in those of the ranks
 * that other processes host. */
AP_NODISCARD ap_status ap_session_share(ap_session *session, void *entries, int64_t bytes,
                                        ap_error *err);

/* Copies a note whose name is new. */
AP_NODISCARD ap_status ap_session_add_note(ap_session *session, ap_setting note, ap_error *err);
void ap_session_clear_notes(ap_session *session);

/* Where the rank's device holds its block of a binding; a NULL `data` if it holds no elements. */
ap_region ap_bound_region(const ap_executor *executor, int64_t binding);

/* Checks a caller's tensor number and, unless `bytes` is NULL, the size of its data. */
AP_NODISCARD ap_status ap_session_check_tensor(const ap_session *session, int64_t tensor,
                                               const int64_t *bytes, ap_error *err);

/* Builds a whole tensor from `session->blocks`, which it may overwrite. Of the ranks that hold
 * copies of a block, it reads only the first. */
void ap_session_assemble(ap_session *session, const ap_type *type, void *whole);

/* Before and after a step: reads the bound inputs, and writes the other bound tensors. */
AP_NODISCARD ap_status ap_session_read_bound(ap_session *session, ap_error *err);
AP_NODISCARD ap_status ap_session_write_bound(ap_session *session, ap_error *err);

/* The box of a whole tensor. */
ap_box ap_whole_box(const ap_type *type);

/* Under a launcher, narrows the session to this process's rank, or refuses a wrong launch. */
AP_NODISCARD ap_status ap_processes_join(ap_session *session, ap_error *err);
/* Under a launcher, opens the back end and the fabric, and refuses processes that disagree. */
AP_NODISCARD ap_status ap_processes_open_target(ap_session *session, ap_fabric_config config,
                                                ap_error *err);
/* The program's arena, and the staging space that the calls below need. */
int64_t ap_processes_arena_bytes(const ap_session *session, const ap_plan_program *program);
/* Gives every process the host's bytes of rank 0. Does nothing without a launcher. */
AP_NODISCARD ap_status ap_session_broadcast(ap_session *session, void *data, int64_t bytes,
                                            ap_error *err);
/* The rest run on the rank's thread. Every process gives `bytes`, a multiple of 8, and gets those
 * of all, by rank. `own` may lie in `all`. */
AP_NODISCARD ap_status ap_processes_gather(ap_session *session, ap_executor *executor,
                                           const void *own, int64_t bytes, void *all,
                                           ap_error *err);
/* A block goes from a device to rank 0's host. */
AP_NODISCARD ap_status ap_processes_send_block(ap_executor *executor, char *block, int64_t bytes,
                                               ap_error *err);
AP_NODISCARD ap_status ap_processes_receive_block(ap_executor *executor, int64_t sender, char *host,
                                                  int64_t bytes, ap_error *err);

#endif
