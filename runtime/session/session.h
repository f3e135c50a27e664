/* What the parts of a session share. A session hosts a run of the world's ranks, each on a thread
 * that lives as long as the session does. */
#ifndef AP_RUNTIME_SESSION_SESSION_H
#define AP_RUNTIME_SESSION_SESSION_H

#include <stdatomic.h>

#include "autopar/runtime.h"
#include "runtime/host/team.h"
#include "runtime/session/held.h"
#include "runtime/session/interruption.h"
#include "runtime/session/turns.h"

/* The scalars that the session reads after each step. */
enum { AP_LOSS, AP_SKIPPED, AP_SQUARED_NORM, AP_NUM_SCALARS };

/* What a rank's last step left. */
typedef struct ap_rank_outcome {
  ap_control control;
  ap_figures counted;
  int64_t scalars[AP_NUM_SCALARS]; /* room for the rank's addend of each, in its own dtype */
} ap_rank_outcome;

typedef struct ap_step_record {
  double loss, seconds, learning_rate, gradient_norm;
  bool skipped, replayed;
} ap_step_record;

/* One of the session's plans. */
struct ap_hosted_plan {
  ap_hosted_plan *next;
  const ap_plan *plan;
  ap_arena arena;
  ap_binary *binary;
  ap_map grouped_steps;
  ap_executor *ranks;           /* the hosted ones */
  ap_held_tensor **held;        /* by tensor; NULL for one that lies in the arena */
  struct ap_lent_tensor *lent;  /* by tensor: the caller's buffer, if bound; NULL until one is */
  ap_rank_outcome *outcomes;    /* by rank of the world */
  int64_t tally_size, *tallies; /* by rank of the world, that many counts of its experts' tokens */
  int64_t scalar_bindings[AP_NUM_SCALARS]; /* -1 for one that the plan lacks */
  bool is_prepared;                        /* for the arena where it now is */
  bool has_run, has_tried_capture;
};

/* What a hosted rank has for all the plans. */
typedef struct ap_member {
  ap_device *device;
  ap_endpoint *endpoint;
  char *arena, *staging; /* the second only under a launcher */
  int64_t arena_bytes;
  bool is_stranded; /* a failed call may still use its memory */
} ap_member;

struct ap_session {
  ap_hosted_plan *plans;
  ap_hosted_plan *hosted; /* the one in use, whose `plan` and `ranks` these are */
  const ap_plan *plan;
  ap_executor *ranks;
  const ap_hosted_plan *has_results; /* in the arena; NULL if none has */
  ap_pool *pools;
  bool trains;         /* some plan does, or did: then only such plans' steps count */
  int64_t evaluations; /* the other plans' steps since the last that counted */
  bool is_traced;

