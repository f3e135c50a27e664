/* Storing plans and running them. Needs no compiler.
 *
 * A plan holds source code that a session builds and runs: load only plans that you would trust as
 * programs. Tensors cross this interface whole, dense and row-major, whatever their layout. */
#ifndef AUTOPAR_RUNTIME_H
#define AUTOPAR_RUNTIME_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "autopar/status.h"
#include "autopar/tensor.h"

AP_BEGIN_DECLS

typedef struct ap_plan ap_plan;
typedef struct ap_session ap_session;

/* Reads and checks a plan file. The caller owns `*out_plan` and frees it with ap_plan_destroy().
 * On failure `*out_plan` is NULL. */
AP_NODISCARD ap_status ap_plan_load(const char *path, ap_error *err, ap_plan **out_plan);

/* Replaces the file atomically. Borrows `plan`. */
AP_NODISCARD ap_status ap_plan_save(const ap_plan *plan, const char *path, ap_error *err);

/* Accepts NULL. The plan's sessions must be closed first. */
void ap_plan_destroy(ap_plan *plan);

typedef struct ap_tensor_info {
  const char *name; /* owned by the plan; a gradient has the name of its parameter */
  ap_binding_role role;
  bool is_batch;
  ap_dtype dtype;
  int rank;
  int64_t shape[AP_MAX_DIMS];
  int64_t bytes;
} ap_tensor_info;

/* Describes the plan's tensor number `index`, counting from 0. False past the last. A tensor that
 * several stages hold is listed once. */
bool ap_plan_tensor(const ap_plan *plan, int64_t index, ap_tensor_info *out_info);

/* Whether every rank holds all of the tensor. */
bool ap_plan_is_replicated(const ap_plan *plan, int64_t tensor);

/* The learning rate that the plan was compiled with. */
double ap_plan_learning_rate(const ap_plan *plan);

typedef struct ap_session_config {
  int64_t seed;           /* of dropout masks and of seeded tensors */
  double timeout_seconds; /* for any one wait on other ranks; 0 for the default */
  bool ignores_launcher;  /* all ranks are threads of this process, even under mpirun or srun */
} ap_session_config;

/* Builds the kernels, starts the ranks and gives each its memory, all zeros. A NULL `config` is
 * like one of zeros.
 *
 * Borrows `plan`, which must outlive the session. The caller owns `*out_session` and frees it with
 * ap_session_close(). On failure `*out_session` is NULL. Any thread may use a session; a call waits
 * for one that another thread is making. In a forked child, each call that can fail does.
 * Under a launcher, every process makes the same calls in the same order. The session starts MPI
 * if it needs it and the caller has not; MPI then ends when the process exits with status 0. */
AP_NODISCARD ap_status ap_session_open(const ap_plan *plan, const ap_session_config *config,
                                       ap_error *err, ap_session **out_session);

/* Accepts NULL. Waits for a call that another thread is making; none may follow it. Does nothing in
 * a forked child. */
void ap_session_close(ap_session *session);

/* Makes `plan` the one that the session's other calls mean: the one that steps run and whose
 * tensors the numbers count. A plan that is new to the session is built and loaded first; it must
 * have the session's target and number of ranks, and outlive its time in the session.
 *
 * The state is the session's: plans share each parameter, optimizer state and written buffer by
 * name, and must give it one shape and layout. They share inputs that are alike too. Their other
 * memory is one arena, as large as the largest of them needs, so a plan's results and gradients
 * last only until another plan is run, added or dropped. If any plan trains, the steps of those
 * that do not are left out of ap_session_steps_done() and the report's steps, and the count
 * starts from 0 when the first one that trains is added.
 *
 * A refusal leaves the state, and the plan in use, as they were. */
AP_NODISCARD ap_status ap_session_use_plan(ap_session *session, const ap_plan *plan, ap_error *err);

/* Frees the kernels, inputs and memory that only this plan needs. The state stays. The plan must
 * not be the one in use. */
AP_NODISCARD ap_status ap_session_drop_plan(ap_session *session, const ap_plan *plan,
                                            ap_error *err);

/* What the session has to say about its speed, such as that cuDNN is missing. Warnings are numbered
 * from 0, and each comes once; NULL past the last. Owned by the session. */
const char *ap_session_warning(const ap_session *session, int64_t index);

/* Sets an input, a parameter, a buffer or optimizer state, which keeps its value until it is set
 * again or a step updates it. Each rank copies its block of `data` before the call returns.
 *
 * Under a launcher, an input must be the same in all processes, or the next step is refused and
 * changes nothing. Any other tensor gets the values of rank 0. */
