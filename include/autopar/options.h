/* The strategy of a compilation, under the names of the command-line flags. */
#ifndef AUTOPAR_OPTIONS_H
#define AUTOPAR_OPTIONS_H

#include "autopar/status.h"

AP_BEGIN_DECLS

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

/* The value in its canonical spelling, or NULL if the option was not set. Borrowed from `options`.
 */
const char *ap_options_get(const ap_options *options, const char *name);

typedef struct ap_setting {
  const char *name, *value;
} ap_setting;

typedef struct ap_option_info {
  const char *name;
  const char *value_name; /* NULL for a switch */
  const char *help;
} ap_option_info;

/* Lists the options; NULL after the last. Static. */
const ap_option_info *ap_option_info_at(int index);

AP_END_DECLS

#endif
