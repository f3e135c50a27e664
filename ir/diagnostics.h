/* Turns what MLIR would print into an error that is returned. */
#ifndef AP_IR_DIAGNOSTICS_H
#define AP_IR_DIAGNOSTICS_H

#include <mlir-c/Diagnostics.h>

#include "ir/mlir.h"

/* Set the first four fields, then start it. */
typedef struct ap_listener {
  MlirContext context;
  const char *name; /* the place of a diagnostic that has none */
  ap_error *err;
  ap_arena *arena; /* keeps the warnings; if NULL, they go on to the context's other handlers */

  ap_status status;
  AP_VEC(const char *) warnings;
  MlirDiagnosticHandlerID handler;
} ap_listener;

void ap_listener_start(ap_listener *listener);
/* Yields the first error heard. It fails without one too, unless the work `succeeded`. */
AP_NODISCARD ap_status ap_listener_stop(ap_listener *listener, bool succeeded);

/* Copies the error of a program that failed outside a pass, with its place. */
void ap_error_at(ap_error *err, MlirLocation location, const ap_error *cause);

#endif
