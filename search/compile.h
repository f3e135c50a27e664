/* Compiles a few strategies at once, each on a thread with its own copy of the program. */
#ifndef AP_SEARCH_COMPILE_H
#define AP_SEARCH_COMPILE_H

#include <mlir-c/IR.h>

#include "search/ranking.h"

/* Fixed, so that the answer does not depend on the machine. */
enum { AP_NUM_WORKERS = 2 };

typedef struct ap_search_worker {
  MlirContext context;
  MlirModule module;
  ap_candidate candidate; /* NULL `options` for a worker that rests; the rest is what it finds */
  ap_status status;
  ap_error error;
} ap_search_worker;

/* Whether or not it fails, the caller ends with ap_workers_close(). */
AP_NODISCARD ap_status ap_workers_open(ap_search_worker *workers, const void *source, size_t size,
                                       const char *name, ap_error *err);
void ap_workers_run(ap_search_worker *workers);
void ap_workers_close(ap_search_worker *workers);

#endif
