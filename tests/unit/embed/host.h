/* A small framework: one context for each test, and shorthands that fail the test. */
#ifndef AP_TESTS_UNIT_EMBED_HOST_H
#define AP_TESTS_UNIT_EMBED_HOST_H

#include "autopar/embed.h"
#include "autopar/runtime.h"
#include "tests/unit/unit.h"

extern MlirContext context;
extern ap_error err;

/* A case whose tests each get a new, multi-threaded context with no dialect of ours. */
TCase *host_case(Suite *suite);

/* From "name=value name=value ...". They live until the test ends, as do the modules. */
const ap_options *host_options(const char *settings);
MlirModule host_parse(const char *source);
/* The caller frees it. */
char *host_print(MlirModule module);

int64_t host_tensor(const ap_plan *plan, const char *name, ap_binding_role role);
ap_session *host_open(const ap_plan *plan);

#endif