  ap_turns turns;
  ap_session_config config;
  ap_transport transport; /* the caller's, or zeros */
  ap_arena arena;
  ap_groupings groupings;
  ap_backend *backend;
  ap_fabric *fabric;
  ap_team *team;
  int64_t first_rank, num_ranks; /* those that this process hosts */
  ap_member *members;
  const ap_launcher *launcher; /* NULL unless other processes host the other ranks */
  int64_t world_grouping;      /* with a launcher: the grouping that has all ranks in one group */
  int64_t *arena_bytes;        /* by rank of the world */
  void **blocks;               /* by rank of the world: its block of the tensor being fetched */
  const void **addends;        /* room for one pointer a rank */
  AP_VEC(const char *) warnings;
  AP_VEC(ap_step_record) steps;
  int64_t steps_before;     /* those of the checkpoint that was loaded */
  AP_VEC(ap_setting) notes; /* the texts are from malloc() */
  ap_map checkpoints;       /* by folder: those that it may replace */
  int64_t *votes;           /* room for one number a rank */
  ap_interruption interruption;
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

/* Runs a task that cannot fail on each hosted rank's thread. The caller's CUDA context stays. */
void ap_session_run_team(ap_session *session, ap_team_task *task, void *context);
AP_NODISCARD ap_status ap_session_check_alive(const ap_session *session, ap_error *err);

/* Runs the task on each hosted rank's own thread. The first failure stops the others' waits, is the
 * one reported, and ends the session. */
AP_NODISCARD ap_status ap_session_each_rank(ap_session *session, ap_rank_task *task, void *context,
                                            ap_error *err);

/* Ends the session for a failure outside it, and with it the other processes' waits. */
void ap_session_abandon(ap_session *session, const ap_error *reason);

/* A plan enters a session in these steps, between which its kernels are built and the ranks' groups
 * made. The first puts it in use, unless it fails; the third is a task for each rank. */
AP_NODISCARD ap_status ap_plans_add(ap_session *session, const ap_plan *plan, ap_error *err);
void ap_plans_size_arenas(ap_session *session);
AP_NODISCARD ap_rank_task ap_plans_load_rank;
AP_NODISCARD ap_status ap_plans_commit(ap_session *session, ap_error *err);
/* Before a step: prepares the plan in use again, if the arena has moved, and for a trace. */
AP_NODISCARD ap_status ap_plans_prepare(ap_session *session, ap_error *err);
/* Before a step: on GPUs, captures the plan in use, once it has had one eager step. */
AP_NODISCARD ap_status ap_session_capture(ap_session *session, ap_error *err);
/* After its executors are released. */
void ap_plans_free(ap_session *session, ap_hosted_plan *hosted);

void ap_session_switch(ap_session *session, ap_hosted_plan *hosted);
/* Switches to a plan that has all the state, for a checkpoint. */
AP_NODISCARD ap_status ap_session_use_whole_state(ap_session *session, ap_error *err);

/* Copies the text, unless the session has that warning already. */
AP_NODISCARD ap_status ap_session_warn(ap_session *session, const char *text, ap_error *err);

/* A tensor's elements, numbered in row-major order. The ranks' threads call `read`. */
typedef struct ap_element_source {
  ap_status (*read)(void *context, int64_t first, int64_t count, void *target, ap_error *err);
  void *context;
  bool is_common; /* known to be the same in all processes */
  bool is_frozen; /* an input that holds weights, which checkpoints then vouch for */
} ap_element_source;

/* ap_hash() of all the elements. */
AP_NODISCARD ap_status ap_source_fingerprint(const ap_element_source *source, const ap_type *type,
                                             ap_error *err, uint64_t *out_fingerprint);
/* The first rank whose process has another number than rank 0, or 0. */
AP_NODISCARD ap_status ap_session_find_dissent(ap_session *session, uint64_t own, ap_error *err,
                                               int64_t *out_rank);
/* Before a step: refuses, in all processes, a tensor that they have fed with different values. */
AP_NODISCARD ap_status ap_session_compare_feeds(ap_session *session, ap_error *err);

/* As ap_session_feed_seeded(). */
AP_NODISCARD ap_status ap_session_feed_from_seed(ap_session *session, int64_t tensor,
                                                 bool is_frozen, ap_error *err);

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

/* For a tensor whose number is in range. */
AP_NODISCARD ap_status ap_session_check_feedable(const ap_session *session, int64_t tensor,
                                                 ap_error *err);
AP_NODISCARD ap_status ap_session_check_fetchable(const ap_session *session, int64_t tensor,
                                                  ap_error *err);

/* What a fetch takes from a rank: 0 if its block is empty, or is a copy of an earlier rank's. */
int64_t ap_fetched_bytes(const ap_type *type, int64_t rank);

/* A whole, dense tensor of the caller's, on the GPU of a hosted rank. */
typedef struct ap_gpu_tensor {
  ap_device *device;
  char *data;
  bool may_exceed_one; /* truth values as bytes, which are made 0 or 1 on the way in */
} ap_gpu_tensor;

/* As ap_session_feed() or ap_session_fetch(). */
AP_NODISCARD ap_status ap_session_move_gpu_tensor(ap_session *session, int64_t tensor,
                                                  const ap_gpu_tensor *caller, bool feeds,
                                                  ap_error *err);

/* Builds a whole tensor from `session->blocks`, which it may overwrite. Of the ranks that hold
 * copies of a block, it reads only the first. */
void ap_session_assemble(ap_session *session, const ap_type *type, void *whole);

/* Before and after a step: reads the bound inputs, and writes the other bound tensors. */
AP_NODISCARD ap_status ap_session_read_bound(ap_session *session, ap_error *err);
AP_NODISCARD ap_status ap_session_write_bound(ap_session *session, ap_error *err);

/* Where element `local` of a block lies in the whole tensor. */
int64_t ap_global_index(const ap_type *type, const ap_box *box, int64_t local);
/* How many of the block's elements in a row are neighbours in the whole tensor too. */
int64_t ap_run_length(const ap_type *type, const ap_box *box);

/* The box of a whole tensor. */
ap_box ap_whole_box(const ap_type *type);

/* Opens the back end, and builds the first plan's kernels. */
AP_NODISCARD ap_status ap_session_open_backend(ap_session *session, int64_t local_ranks,
                                               ap_error *err);

/* Under a launcher, narrows the session to this process's rank, or refuses a wrong launch. */
AP_NODISCARD ap_status ap_processes_join(ap_session *session, ap_error *err);
/* Under a launcher, opens the back end and the fabric, and refuses processes that disagree. */
AP_NODISCARD ap_status ap_processes_open_target(ap_session *session, ap_fabric_config config,
                                                ap_error *err);
/* Refuses a further plan that is not the same in all processes. Does nothing without a launcher. */
AP_NODISCARD ap_status ap_processes_compare_plans(ap_session *session, const ap_plan *plan,
                                                  ap_error *err);
/* The staging space that the calls below need. */
int64_t ap_processes_staging_bytes(const ap_session *session);
/* Gives every process the host's bytes of rank 0. Does nothing without a launcher. */
AP_NODISCARD ap_status ap_session_broadcast(ap_session *session, void *data, int64_t bytes,
                                            ap_error *err);
AP_NODISCARD ap_status ap_session_broadcast_from(ap_session *session, int64_t root, void *data,
                                                 int64_t bytes, ap_error *err);
/* The rest run on the rank's thread. Every process gives `bytes`, a multiple of 8, and gets those
 * of all, by rank. `own` may lie in `all`. */
AP_NODISCARD ap_status ap_processes_gather(ap_session *session, ap_executor *executor,
                                           const void *own, int64_t bytes, void *all,
                                           ap_error *err);
/* A block goes from a device to rank 0's host, which may take it a piece at a time. */
enum { AP_PIECE_BYTES = 1 << 20 };
AP_NODISCARD ap_status ap_processes_send_block(ap_executor *executor, char *block, int64_t bytes,
                                               ap_error *err);
AP_NODISCARD ap_status ap_processes_receive_block(ap_session *session, ap_executor *executor,
                                                  int64_t sender, char *host, int64_t bytes,
                                                  ap_error *err);

#endif
