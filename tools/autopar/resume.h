/* What --resume and --checkpoint do before the first step. */
#ifndef AP_TOOLS_AUTOPAR_RESUME_H
#define AP_TOOLS_AUTOPAR_RESUME_H

#include "tools/autopar/inputs.h"

/* Refuses what the index alone shows to be wrong, before any kernel is built. Makes the folder of
 * --checkpoint, since other files may be meant for it. Starts `*out_inputs` with what the
 * checkpoint gives. */
AP_NODISCARD ap_status resume_prepare(const command *c, const ap_plan *plan, ap_error *err,
                                      inputs *out_inputs);

/* Loads the checkpoint of --resume, finds the input's next batch, and tries the folder of
 * --checkpoint. */
AP_NODISCARD ap_status resume_start(const command *c, const ap_plan *plan, ap_session *session,
                                    inputs *in, ap_error *err);

#endif
