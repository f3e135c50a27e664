/* Where a run's inputs, parameters and buffers come from: the files of --input, or the seed. With
 * --resume, the parameters come from the checkpoint, and so do the buffers that it has. */
#ifndef AP_TOOLS_AUTOPAR_INPUTS_H
#define AP_TOOLS_AUTOPAR_INPUTS_H

#include "runtime/checkpoint/checkpoint.h"
#include "tools/autopar/command.h"
#include "tools/autopar/input_files.h"

typedef struct inputs {
  input_files files;   /* none for seeded values */
  ap_map stored;       /* by the name of an argument that they give: its ap_stored_tensor */
  int64_t first_batch; /* of the files, for the run's first step */
  bool is_resumed;
  bool are_common;   /* all processes have opened the same files */
  bool marks_frozen; /* for a checkpoint */
  ap_arena arena;
  ap_map resumed_buffers;    /* by name */
  ap_checkpoint *checkpoint; /* kept for the runs of --check; otherwise NULL */
} inputs;

/* Holds the files to the plan before any work starts, and notes what will be converted. `in` comes
 * from resume_prepare(). Whether or not either fails, the caller ends with inputs_close(). */
AP_NODISCARD ap_status inputs_open(const command *c, const ap_plan *plan, ap_error *err,
                                   inputs *in);
void inputs_close(inputs *in);

/* Finds whether the processes must compare what they read. */
AP_NODISCARD ap_status inputs_compare_files(inputs *in, ap_session *session, ap_error *err);

/* Makes `first_batch` the run's first, if enough follow it. */
AP_NODISCARD ap_status inputs_seek(inputs *in, const command *c, const ap_plan *plan,
                                   int64_t first_batch, ap_error *err);

/* A hash of the first batch, or 0 if the files do not hold a batch for each step. */
AP_NODISCARD ap_status inputs_fingerprint(const inputs *in, const ap_plan *plan, ap_error *err,
                                          uint64_t *out_fingerprint);

/* Whether this step, which counts from 0, may fail on this process's share of its batch. The plan
 * only hints at the range of ids and labels, so this may be a false alarm. */
bool inputs_look_wrong(const inputs *in, const ap_session *session, int64_t step);

/* A flaw of the files. It does not end the session, whose finished steps can still be saved. */
typedef struct input_flaw {
  _Atomic ap_status status;
  ap_error error;
} input_flaw;

/* Feeds the tensor if it takes a new value in this step, which counts from 0, and says so. The
 * value is wrong if `flaw` is then set. */
AP_NODISCARD ap_status inputs_feed(const inputs *in, ap_session *session, int64_t tensor,
                                   int64_t step, input_flaw *flaw, ap_error *err, bool *out_fed);

/* Feeds the frozen weights of the files, so that a load can hold them to its checkpoint. */
AP_NODISCARD ap_status inputs_feed_frozen(const inputs *in, ap_session *session, ap_error *err);

#endif
