/* The range that an argument's seeded values come from: valid ids and labels, weights scaled to
 * train. It is read off the ops that use the argument, before any pass rewrites them, and kept in
 * the function's `ap.seeds`, so that every strategy draws the same values. */
#ifndef AP_IR_SEEDS_H
#define AP_IR_SEEDS_H

#include "ir/op.h"

/* Does nothing the second time. */
AP_NODISCARD ap_status ap_choose_seeds(ap_program *program, MlirOperation function);

/* The recorded range, or a default. */
ap_operand_hint ap_seeds_of(MlirOperation function, int64_t argument);

#endif
