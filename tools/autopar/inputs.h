/* Where a run's inputs, parameters and buffers come from: the file of --input, or the seed. With
 * --resume, the parameters come from the checkpoint, and so do the buffers that it has. */
#ifndef AP_TOOLS_AUTOPAR_INPUTS_H
#define AP_TOOLS_AUTOPAR_INPUTS_H

#include <sys/stat.h>

#include "base/map.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/io/safetensors.h"
#include "runtime/plan/plan.h"
#include "tools/autopar/command.h"

typedef struct inputs {
  const char *path;
  ap_tensor_file *file; /* NULL for seeded values */
  struct stat opened;   /* the file as it was then */
  int64_t first_batch;  /* of the file, for the run's first step */
  bool has_batches;     /* one for each step */
  bool is_resumed;
  ap_arena arena;
  ap_map resumed_buffers;    /* by name */
  ap_checkpoint *checkpoint; /* kept for the runs of --check; otherwise NULL */
} inputs;

/* Holds the file to the plan before any work starts, and notes what will be converted. `in` comes
 * from resume_prepare(). Whether or not either fails, the caller ends with inputs_close(). */
AP_NODISCARD ap_status inputs_open(const command *c, const ap_plan *plan, ap_error *err,
                                   inputs *in);
void inputs_close(inputs *in);

/* Makes `first_batch` the run's first, if enough follow it. */
AP_NODISCARD ap_status inputs_seek(inputs *in, const command *c, const ap_plan *plan,
                                   int64_t first_batch, ap_error *err);

/* A hash of the file's first batch, or 0 if it does not hold a batch for each step. */
AP_NODISCARD ap_status inputs_fingerprint(const inputs *in, const ap_plan *plan, ap_error *err,
                                          uint64_t *out_fingerprint);

/* The file is mapped, so reading it would then give a bus error or other data. */
bool inputs_were_rewritten(const inputs *in);

/* Whether this step, which counts from 0, may fail on this process's share of its batch. The plan
 * only hints at the range of ids and labels, so this may be a false alarm. */
bool inputs_look_wrong(const inputs *in, const ap_session *session, int64_t step);

/* Feeds the tensor if it takes a new value in this step, which counts from 0, and says so. */
AP_NODISCARD ap_status inputs_feed(const inputs *in, const ap_plan *plan, ap_session *session,
                                   int64_t tensor, int64_t step, ap_error *err, bool *out_fed);

#endif
