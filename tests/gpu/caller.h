/* A framework's own use of the driver, real or stand-in, beside a session. */
#ifndef AP_TESTS_GPU_CALLER_H
#define AP_TESTS_GPU_CALLER_H

#include <cuda.h>

#include "autopar/dlpack.h"
#include "tests/unit/embed/model.h"

void *caller_symbol(const char *name);

/* cuda.h's macros have made the name a versioned one by the time that it is quoted. */
#define CALLER_QUOTE(name) #name
#define CU(name, ...)                                                                              \
  ck_assert_int_eq(((__typeof__(name) *)caller_symbol(CALLER_QUOTE(name)))(__VA_ARGS__),           \
                   CUDA_SUCCESS)

/* Says so if the machine has too few. */
bool caller_has_gpus(int count, const char *tests);

/* Makes the GPU's primary context the thread's, for the rest of the process. */
CUcontext caller_use_gpu(int ordinal);

/* A dense matrix on the GPU in use, and pinned memory of its size. */
typedef struct caller_matrix {
  DLTensor tensor;
  CUdeviceptr address;
  float *host;
  size_t bytes;
} caller_matrix;

/* Borrows the two numbers of `shape`. */
caller_matrix caller_allocate(int ordinal, int64_t *shape);
void caller_free(const caller_matrix *matrix);
/* Both are queued on the default stream, and only the second waits for it. */
void caller_upload(const caller_matrix *matrix);
void caller_download(const caller_matrix *matrix);

#endif
