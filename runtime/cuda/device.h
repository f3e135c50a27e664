/* The structs of the CUDA back end, which its files and the NCCL transport share. */
#ifndef AP_RUNTIME_CUDA_DEVICE_H
#define AP_RUNTIME_CUDA_DEVICE_H

#include "runtime/cuda/libraries.h"
#include "runtime/device/device.h"

typedef struct ap_gpu {
  CUdevice handle;
  char name[128];
  int capability; /* 90 for sm_90 */
  int multiprocessors;
  ap_image image;
} ap_gpu;

/* Only read once it is open. */
typedef struct ap_cuda_backend {
  ap_backend base;
  ap_arena arena;
  const ap_plan *plan;
  ap_driver driver;
  ap_cublas cublas;
  int64_t num_gpus;
  ap_gpu *gpus; /* by local index */
} ap_cuda_backend;

/* A launch into a full queue blocks inside the driver, where no deadline can reach it. So a stream
 * gets a mark after every few calls, and the host keeps within some marks of the GPU. */
enum { AP_CALLS_PER_MARK = 48, AP_NUM_MARKS = 4 };

typedef struct ap_cuda_stream {
  CUstream handle;
  cublasHandle_t cublas; /* one a stream, since streams must not share a workspace */
  int64_t num_calls;
  CUevent marks[AP_NUM_MARKS];
} ap_cuda_stream;

/* Asked whenever the host waits, and ends the wait by failing. */
typedef struct ap_cuda_watch {
  ap_status (*check)(void *context, double waited_seconds, ap_error *err);
  void *context;
} ap_cuda_watch;

typedef struct ap_cuda_device {
  ap_device base;
  const ap_cuda_backend *backend;
  const ap_driver *driver;
  const ap_gpu *gpu;
  CUcontext context;
  CUmodule module;
  CUfunction copy_kernel;
  CUfunction *kernels;
  CUdeviceptr memory; /* the cuBLAS workspaces, then the arena */
  ap_cuda_stream streams[AP_NUM_STREAMS];
  int64_t num_events;
  CUevent *events;
  ap_cuda_watch watch; /* the transport's, while it is connected */
} ap_cuda_device;

extern const ap_device_table ap_cuda_device_table;

void ap_cuda_device_close(ap_device *base);

/* Makes the device's context the thread's. */
AP_NODISCARD ap_status ap_cuda_activate(ap_cuda_device *device, ap_error *err);
/* Comes before each call that gives the stream work. Activates, and may wait for a mark. */
AP_NODISCARD ap_status ap_cuda_admit(ap_cuda_device *device, ap_stream stream, ap_error *err);

/* One turn of a polling loop: asks the watch, then sleeps, the longer the older the wait is.
 * `*began` starts as 0. */
AP_NODISCARD ap_status ap_cuda_pause(ap_cuda_device *device, double *began, ap_error *err);

int64_t ap_cuda_workspace_bytes(const ap_gpu *gpu);
AP_NODISCARD ap_status ap_cuda_gemm_open(ap_cuda_device *device, ap_stream stream, void *workspace,
                                         ap_error *err);
AP_NODISCARD ap_status ap_cuda_gemm(ap_device *base, ap_stream stream, const ap_gemm *gemm,
                                    ap_error *err);

#endif
