/* What --resume and --checkpoint do before the first step. */
#ifndef AP_TOOLS_AUTOPAR_RESUME_H
#define AP_TOOLS_AUTOPAR_RESUME_H

#include "tools/autopar/inputs.h"

/* The optimizer's flags that a resumed run leaves out are the checkpoint's. `stored` is the plan of
 * a file, or NULL for a program that is still to be compiled. */
AP_NODISCARD ap_status resume_inherit_flags(command *c, const ap_plan *stored, ap_error *err);

/* Refuses what the index alone shows to be wrong, before any kernel is built. Makes the folder of
 * --checkpoint, since other files may be meant for it. Starts `*out_inputs` with what the
 * checkpoint gives. */
AP_NODISCARD ap_status resume_prepare(const command *c, const ap_plan *plan, ap_error *err,
                                      inputs *out_inputs);

/* Loads the checkpoint of --resume, finds the input's next batch, and tries the folder of
 * --checkpoint. */
AP_NODISCARD ap_status resume_start(const command *c, const ap_plan *plan, ap_session *session,
                                    inputs *in, ap_error *err);

/* To the folder of --checkpoint. */
AP_NODISCARD ap_status resume_save(const command *c, ap_session *session, ap_error *err);

#endif
