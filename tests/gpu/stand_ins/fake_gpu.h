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
  /* Both may be NULL. A graph calls `run` again at each launch, unless `make_run` gives it new work
   * for that. `release` comes just before the struct is freed. */
  struct fake_work *(*make_run)(struct fake_work *work);
  void (*release)(struct fake_work *work);
} fake_work;

void fake_free_work(fake_work *work);

/* Refuses a stream of another context. Takes `work` either way. */
CUresult fake_enqueue(CUcontext context, CUstream handle, fake_work *work);
/* Runs all the context's streams to their ends. */
CUresult fake_synchronize(CUcontext context);
bool fake_is_capturing(CUstream stream);

/* A library is about to use the kernel that it knows by `key`. A real one loads it at its first
 * use, which waits for the whole GPU. So that is refused with a collective in flight, or in a
 * capture. */
CUresult fake_load_kernel(CUcontext context, uint64_t key);

/* What the process has asked of the driver. Tests find it with dlsym(). */
typedef struct fake_tally {
  _Atomic long enqueued, graph_launches, host_waits;
} fake_tally;
extern fake_tally fake_counts;

#endif