AP_NODISCARD ap_status ap_session_feed(ap_session *session, int64_t tensor, const void *data,
                                       int64_t bytes, ap_error *err);

/* As ap_session_feed(), for an input that holds weights. Under a launcher it gets the values of
 * rank 0. A save records their checksum, and a load is refused if other values have been fed this
 * way. */
AP_NODISCARD ap_status ap_session_feed_frozen(ap_session *session, int64_t tensor, const void *data,
                                              int64_t bytes, ap_error *err);

/* As ap_session_feed(), from the tensor `name` of a safetensors file. Each rank reads only its own
 * block, so the processes must see the same file. Floats are converted. `start` is NULL, or has the
 * index of each dim at which the plan's tensor lies within a larger one. */
AP_NODISCARD ap_status ap_session_feed_stored(ap_session *session, int64_t tensor, const char *path,
                                              const char *name, const int64_t *start,
                                              ap_error *err);

/* Into how many parts the processes divide a batch's rows, and which part is this one's. Without a
 * launcher there is one. */
int64_t ap_session_data_ranks(const ap_session *session);
int64_t ap_session_data_rank(const ap_session *session);

/* As ap_session_feed() and ap_session_fetch_everywhere(), for only this process's rows. The tensor
 * is the rows of all data ranks in their order, and each may have any number, 0 included. Processes
 * with one data rank must give the same. */
AP_NODISCARD ap_status ap_session_feed_rows(ap_session *session, int64_t tensor, const void *data,
                                            int64_t num_rows, ap_error *err);
AP_NODISCARD ap_status ap_session_fetch_rows(ap_session *session, int64_t tensor, void *data,
                                             int64_t num_rows, ap_error *err);

/* As ap_session_feed(), with values that depend only on the seed, the name and the index. */
AP_NODISCARD ap_status ap_session_feed_seeded(ap_session *session, int64_t tensor, ap_error *err);

/* Runs one step, once every input, parameter and buffer has been fed. `*out_loss` is the first
 * result if that is a float scalar, and NaN otherwise. After a failed step the session can only be
 * closed, unless the cause is an index out of range in a plan that does not train, or that computes
 * indices from its weights: such a step updates nothing. */
AP_NODISCARD ap_status ap_session_step(ap_session *session, double learning_rate, ap_error *err,
                                       double *out_loss);

/* The global norm of the last step's gradients, before clipping. NaN without --grad-norm. */
double ap_session_gradient_norm(const ap_session *session);

/* Whether the last step left out its update, as it does under --amp if a gradient is not finite. */
bool ap_session_skipped(const ap_session *session);

/* Assembles a tensor in the caller's `data`. Results and gradients are those of the last step.
 * Under a launcher, only the `data` of rank 0 is written. */
AP_NODISCARD ap_status ap_session_fetch(ap_session *session, int64_t tensor, void *data,
                                        int64_t bytes, ap_error *err);

/* As ap_session_fetch(), for `count` indices of the first dim from `first` on. So a tensor can be
 * written to a file by a process that has no room for it. */
AP_NODISCARD ap_status ap_session_fetch_slice(ap_session *session, int64_t tensor, int64_t first,
                                              int64_t count, void *data, ap_error *err);

/* As ap_session_fetch(), and under a launcher every process gets the tensor. */
AP_NODISCARD ap_status ap_session_fetch_everywhere(ap_session *session, int64_t tensor, void *data,
                                                   int64_t bytes, ap_error *err);

/* As ap_session_fetch(), but under a launcher any process may call it alone. It fails with
 * AP_UNAVAILABLE, and the session goes on, unless that process's rank holds the whole tensor. */
AP_NODISCARD ap_status ap_session_fetch_local(ap_session *session, int64_t tensor, void *data,
                                              int64_t bytes, ap_error *err);

/* The rank of this process under a launcher, and otherwise 0. */
int64_t ap_session_first_rank(const ap_session *session);

/* How many steps the state has had, skipped ones and those before a loaded checkpoint included. */
int64_t ap_session_steps_done(const ap_session *session);

/* For state that was fed from another session: dropout masks and AdamW's bias correction go on from
 * this count, and the report starts again. */
AP_NODISCARD ap_status ap_session_set_steps_done(ap_session *session, int64_t steps, ap_error *err);

