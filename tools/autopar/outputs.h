/* What a run leaves: the file of --output, or a summary of each result. */
#ifndef AP_TOOLS_AUTOPAR_OUTPUTS_H
#define AP_TOOLS_AUTOPAR_OUTPUTS_H

#include "base/map.h"
#include "runtime/plan/plan.h"
#include "tools/autopar/command.h"

/* Starts as {0}. */
typedef struct outputs {
  ap_arena arena;
  AP_VEC(int64_t) tensors;
  ap_map names; /* that the file gives them */
  ap_text header;
} outputs;

/* Finds what would stop the files from being written, before the run and not after it. Whether or
 * not it fails, the caller ends with outputs_release(). */
AP_NODISCARD ap_status outputs_prepare(outputs *out, const command *c, const ap_plan *plan,
                                       ap_error *err);
void outputs_release(outputs *out);

AP_NODISCARD ap_status outputs_write(const outputs *out, const char *path, const ap_plan *plan,
                                     ap_session *session, ap_error *err);
AP_NODISCARD ap_status outputs_summarize(FILE *stream, const ap_plan *plan, ap_session *session,
                                         ap_error *err);

/* A whole tensor, which the caller frees even on failure. */
AP_NODISCARD ap_status fetch_whole(const ap_plan *plan, ap_session *session, int64_t tensor,
                                   ap_error *err, void **out_data);

#endif
