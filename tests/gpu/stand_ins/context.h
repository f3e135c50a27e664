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
  struct fake_allocation *pinned;
  CUstream streams; /* destroyed ones too, since events may still name them */
  int num_streams;
  CUstream legacy; /* the default stream, once it has been named */
  long num_captures;
  struct fake_kernel_key *loaded_kernels;
};

struct CUstream_st {
  CUcontext context;
  CUstream next;
  bool is_eager, is_destroyed, is_hidden;
  fake_work *head, *tail;
  int64_t num_issued, num_done, num_needing_peers;
  CUgraph capture; /* NULL unless it is part of one */
  int lane;
};

/* Reached once the stream has done `count` pieces of work. No stream: never recorded. */
typedef struct fake_point {
  CUstream stream;
  int64_t count;
} fake_point;

/* The same, in a lane of the capture of that number; 0 for none. */
typedef struct fake_captured_point {
  long capture;
  int lane;
  int64_t count;
} fake_captured_point;

struct CUevent_st {
  CUcontext context;
  fake_point recorded;
  fake_captured_point captured;
};

/* NULL, after a complaint, unless the handle is a live stream of the context or its default one. */
CUstream fake_own_stream(CUcontext context, CUstream handle);
/* One that the driver has for itself. */
CUstream fake_hidden_stream(CUcontext context, bool is_eager);
/* Without the limit on the queue's depth. */
void fake_push(CUstream stream, fake_work *work);
fake_work *fake_wait_for(fake_point awaited);

/* Refuses `call`, and spoils the capture, if the stream is in one. For NULL, if the thread is. */
CUresult fake_refuse_in_capture(CUstream stream, const char *call);
CUresult fake_capture_work(CUstream stream, fake_work *work);
fake_captured_point fake_capture_record(CUstream stream);
/* For a stream that is in a capture, or an event that was recorded in one. */
CUresult fake_capture_wait(CUstream stream, CUevent event);

/* Returns from the calling function unless the result is a success. */
#define FAKE_TRY(call)                                                                             \
  do {                                                                                             \
    CUresult fake_result = (call);                                                                 \
    if (fake_result != CUDA_SUCCESS)                                                               \
      return fake_result;                                                                          \
  } while (0)

/* Starts a call that needs a context, and returns from it if there is none or it has faulted. */
#define FAKE_ENTER(context)                                                                        \
  CUcontext context = fake_current_context();                                                      \
  if (!(context))                                                                                  \
    return fake_refuse(CUDA_ERROR_INVALID_CONTEXT, "%s: the thread has no context", __func__);     \
  if ((context)->fault != CUDA_SUCCESS)                                                            \
  return (context)->fault

int fake_capability(void);
/* Whether the byte lies in an allocation of the context. */
bool fake_holds(CUcontext context, CUdeviceptr address);

/* For a context's last release. Each complains of what was left behind. */
void fake_release_memory(CUcontext context);
void fake_release_streams(CUcontext context);

#endif
