/* A program's library calls, as the rank's device has prepared them. Equal calls are prepared once,
 * since that can take seconds. They hold no address, so they outlast a move of the arena. */
#ifndef AP_RUNTIME_EXECUTOR_LIBRARY_CALLS_H
#define AP_RUNTIME_EXECUTOR_LIBRARY_CALLS_H

#include "base/map.h"
#include "runtime/device/device.h"

typedef struct ap_prepared_call {
  const ap_library *library; /* NULL if the instruction's kernels run instead */
  void *prepared;
  bool is_empty; /* the rank has nothing to do */
  int family;    /* as ap_call_family() gives it */
  int64_t matmul_flops;
  int64_t instruction; /* the first that makes it */
} ap_prepared_call;

/* Starts as {0}. */
typedef struct ap_library_calls {
  ap_arena arena;
  ap_map by_content;
  AP_VEC(ap_prepared_call *) distinct;
  ap_prepared_call **by_instruction; /* NULL for other instructions */
  const char *note;                  /* why kernels stand in for a library; NULL if none do */
} ap_library_calls;

/* Whether or not it fails, the caller ends with ap_library_calls_release(). */
AP_NODISCARD ap_status ap_library_calls_prepare(ap_library_calls *calls, ap_device *device,
                                                const ap_plan *plan, const ap_plan_program *program,
                                                int64_t rank, ap_error *err);
void ap_library_calls_release(ap_library_calls *calls, ap_device *device);

#endif
