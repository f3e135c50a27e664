/* Where a run's inputs and parameters come from: the file of --input, or the seed. */
#ifndef AP_TOOLS_AUTOPAR_INPUTS_H
#define AP_TOOLS_AUTOPAR_INPUTS_H

#include "runtime/io/safetensors.h"
#include "runtime/plan/plan.h"
#include "tools/autopar/command.h"

typedef struct inputs {
  const char *path;
  ap_tensor_file *file; /* NULL for seeded values */
} inputs;

/* Holds the file to the plan before any work starts, and notes what will be converted. Whether or
 * not it fails, the caller ends with inputs_close(). */
AP_NODISCARD ap_status inputs_open(const command *c, const ap_plan *plan, ap_error *err,
                                   inputs *out_inputs);
void inputs_close(inputs *in);

/* Feeds the tensor if it takes a new value in this step, which counts from 0, and says so. */
AP_NODISCARD ap_status inputs_feed(const inputs *in, const ap_plan *plan, ap_session *session,
                                   int64_t tensor, int64_t step, ap_error *err, bool *out_fed);

#endif
