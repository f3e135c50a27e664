/* The stand-in driver's context, which is one GPU's whole state. */
#ifndef AP_TESTS_GPU_STAND_INS_CONTEXT_H
#define AP_TESTS_GPU_STAND_INS_CONTEXT_H

#include <pthread.h>

#include "tests/gpu/stand_ins/fake_gpu.h"

struct CUctx_st {
  pthread_mutex_t lock; /* of the rest; held while work runs */
  int gpu;
  int references;
  CUresult fault; /* every later call repeats it */
  struct fake_allocation *allocations;
  size_t allocated_bytes;
  CUstream streams; /* destroyed ones too, since events may still name them */
  int num_streams;
};

/* Starts a call that needs a context, and returns from it if there is none or it has faulted. */
#define FAKE_ENTER(context)                                                                        \
  CUcontext context = fake_current_context();                                                      \
  if (!(context))                                                                                  \
    return fake_refuse(CUDA_ERROR_INVALID_CONTEXT, "%s: the thread has no context", __func__);     \
  if ((context)->fault != CUDA_SUCCESS)                                                            \
  return (context)->fault

int fake_capability(void);

/* For a context's last release. Each complains of what was left behind. */
void fake_release_memory(CUcontext context);
void fake_release_streams(CUcontext context);

#endif
