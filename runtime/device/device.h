/* Where a rank's memory lives and its kernels run: a small table of functions for each target.
 *
 * A back end is opened once a session and shared by its ranks. A device belongs to one rank, and
 * only that rank's thread calls it. Calls that take a stream may return before the work is done. */
#ifndef AP_RUNTIME_DEVICE_DEVICE_H
#define AP_RUNTIME_DEVICE_DEVICE_H

#include "runtime/device/library.h"

/* target[i] = source[i], or their reduction, for each index i of a box that is not empty.
 * Strides count elements. */
typedef struct ap_copy {
  ap_dtype dtype;
  bool reduces;
  ap_reduction reduction;
  int rank;
  int64_t extents[AP_MAX_DIMS], source_strides[AP_MAX_DIMS], target_strides[AP_MAX_DIMS];
  const void *source;
  void *target;
} ap_copy;

/* A plan's kernels as a back end has built them, and as one device has loaded those. Each target
 * casts them to structs of its own. */
typedef struct ap_binary ap_binary;
typedef struct ap_module ap_module;
/* A step's calls, captured once so that one call replays them. */
typedef struct ap_step_graph ap_step_graph;

/* What only a GPU does. */
typedef struct ap_gpu_table {
  /* Between these two, calls that take a stream are recorded and not run; nothing may wait. The
   * second is due even if one of them failed, and gives NULL with its own failure. */
  ap_status (*begin_capture)(ap_device *device, ap_error *err);
  ap_status (*end_capture)(ap_device *device, ap_error *err, ap_step_graph **out_graph);
  /* On the compute stream. */
  ap_status (*replay)(ap_device *device, ap_step_graph *graph, ap_error *err);
  void (*drop_graph)(ap_device *device, ap_step_graph *graph);

  ap_status (*total_bytes)(ap_device *device, ap_error *err, int64_t *out_bytes);
  /* Refuses bytes that are not memory of this GPU. Any thread may call it. */
  ap_status (*check_address)(const ap_device *device, const void *data, int64_t bytes,
                             ap_error *err);
  /* The compute stream waits for the caller's default stream, or that one for it. */
  ap_status (*await_caller)(ap_device *device, ap_error *err);
  ap_status (*release_caller)(ap_device *device, ap_error *err);
  /* A copy that does not reduce, on this device's compute stream, between any two of the process.
   */
  ap_status (*copy_between)(ap_device *device, const ap_device *source, const ap_device *target,
                            const ap_copy *copy, ap_error *err);
} ap_gpu_table;

typedef struct ap_device_table {
  void (*close)(ap_device *device);

  /* Refuses a further amount that the device cannot hold. */
  ap_status (*check_room)(ap_device *device, int64_t bytes, ap_error *err);
  /* Zeroed, and aligned to AP_BUFFER_ALIGNMENT. On a GPU the host cannot address it. */
  ap_status (*allocate)(ap_device *device, int64_t bytes, ap_error *err, char **out_memory);
  /* Accepts NULL. */
  void (*deallocate)(ap_device *device, char *memory, int64_t bytes);
  /* Loads every kernel, and sees that the device has events 0 to `num_events` - 1. */
  ap_status (*load)(ap_device *device, const ap_binary *binary, int64_t num_events, ap_error *err,
                    ap_module **out_module);
  void (*unload)(ap_device *device, ap_module *module);

  /* Between the host and the device. Both need drained streams, and are done with the host's bytes
   * when they return. A write may still be on its way then; all later work follows it. */
  ap_status (*write)(ap_device *device, void *target, const void *host, int64_t bytes,
                     ap_error *err);
  ap_status (*read)(ap_device *device, void *host, const void *source, int64_t bytes,
                    ap_error *err);
  ap_status (*zero)(ap_device *device, ap_stream stream, void *target, int64_t bytes,
                    ap_error *err);
  ap_status (*copy)(ap_device *device, ap_stream stream, const ap_copy *copy, ap_error *err);
  /* `cuts` holds 2 * num_cuts numbers. */
  ap_status (*launch)(ap_device *device, ap_stream stream, const ap_module *module, int64_t kernel,
                      int num_buffers, void *const *buffers, int num_cuts, const int64_t *cuts,
                      ap_error *err);
  ap_status (*record)(ap_device *device, ap_stream stream, int64_t event, ap_error *err);
  ap_status (*wait)(ap_device *device, ap_stream stream, int64_t event, ap_error *err);
  /* Whether both streams are drained. Never blocks, so that a transport can watch for errors. */
  ap_status (*poll)(ap_device *device, ap_error *err, bool *out_drained);

  const ap_library *const *libraries; /* ends with NULL */
  const ap_gpu_table *gpu;            /* NULL for the CPU */
} ap_device_table;

/* The first member of each target's own struct. */
struct ap_device {
  const ap_device_table *table;
  ap_control *control; /* in the device's memory; every kernel is given it */
  int64_t ordinal;     /* of a GPU, as CUDA numbers them in this process */
};

/* NULL if the device has no such call. */
const ap_library *ap_find_library(const ap_device *device, const char *name);

typedef struct ap_backend ap_backend;

typedef struct ap_backend_table {
  void (*close)(ap_backend *backend);
  /* Builds the plan's kernels, or finds them in the cache. The plan must outlive the binary. */
  ap_status (*build)(ap_backend *backend, const ap_plan *plan, ap_error *err,
                     ap_binary **out_binary);
  void (*discard)(ap_backend *backend, ap_binary *binary);
  /* Called on the rank's thread. `local_index` counts the ranks of this machine from 0. */
  ap_status (*open_device)(ap_backend *backend, int64_t local_index, ap_error *err,
                           ap_device **out_device);
  /* Calls a function that uses devices, and leaves the thread's CUDA context as it was. */
  void (*keep_context)(ap_backend *backend, void (*function)(void *argument), void *argument);
} ap_backend_table;

struct ap_backend {
  const ap_backend_table *table;
};

AP_NODISCARD ap_status ap_cpu_backend_open(int64_t local_ranks, ap_error *err,
                                           ap_backend **out_backend);
/* Loads the driver, and refuses a machine with too few GPUs. */
AP_NODISCARD ap_status ap_cuda_backend_open(int64_t local_ranks, ap_error *err,
                                            ap_backend **out_backend);

/* Refuses a machine whose memory cannot hold `local_ranks` of the plan's ranks. */
AP_NODISCARD ap_status ap_cpu_check_memory(const ap_plan *plan, int64_t local_ranks, ap_error *err);
/* Before any device opens: only `ranks` of the local ranks run on this process's cores. */
void ap_cpu_backend_share_cores(ap_backend *base, int64_t ranks);

/* Builds the plan's kernels for each of a list such as "sm_80,sm_90", and makes them its images.
 * Needs NVRTC, but no GPU and no driver. On failure the plan keeps the images that it had. */
AP_NODISCARD ap_status ap_cuda_embed_images(ap_plan *plan, const char *archs, ap_error *err);

#endif
