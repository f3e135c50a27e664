/* The structs of the CUDA back end, which its files and the NCCL transport share. */
#ifndef AP_RUNTIME_CUDA_DEVICE_H
#define AP_RUNTIME_CUDA_DEVICE_H

#include "runtime/cuda/calls/table.h"
#include "runtime/cuda/libraries.h"
#include "runtime/device/device.h"

typedef struct ap_gpu {
  CUdevice handle;
  char name[128];
  int capability; /* 90 for sm_90 */
  int multiprocessors;
} ap_gpu;

/* Only read once it is open. */
typedef struct ap_cuda_backend {
  ap_backend base;
  ap_arena arena;
  ap_driver driver;
  int64_t num_gpus;
  ap_gpu *gpus; /* by local index */
} ap_cuda_backend;

/* A launch into a full queue blocks inside the driver, where no deadline can reach it. So a stream
 * gets a mark after every few calls, and the host keeps within some marks of the GPU. */
enum { AP_CALLS_PER_MARK = 48, AP_NUM_MARKS = 4 };

typedef struct ap_cuda_stream {
  CUstream handle;
  int64_t num_calls;
  CUevent marks[AP_NUM_MARKS];
} ap_cuda_stream;

/* Asked whenever the host waits, and ends the wait by failing. */
typedef struct ap_cuda_watch {
  ap_status (*check)(void *context, double waited_seconds, ap_error *err);
  void *context;
} ap_cuda_watch;

typedef struct ap_cuda_module {
  const ap_plan *plan;
  CUmodule handle;
  CUfunction copy_kernel;
  CUfunction kernels[];
} ap_cuda_module;

enum { AP_PINNED_HALF_BYTES = 4 << 20 };

/* Host memory that writes pass through. The host fills one half while the GPU reads the other. */
typedef struct ap_cuda_pinned {
  char *memory;
  int half;
  int64_t used;
  CUevent copied[2]; /* by half */
} ap_cuda_pinned;

typedef struct ap_cuda_device {
  ap_device base;
  ap_arena arena;
  const ap_driver *driver;
  const ap_gpu *gpu;
  CUcontext context;
  ap_cuda_stream streams[AP_NUM_STREAMS];
  AP_VEC(CUevent) events; /* the plans' */
  CUevent fence;          /* for ap_cuda_order() */
  ap_cuda_pinned pinned;
  bool has_unseen_writes; /* on the compute stream, which the other has yet to wait for */
  bool is_capturing;
  ap_step_graph *graphs;
  ap_cuda_module *first_module;
  ap_cuda_handles handles;
  ap_cuda_watch watch; /* the transport's, while it is connected */
} ap_cuda_device;

extern const ap_device_table ap_cuda_device_table;

static inline CUdeviceptr ap_cuda_address(const void *pointer) {
  return (CUdeviceptr)(uintptr_t)pointer;
}

/* Makes the device's context the thread's. */
AP_NODISCARD ap_status ap_cuda_activate(ap_cuda_device *device, ap_error *err);
/* Comes before each call that gives the stream work. Activates, and may wait for a mark. */
AP_NODISCARD ap_status ap_cuda_admit(ap_cuda_device *device, ap_stream stream, ap_error *err);
/* What `later` is given from now on follows what `earlier` has been given. */
AP_NODISCARD ap_status ap_cuda_order(ap_cuda_device *device, CUstream earlier, CUstream later,
                                     ap_error *err);
AP_NODISCARD ap_status ap_cuda_create_event(ap_cuda_device *device, ap_error *err,
                                            CUevent *out_event);
/* Waits under the watch. An event that was never recorded counts as reached. */
AP_NODISCARD ap_status ap_cuda_await(ap_cuda_device *device, CUevent event, ap_error *err);
/* One turn of a polling loop: asks the watch, then sleeps, the longer the older the wait is.
 * `*began` starts as 0. */
AP_NODISCARD ap_status ap_cuda_pause(ap_cuda_device *device, double *began, ap_error *err);
/* Names the GPU in the message of a failure, and passes `status` on. */
AP_NODISCARD ap_status ap_cuda_blame(const ap_cuda_device *device, ap_status status, ap_error *err);

void ap_cuda_free_module(ap_cuda_device *device, ap_cuda_module *module);
/* Ends any capture too. NCCL neither destroys nor aborts a communicator while a graph holds it. */
void ap_cuda_destroy_graphs(ap_cuda_device *device);

/* The tables' functions that lie in backend.c, kernels.c, memory.c and graph.c. */
#define AP_ENTRY(table, field) __typeof__(*((table *)0)->field)
AP_ENTRY(ap_backend_table, build) ap_cuda_build;
AP_ENTRY(ap_backend_table, discard) ap_cuda_discard;
AP_ENTRY(ap_device_table, close) ap_cuda_device_close;
AP_ENTRY(ap_device_table, check_room) ap_cuda_check_room;
AP_ENTRY(ap_device_table, allocate) ap_cuda_allocate;
AP_ENTRY(ap_device_table, deallocate) ap_cuda_deallocate;
AP_ENTRY(ap_device_table, load) ap_cuda_load;
AP_ENTRY(ap_device_table, unload) ap_cuda_unload;
AP_ENTRY(ap_device_table, write) ap_cuda_write;
AP_ENTRY(ap_device_table, read) ap_cuda_read;
AP_ENTRY(ap_gpu_table, begin_capture) ap_cuda_begin_capture;
AP_ENTRY(ap_gpu_table, end_capture) ap_cuda_end_capture;
AP_ENTRY(ap_gpu_table, replay) ap_cuda_replay;
AP_ENTRY(ap_gpu_table, drop_graph) ap_cuda_drop_graph;
AP_ENTRY(ap_gpu_table, total_bytes) ap_cuda_total_bytes;
AP_ENTRY(ap_gpu_table, check_address) ap_cuda_check_address;
AP_ENTRY(ap_gpu_table, await_caller) ap_cuda_await_caller;
AP_ENTRY(ap_gpu_table, release_caller) ap_cuda_release_caller;
AP_ENTRY(ap_gpu_table, copy_between) ap_cuda_copy_between;

#endif
