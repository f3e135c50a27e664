/* What the stand-in driver offers its own files, and the cuBLAS and NCCL stand-ins. */
#ifndef AP_TESTS_GPU_STAND_INS_FAKE_GPU_H
#define AP_TESTS_GPU_STAND_INS_FAKE_GPU_H

#include <cuda.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { FAKE_MAX_GPUS = 64 };

/* Says on standard error which rule was broken, since a result code cannot. */
__attribute__((format(printf, 1, 2))) void fake_complain(const char *format, ...);
#define fake_refuse(result, ...) (fake_complain(__VA_ARGS__), (result))

/* A number from the environment. */
long fake_setting(const char *name, long otherwise);
/* Zeroed. A test cannot go on without memory, so this ends the process instead of failing. */
void *fake_allocate(size_t bytes);

/* The thread's context, or NULL. */
CUcontext fake_current_context(void);
/* Which GPU of the machine it is, whatever CUDA_VISIBLE_DEVICES calls it. */
int fake_gpu_of(CUcontext context);

/* Where the host finds `bytes` of device memory. NULL, after a complaint about `what`, unless they
 * lie inside one allocation of this context. */
void *fake_resolve(CUcontext context, const void *pointer, size_t bytes, const char *what);

/* The first member of a struct from fake_allocate(), which the stream frees when it is done. */
typedef struct fake_work {
  /* CUDA_ERROR_NOT_READY to be called again. Any other error sticks to the context. */
  CUresult (*run)(struct fake_work *work);
  bool needs_peers;
  struct fake_work *next;
} fake_work;

/* Refuses a stream of another context. Takes `work` either way. */
CUresult fake_enqueue(CUcontext context, CUstream stream, fake_work *work);
/* Runs all the context's streams to their ends. */
CUresult fake_synchronize(CUcontext context);

#endif
