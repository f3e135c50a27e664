/* Writing an ap_error, and passing a failure up. */
#ifndef AP_BASE_ERROR_H
#define AP_BASE_ERROR_H

#include <stdarg.h>

#include "autopar/status.h"

#define AP_PRINTF(format_at, first_at) __attribute__((format(printf, format_at, first_at)))
#define AP_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* Returns on failure, so it belongs only where nothing needs releasing. */
#define AP_TRY(call)                                                                               \
  do {                                                                                             \
    ap_status ap_try_status = (call);                                                              \
    if (ap_try_status != AP_OK)                                                                    \
      return ap_try_status;                                                                        \
  } while (0)

/* Writes the message and yields `status`. A macro, so that analyzers see which status it is. */
#define ap_fail(err, status, ...) (ap_error_set((err), __VA_ARGS__), (status))
#define ap_out_of_memory(err) ap_fail((err), AP_NO_MEMORY, "out of memory")

/* A message is always UTF-8, with no control character but line feeds. */
AP_PRINTF(2, 3) void ap_error_set(ap_error *err, const char *format, ...);
AP_PRINTF(2, 0) void ap_error_set_list(ap_error *err, const char *format, va_list arguments);

/* Puts the place of a failure, and a colon, before its cause. */
AP_PRINTF(2, 3) void ap_error_prefix(ap_error *err, const char *format, ...);

#endif
