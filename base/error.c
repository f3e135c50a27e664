#include "base/error.h"

#include <stdio.h>
#include <string.h>

#include "base/unicode.h"

void ap_error_set_list(ap_error *err, const char *format, va_list arguments) {
  static const char ellipsis[] = "...";
  if (vsnprintf(err->message, sizeof err->message, format, arguments) >= (int)sizeof err->message)
    memcpy(err->message + sizeof err->message - sizeof ellipsis, ellipsis, sizeof ellipsis);
  ap_make_printable(err->message, strlen(err->message), "\n");
}

void ap_error_set(ap_error *err, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  ap_error_set_list(err, format, arguments);
  va_end(arguments);
}

void ap_error_prefix(ap_error *err, const char *format, ...) {
  ap_error place;
  ap_error cause = *err;
  va_list arguments;
  va_start(arguments, format);
  ap_error_set_list(&place, format, arguments);
  va_end(arguments);
  ap_error_set(err, "%s: %s", place.message, cause.message);
}
