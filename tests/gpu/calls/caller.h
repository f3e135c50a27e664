/* Makes library calls on one GPU, on tensors that the test holds as doubles. */
#ifndef AP_TESTS_GPU_CALLS_CALLER_H
#define AP_TESTS_GPU_CALLS_CALLER_H

#include "runtime/cuda/device.h"
#include "tests/unit/unit.h"

enum { CALLER_MAX_ALLOCATIONS = 64, CALLER_MAX_PREPARED = 8 };

/* Owns all that its functions make. */
typedef struct caller {
  ap_plan plan;
  ap_arena arena;
  ap_backend *backend;
  ap_binary *binary;
  ap_device *device;
  ap_module *module;
  int num_allocations, num_prepared;
  struct {
    char *memory;
    int64_t bytes;
  } allocations[CALLER_MAX_ALLOCATIONS];
  struct prepared_call {
    const ap_library *row;
    void *prepared;
  } prepared[CALLER_MAX_PREPARED];
} caller;
typedef struct prepared_call prepared_call;

/* Whether the tests that set the stand-ins' variables can run. */
bool is_on_stand_ins(void);
TCase *caller_case(Suite *suite);

void caller_open(caller *c);
void caller_close(caller *c);
ap_status caller_prepare(caller *c, const char *name, const ap_library_call *call, ap_error *err,
                         prepared_call *out_call);
ap_status caller_run(caller *c, prepared_call call, void *const *data, int64_t micro_batch,
                     ap_error *err);

/* Zeros on the host. */
double *caller_values(caller *c, const ap_strided *tensor);
/* Device memory full of NaN. */
void *caller_allocate(caller *c, int64_t bytes);
/* With no values, NaN. */
void *caller_upload(caller *c, const ap_strided *tensor, const double *values);
double *caller_download(caller *c, const ap_strided *tensor, const void *memory);

/* Uniform in [-1, 1), and exact in bf16. */
double caller_random(uint64_t *state);

#endif
