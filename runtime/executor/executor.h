/* Runs one rank's program. All is derived once, so a step only walks a list of calls, or on a GPU
 * replays their graph. */
#ifndef AP_RUNTIME_EXECUTOR_EXECUTOR_H
#define AP_RUNTIME_EXECUTOR_EXECUTOR_H

#include "runtime/executor/rounds.h"
#include "runtime/executor/slots.h"
#include "runtime/plan/forecast.h"

/* Where an instruction's calls, slotted addresses and part of the tally start. */
typedef struct ap_call_index {
  int64_t call, address, tally;
} ap_call_index;

/* Decides whether a step goes past its commit point. A replayed step does not ask. */
typedef struct ap_step_gate {
  /* Before that point: whether the rank's work is in vain, so that it makes only its collectives.
   */
  bool (*gives_up)(struct ap_step_gate *gate);
  ap_status (*arrive)(struct ap_step_gate *gate, ap_executor *executor, bool is_at_end,
                      ap_error *err, bool *out_stops);
} ap_step_gate;

/* The caller sets the fields above the gap and zeroes the rest; all of those are borrowed. */
struct ap_executor {
  const ap_plan *plan;
  const ap_plan_program *program;
  const ap_groupings *groupings;
  const ap_map *grouped_steps;
  int64_t rank;
  ap_device *device;
  ap_endpoint *endpoint;
  ap_memory memory;
  ap_step_gate *gate; /* may be NULL */
  int64_t commit_point;
  int64_t *tally; /* of ap_tally_size(): the tokens of its experts in the last step */

  ap_arena arena;
  ap_module *module;
  ap_library_calls libraries;
  ap_arena call_arena; /* of the next four, which hold addresses */
  ap_calls calls;
  ap_slotted_addresses addresses;
  ap_running_round round;
  ap_call_index *starts; /* by instruction, and one past the last */
  bool *is_recorded;     /* by event, in this step */
  ap_step_graph *graph;  /* NULL unless steps are replayed */
  bool skips;            /* the conditional instructions, by the last test */
  ap_figures counted;    /* of the last step's calls */
  /* NULL unless steps are timed: when each instruction of the last step began, then when the last
   * ended. */
  double *times;
};

/* Loads the kernels and prepares the library calls. Whether or not it fails, the caller ends with
 * ap_executor_release(). */
AP_NODISCARD ap_status ap_executor_load(ap_executor *executor, const ap_binary *binary,
                                        ap_error *err);
void ap_executor_release(ap_executor *executor);

/* Works out the calls for the executor's `memory`; again whenever that has moved. */
AP_NODISCARD ap_status ap_executor_prepare(ap_executor *executor, ap_error *err);

/* On a GPU, makes each distinct library call once, which overwrites the arena. A library loads a
 * kernel at its first use, and that would hang behind a collective in flight. */
AP_NODISCARD ap_status ap_executor_warm_up(ap_executor *executor, ap_error *err);

/* On a GPU, captures a step without running it. All ranks do so together, or none. */
AP_NODISCARD ap_status ap_executor_capture(ap_executor *executor, ap_error *err);
void ap_executor_drop_graph(ap_executor *executor);

/* Makes room for `times`. Timed steps are not replayed. */
AP_NODISCARD ap_status ap_executor_start_timing(ap_executor *executor, ap_error *err);

/* Writes `control`, runs the jobs, drains the streams and reads `control` back. */
AP_NODISCARD ap_status ap_executor_step(ap_executor *executor, ap_control *control, ap_error *err);

#endif
