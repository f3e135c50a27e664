/* Where a rank's memory lives and its kernels run: a small table of functions for each target.
 *
 * A back end is opened once a process and shared by its ranks. A device belongs to one rank, and
 * only that rank's thread calls it. Calls that take a stream may return before the work is done. */
#ifndef AP_RUNTIME_DEVICE_DEVICE_H
#define AP_RUNTIME_DEVICE_DEVICE_H

#include "runtime/plan/plan.h"

/* result[m,n] (+)= a[m,k] b[k,n], `batch` times. All is row-major; strides count elements.
 * m, n, k and batch are at least 1. The three share a dtype, f32 or bf16; sums are kept in f32. */
typedef struct ap_gemm {
  ap_dtype dtype;
  bool transpose_a, transpose_b; /* stored as [k,m], and as [n,k] */
  bool accumulate;
  int64_t m, n, k, batch;
  const void *a, *b;
  void *result;
  int64_t a_row_stride, b_row_stride, result_row_stride;
  int64_t a_batch_stride, b_batch_stride, result_batch_stride; /* the first two may be 0 */
} ap_gemm;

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

typedef struct ap_device ap_device;

typedef struct ap_device_table {
  void (*close)(ap_device *device);
  /* Between the host and the arena. Both finish before they return, and need drained streams. */
  ap_status (*write)(ap_device *device, void *target, const void *host, int64_t bytes,
                     ap_error *err);
  ap_status (*read)(ap_device *device, void *host, const void *source, int64_t bytes,
                    ap_error *err);
  ap_status (*zero)(ap_device *device, ap_stream stream, void *target, int64_t bytes,
                    ap_error *err);
  ap_status (*copy)(ap_device *device, ap_stream stream, const ap_copy *copy, ap_error *err);
  ap_status (*gemm)(ap_device *device, ap_stream stream, const ap_gemm *gemm, ap_error *err);
  /* `cuts` holds 2 * num_cuts numbers. The control block is the start of the arena. */
  ap_status (*launch)(ap_device *device, ap_stream stream, int64_t kernel, int num_buffers,
                      void *const *buffers, int num_cuts, const int64_t *cuts, ap_error *err);
  ap_status (*record)(ap_device *device, ap_stream stream, int64_t event, ap_error *err);
  ap_status (*wait)(ap_device *device, ap_stream stream, int64_t event, ap_error *err);
  /* Whether both streams are drained. Never blocks, so that a transport can watch for errors. */
  ap_status (*poll)(ap_device *device, ap_error *err, bool *out_drained);
} ap_device_table;

/* The first member of each target's own struct. */
struct ap_device {
  const ap_device_table *table;
  char *arena; /* zeroed when opened; not addressable from the host on a GPU */
};

typedef struct ap_backend ap_backend;

typedef struct ap_backend_table {
  void (*close)(ap_backend *backend);
  /* Called on the rank's thread. `local_index` counts the ranks of this machine from 0. */
  ap_status (*open_device)(ap_backend *backend, int64_t local_index, const ap_plan_program *program,
                           ap_error *err, ap_device **out_device);
} ap_backend_table;

struct ap_backend {
  const ap_backend_table *table;
};

/* Each loads its libraries, builds the plan's kernels or finds them in the cache, and refuses a
 * machine that cannot hold `local_ranks` ranks. The plan must outlive the back end. */
AP_NODISCARD ap_status ap_cpu_backend_open(const ap_plan *plan, int64_t local_ranks, ap_error *err,
                                           ap_backend **out_backend);
AP_NODISCARD ap_status ap_cuda_backend_open(const ap_plan *plan, int64_t local_ranks, ap_error *err,
                                            ap_backend **out_backend);

/* Before any device opens: only `ranks` of the local ranks run on this process's cores. */
void ap_cpu_backend_share_cores(ap_backend *base, int64_t ranks);

/* Builds the plan's kernels for each of a list such as "sm_80,sm_90", and makes them its images.
 * Needs NVRTC, but no GPU and no driver. On failure the plan keeps the images that it had. */
AP_NODISCARD ap_status ap_cuda_embed_images(ap_plan *plan, const char *archs, ap_error *err);

#endif
