/* Catches misspelt attributes and ops, which MLIR would pass over or only call unknown. */
#ifndef AP_IR_MARKS_H
#define AP_IR_MARKS_H

#include "ir/program.h"

enum { AP_MAX_NAME_BYTES = 4096 }; /* of an ap.name or an ap.scope */

/* On an op: --amp leaves it the types that it is written with. */
#define AP_KEEP_F32 "ap.keep_f32"

/* The ap.* attributes of a function's arguments, results and ops. A misspelt ap.param would
 * silently freeze a weight. */
AP_NODISCARD ap_status ap_check_marks(ap_program *program, MlirOperation function);

/* If `message` is the parser's about an op or attribute that it does not know, the nearest known
 * one, which lives as long as the context. Otherwise NULL. */
const char *ap_nearest_known(MlirContext context, const char *message);

#endif