/* Stores the parameters, the optimizer's state, the step count, the seed and the notes in `folder`,
 * which is made if it is missing, and which all ranks must share. Each rank writes its own blocks.
 *
 * The folder's previous checkpoint is replaced all at once or not at all, and its other files are
 * left alone. It must be one that this session wrote, or loaded in full. Parameters or optimizer
 * state that are not finite replace no checkpoint. After a refusal, or if a file cannot be written,
 * every process gets the failure, and the session can go on. Borrows `folder`. */
AP_NODISCARD ap_status ap_session_save(ap_session *session, const char *folder, ap_error *err);

/* As ap_session_save(), but the checkpoint that it replaces may be any run's. */
AP_NODISCARD ap_status ap_session_overwrite(ap_session *session, const char *folder, ap_error *err);

/* Takes all that ap_session_save() stored, whatever the strategy that it was saved under. The
 * parameters then count as fed, and the report starts again. Inputs stay as they are.
 *
 * The parameters and the optimizer must be the checkpoint's, but a plan that updates nothing takes
 * the parameters of any optimizer's. A checkpoint that is refused, as missing, damaged or another
 * model's, changes nothing. Borrows `folder`. */
AP_NODISCARD ap_status ap_session_load(ap_session *session, const char *folder, ap_error *err);

/* Notes are UTF-8 texts of the caller's, such as a position in its data, that are saved and loaded
 * with the state. A checkpoint has those of rank 0. Copies both texts; a NULL `value` removes the
 * note. */
AP_NODISCARD ap_status ap_session_set_note(ap_session *session, const char *name, const char *value,
                                           ap_error *err);
/* NULL if there is no such note. Owned by the session, until the note is set or a load. */
const char *ap_session_note(const ap_session *session, const char *name);

/* The largest `own` of all the session's processes. With it they can stop after the same step,
 * though only one of them got a signal. */
AP_NODISCARD ap_status ap_session_agree(ap_session *session, int64_t own, ap_error *err,
                                        int64_t *out_largest);

/* How many processes the session has: one for each rank under a launcher, and otherwise 1. */
int64_t ap_session_processes(const ap_session *session);

/* Every process gives `count` numbers, and gets those of all processes in `all`, by rank. */
AP_NODISCARD ap_status ap_session_all_gather(ap_session *session, const int64_t *own, int64_t count,
                                             int64_t *all, ap_error *err);

/* Overwrites every process's `data`, in host memory, with that of rank 0. */
AP_NODISCARD ap_status ap_session_from_first(ap_session *session, void *data, int64_t bytes,
                                             ap_error *err);

/* XXH3-64, as in checkpoints. It tells contents apart, and does not resist forgery. */
int64_t ap_checksum(const void *data, size_t bytes);

/* Times each instruction of the steps that follow. On a GPU the host then waits for each one, so
 * those steps are slower, and nothing in them overlaps. */
AP_NODISCARD ap_status ap_session_start_trace(ap_session *session, ap_error *err);

/* Writes the last timed step of this process's ranks in Chrome's trace format. Replaces the file
 * atomically. */
AP_NODISCARD ap_status ap_session_write_trace(const ap_session *session, const char *path,
                                              ap_error *err);

enum { AP_ALL_RANKS = -1 };

/* Names the machines that the plan's times are predicted for, as the option "cluster" does: a
 * preset or a JSON file. Reports then have "predicted". A plan's file does not keep this. */
AP_NODISCARD ap_status ap_plan_set_cluster(ap_plan *plan, const char *name, ap_error *err);

/* The report as JSON text, for one rank or AP_ALL_RANKS: what the plan predicts, and what the
 * session's last step counted. The caller owns `*out_json` and frees it with free(). */
AP_NODISCARD ap_status ap_plan_report(const ap_plan *plan, int64_t rank, double compile_seconds,
                                      ap_error *err, char **out_json);
AP_NODISCARD ap_status ap_session_report(ap_session *session, int64_t rank, double compile_seconds,
                                         ap_error *err, char **out_json);

/* What `autopar explain` prints, under the heading `name`, for one rank or AP_ALL_RANKS. The caller
 * owns `*out_text` and frees it with free(). */
AP_NODISCARD ap_status ap_plan_explain(const ap_plan *plan, const char *name, int64_t rank,
                                       ap_error *err, char **out_text);

/* The compiler's warning number `index`, counting from 0; NULL past the last. Owned by the plan. */
const char *ap_plan_warning(const ap_plan *plan, int64_t index);

AP_END_DECLS

#endif
