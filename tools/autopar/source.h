/* The plan that a command works on: compiled from a program, or read from a file. */
#ifndef AP_TOOLS_AUTOPAR_SOURCE_H
#define AP_TOOLS_AUTOPAR_SOURCE_H

#include "autopar/search.h"
#include "runtime/plan/plan.h"
#include "tools/autopar/command.h"

typedef struct source {
  const char *name;
  ap_text program; /* empty if the file was a plan */
  ap_plan *plan;
  double compile_seconds;
} source;

/* Whether or not it fails, the caller ends with source_close(). Completes `c` with the
 * settings of the checkpoint that it resumes, and the strategy that --auto chooses. */
AP_NODISCARD ap_status source_open(command *c, ap_error *err, source *out_source);
/* For the verb `search`. The caller destroys `*out_search`. */
AP_NODISCARD ap_status source_search(const command *c, ap_error *err, ap_search **out_search);
void source_close(source *s);

#endif
