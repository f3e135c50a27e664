/* Keeps the files that a command writes off those that it reads, off each other, and off trained
 * state. */
#ifndef AP_TOOLS_AUTOPAR_CLASHES_H
#define AP_TOOLS_AUTOPAR_CLASHES_H

#include "tools/autopar/input_files.h"
#include "tools/autopar/outputs.h"

/* What the command line alone shows. */
AP_NODISCARD ap_status clashes_check_flags(const command *c, ap_error *err);
/* The output may take the place of an input only if it has all of that file's tensors. */
AP_NODISCARD ap_status clashes_check_inputs(const command *c, const input_files *read,
                                            const outputs *out, ap_error *err);

/* Either path may be NULL, or name nothing. */
bool is_same_file(const char *one, const char *other);

#endif
