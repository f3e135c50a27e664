/* The strategy of a compilation, under the names of the command-line flags. */
#ifndef AUTOPAR_OPTIONS_H
#define AUTOPAR_OPTIONS_H

#include "autopar/status.h"

typedef struct ap_options ap_options;

/* The caller owns `*out_options` and frees it with ap_options_destroy(). */
AP_NODISCARD ap_status ap_options_create(ap_error *err, ap_options **out_options);

/* Accepts NULL. */
void ap_options_destroy(ap_options *options);

/* Sets the option that the flag `--name` sets, such as ("mesh", "dp=2,tp=2"). A switch takes
 * "true" or "false". "shard" adds a rule; any other option replaces its earlier value.
 * Copies `value`. Fails with AP_BAD_OPTION, and then changes nothing. */
AP_NODISCARD ap_status ap_options_set(ap_options *options, const char *name, const char *value,
                                      ap_error *err);

#endif
