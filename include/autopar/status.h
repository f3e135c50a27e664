/* How every autopar function reports failure. The library never prints or exits. */
#ifndef AUTOPAR_STATUS_H
#define AUTOPAR_STATUS_H

#define AP_NODISCARD __attribute__((warn_unused_result))

#ifdef __cplusplus
#define AP_BEGIN_DECLS extern "C" {
#define AP_END_DECLS }
#else
#define AP_BEGIN_DECLS
#define AP_END_DECLS
#endif

typedef enum ap_status {
  AP_OK = 0,
  AP_INVALID,     /* a wrong program, plan or tensor */
  AP_BAD_OPTION,  /* an unknown option, or a value that it cannot take */
  AP_NO_MEMORY,   /* an allocation failed, or would */
  AP_IO,          /* a file could not be read or written */
  AP_UNAVAILABLE, /* this machine lacks a compiler, library or device */
  AP_FAILED,      /* a run went wrong */
} ap_status;

/* Owned by the caller, so reporting never allocates. Written only on failure. */
typedef struct ap_error {
  char message[2048];
} ap_error;

#endif
