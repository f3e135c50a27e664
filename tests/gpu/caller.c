#include "tests/gpu/caller.h"

#include <dlfcn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

void *caller_symbol(const char *name) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *symbol = driver ? dlsym(driver, name) : NULL;
  ck_assert_msg(symbol, "%s", dlerror());
  return symbol;
}

/* A child counts them, since CUDA does not work in the forks of a process that has started it. */
bool caller_has_gpus(int count, const char *tests) {
  int outcome = 0, found = 0;
  pid_t child = fork();
  if (child == 0) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (driver && ((__typeof__(cuInit) *)dlsym(driver, "cuInit"))(0) == CUDA_SUCCESS)
      ((__typeof__(cuDeviceGetCount) *)dlsym(driver, "cuDeviceGetCount"))(&found);
    _exit(found >= count);
  }
  bool has = waitpid(child, &outcome, 0) == child && WEXITSTATUS(outcome) == 1;
  if (!has)
    printf("skipped: %s, which need %d GPUs\n", tests, count);
  fflush(stdout);
  return has;
}

CUcontext caller_use_gpu(int ordinal) {
  CUdevice device;
  CUcontext primary;
  CU(cuInit, 0);
  CU(cuDeviceGet, &device, ordinal);
  CU(cuDevicePrimaryCtxRetain, &primary, device);
  CU(cuCtxSetCurrent, primary);
  return primary;
}

caller_matrix caller_allocate(int ordinal, int64_t *shape) {
  caller_matrix matrix = {.bytes = (size_t)(shape[0] * shape[1]) * sizeof(float)};
  CU(cuMemAlloc, &matrix.address, matrix.bytes);
  CU(cuMemAllocHost, (void **)&matrix.host, matrix.bytes);
  void *data = (void *)(uintptr_t)matrix.address; /* NOLINT(performance-no-int-to-ptr) */
  matrix.tensor = (DLTensor){data, {kDLCUDA, ordinal}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
  return matrix;
}

void caller_free(const caller_matrix *matrix) {
  CU(cuMemFree, matrix->address);
  CU(cuMemFreeHost, matrix->host);
}

void caller_upload(const caller_matrix *matrix) {
  CU(cuMemcpyHtoDAsync, matrix->address, matrix->host, matrix->bytes, CU_STREAM_LEGACY);
}

void caller_download(const caller_matrix *matrix) {
  CU(cuMemcpyDtoHAsync, matrix->host, matrix->address, matrix->bytes, CU_STREAM_LEGACY);
  CU(cuStreamSynchronize, CU_STREAM_LEGACY);
}
