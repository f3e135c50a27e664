#include "ir/diagnostics.h"

#include "ir/marks.h"

/* Keeps the first error, since the later ones tend to follow from it. */
static MlirLogicalResult hear(MlirDiagnostic diagnostic, void *user_data) {
  ap_listener *listener = user_data;
  MlirDiagnosticSeverity severity = mlirDiagnosticGetSeverity(diagnostic);
  bool is_error = severity == MlirDiagnosticError;
  if (!is_error && (severity != MlirDiagnosticWarning || !listener->arena))
    return mlirLogicalResultFailure();
  if (listener->status != AP_OK)
    return mlirLogicalResultSuccess();
  ap_text text = {0};
  ap_location_print(&text, mlirDiagnosticGetLocation(diagnostic));
  ap_text_printf(&text, "%s: ", text.length > 0 ? "" : listener->name);
  mlirDiagnosticPrint(diagnostic, ap_append_ref, &text);
  if (is_error && !text.failed) {
    listener->status = ap_fail(listener->err, AP_INVALID, "%s", text.data);
    ap_nearest_suggest(&(ap_nearest){.best = ap_nearest_known(listener->context, text.data)},
                       listener->err);
  } else {
    const char *warning = is_error ? NULL : ap_text_finish(&text, listener->arena);
    if (!warning || !AP_PUSH(listener->arena, &listener->warnings, warning))
      listener->status = ap_out_of_memory(listener->err);
  }
  ap_text_release(&text);
  return mlirLogicalResultSuccess();
}

void ap_listener_start(ap_listener *listener) {
  listener->handler = mlirContextAttachDiagnosticHandler(listener->context, hear, listener, NULL);
}

ap_status ap_listener_stop(ap_listener *listener, bool succeeded) {
  mlirContextDetachDiagnosticHandler(listener->context, listener->handler);
  if (listener->status != AP_OK || succeeded)
    return listener->status;
  return ap_fail(listener->err, AP_INVALID, "%s: a pass failed and did not say why",
                 listener->name);
}

void ap_error_at(ap_error *err, MlirLocation location, const ap_error *cause) {
  ap_text place = {0};
  ap_location_print(&place, location);
  *err = *cause;
  if (place.length > 0 && !place.failed)
    ap_error_prefix(err, "%s", place.data);
  ap_text_release(&place);
}
