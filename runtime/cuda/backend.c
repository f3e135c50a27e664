/* Opening and closing: finds the GPUs, gets an image for each kind, and gives a rank its context,
 * memory, streams and events. All that a step needs is made here. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/checked.h"
#include "runtime/cuda/copy_kernel.h"
#include "runtime/cuda/device.h"
#include "runtime/cuda/image.h"

enum { DEFAULT_SHARED_BYTES = 48 << 10 };

static double mebibytes(double bytes) { return bytes / (1 << 20); }

static ap_status load_kernels(ap_cuda_device *device, ap_error *err) {
  const ap_driver *driver = device->driver;
  const ap_plan *plan = device->backend->plan;
  const ap_image *image = &device->gpu->image;
  ap_status status = AP_DRIVER_CALL(driver, err, cuModuleLoadData, &device->module, image->bytes);
  if (status != AP_OK) {
    device->module = NULL;
    ap_error_prefix(err, "loading the kernels built for %s", image->arch);
    return status;
  }
  AP_TRY(AP_DRIVER_CALL(driver, err, cuModuleGetFunction, &device->copy_kernel, device->module,
                        AP_COPY_KERNEL_NAME));
  device->kernels = calloc((size_t)plan->num_kernels + 1, sizeof(CUfunction));
  if (!device->kernels)
    return ap_out_of_memory(err);
  /* Looking a kernel up loads it. Left to its first launch, that could wait on a collective. */
  for (int64_t i = 0; i < plan->num_kernels; i++) {
    AP_TRY(AP_DRIVER_CALL(driver, err, cuModuleGetFunction, &device->kernels[i], device->module,
                          ap_cuda_kernel_name(i).text));
    if (plan->kernels[i].shared_bytes > DEFAULT_SHARED_BYTES)
      AP_TRY(AP_DRIVER_CALL(driver, err, cuFuncSetAttribute, device->kernels[i],
                            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                            (int)plan->kernels[i].shared_bytes));
  }
  return AP_OK;
}

static ap_status create_events(const ap_driver *driver, int64_t count, ap_error *err,
                               CUevent *out_events) {
  for (int64_t i = 0; i < count; i++)
    AP_TRY(AP_DRIVER_CALL(driver, err, cuEventCreate, &out_events[i], CU_EVENT_DISABLE_TIMING));
  return AP_OK;
}

static void destroy_events(const ap_driver *driver, int64_t count, CUevent *events) {
  for (int64_t i = 0; i < count && events[i]; i++)
    driver->cuEventDestroy(events[i]);
}

static ap_status create_streams(ap_cuda_device *device, int64_t num_events, ap_error *err) {
  for (int i = 0; i < AP_NUM_STREAMS; i++) {
    /* Lower goes first. A collective keeps other GPUs waiting, so it must not queue for blocks. */
    int priority = i == AP_STREAM_COMMUNICATION ? -1 : 0;
    AP_TRY(AP_DRIVER_CALL(device->driver, err, cuStreamCreateWithPriority,
                          &device->streams[i].handle, CU_STREAM_NON_BLOCKING, priority));
    AP_TRY(create_events(device->driver, AP_NUM_MARKS, err, device->streams[i].marks));
  }
  device->events = calloc((size_t)num_events + 1, sizeof(CUevent));
  if (!device->events)
    return ap_out_of_memory(err);
  device->num_events = num_events;
  return create_events(device->driver, num_events, err, device->events);
}

static ap_status allocate(ap_cuda_device *device, int64_t arena_bytes, ap_error *err) {
  const ap_driver *driver = device->driver;
  int64_t workspace_bytes = ap_cuda_workspace_bytes(device->gpu);
  size_t needed = (size_t)arena_bytes + AP_NUM_STREAMS * (size_t)workspace_bytes;
  size_t free_bytes, total_bytes;
  AP_TRY(AP_DRIVER_CALL(driver, err, cuMemGetInfo, &free_bytes, &total_bytes));
  CUresult result =
      needed > free_bytes ? CUDA_ERROR_OUT_OF_MEMORY : driver->cuMemAlloc(&device->memory, needed);
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    return ap_fail(err, AP_NO_MEMORY,
                   "the rank needs %.1f MiB of GPU memory, and found %.1f MiB free of %.1f MiB",
                   mebibytes((double)needed), mebibytes((double)free_bytes),
                   mebibytes((double)total_bytes));
  AP_TRY(ap_driver_check(driver, result, "cuMemAlloc", err));

  char *next = (char *)(uintptr_t)device->memory; /* NOLINT(performance-no-int-to-ptr) */
  for (int i = 0; i < AP_NUM_STREAMS; i++, next += workspace_bytes)
    AP_TRY(ap_cuda_gemm_open(device, (ap_stream)i, next, err));
  device->base.arena = next;
  AP_TRY(ap_cuda_device_table.zero(&device->base, AP_STREAM_COMPUTE, next, arena_bytes, err));
  return AP_DRIVER_CALL(driver, err, cuStreamSynchronize,
                        device->streams[AP_STREAM_COMPUTE].handle);
}

static ap_status prepare_device(ap_cuda_device *device, const ap_plan_program *program,
                                ap_error *err) {
  CUcontext context;
  AP_TRY(
      AP_DRIVER_CALL(device->driver, err, cuDevicePrimaryCtxRetain, &context, device->gpu->handle));
  device->context = context;
  AP_TRY(ap_cuda_activate(device, err));
  AP_TRY(load_kernels(device, err));
  AP_TRY(create_streams(device, program->num_events, err));
  return allocate(device, program->arena_bytes, err);
}

/* Errors are ignored: after a kernel's fault every call repeats it, and it has been reported. */
void ap_cuda_device_close(ap_device *base) {
  ap_cuda_device *device = (ap_cuda_device *)base;
  const ap_driver *driver = device->driver;
  if (device->context) {
    driver->cuCtxSetCurrent(device->context);
    for (int i = 0; i < AP_NUM_STREAMS && device->streams[i].handle; i++) {
      ap_cuda_stream *stream = &device->streams[i];
      driver->cuStreamSynchronize(stream->handle);
      if (stream->cublas)
        device->backend->cublas.cublasDestroy(stream->cublas);
      destroy_events(driver, AP_NUM_MARKS, stream->marks);
      driver->cuStreamDestroy(stream->handle);
    }
    destroy_events(driver, device->num_events, device->events);
    if (device->memory)
      driver->cuMemFree(device->memory);
    if (device->module)
      driver->cuModuleUnload(device->module);
    driver->cuCtxSetCurrent(NULL);
    driver->cuDevicePrimaryCtxRelease(device->gpu->handle);
  }
  free(device->events);
  free(device->kernels);
  free(device);
}

static ap_status open_device(ap_backend *base, int64_t local_index, const ap_plan_program *program,
                             ap_error *err, ap_device **out_device) {
  const ap_cuda_backend *backend = (ap_cuda_backend *)base;
  *out_device = NULL;
  if (local_index < 0 || local_index >= backend->num_gpus)
    return ap_fail(err, AP_INVALID, "no GPU was set aside for local rank %" PRId64, local_index);
  ap_cuda_device *device = malloc(sizeof *device);
  if (!device)
    return ap_out_of_memory(err);
  *device = (ap_cuda_device){.base = {.table = &ap_cuda_device_table},
                             .backend = backend,
                             .driver = &backend->driver,
                             .gpu = &backend->gpus[local_index]};
  ap_status status = prepare_device(device, program, err);
  if (status != AP_OK) {
    ap_error_prefix(err, "GPU %" PRId64 " (%s)", local_index, device->gpu->name);
    ap_cuda_device_close(&device->base);
    return status;
  }
  *out_device = &device->base;
  return AP_OK;
}

static ap_status count_gpus(const ap_driver *driver, int64_t needed, ap_error *err) {
  int count = 0;
  CUresult result = driver->cuInit(0);
  if (result == CUDA_SUCCESS)
    result = driver->cuDeviceGetCount(&count);
  if (result != CUDA_ERROR_NO_DEVICE &&
      ap_driver_check(driver, result, "starting the NVIDIA driver", err) != AP_OK)
    return AP_UNAVAILABLE;
  if (count >= needed)
    return AP_OK;
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return ap_fail(err, AP_UNAVAILABLE,
                 "found %d GPU%s%s%s, and this machine needs %" PRId64 ", one for each rank", count,
                 count == 1 ? "" : "s", visible ? " under CUDA_VISIBLE_DEVICES=" : "",
                 visible ? visible : "", needed);
}

static ap_status describe_gpu(const ap_driver *driver, int ordinal, ap_error *err, ap_gpu *gpu) {
  int major, minor;
  AP_TRY(AP_DRIVER_CALL(driver, err, cuDeviceGet, &gpu->handle, ordinal));
  AP_TRY(AP_DRIVER_CALL(driver, err, cuDeviceGetName, gpu->name, (int)sizeof gpu->name - 1,
                        gpu->handle));
  AP_TRY(AP_DRIVER_CALL(driver, err, cuDeviceGetAttribute, &major,
                        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu->handle));
  AP_TRY(AP_DRIVER_CALL(driver, err, cuDeviceGetAttribute, &minor,
                        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu->handle));
  gpu->capability = major * 10 + minor;
  return AP_DRIVER_CALL(driver, err, cuDeviceGetAttribute, &gpu->multiprocessors,
                        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, gpu->handle);
}

/* The driver checks the launch against the GPU. This keeps a cast from hiding a wrong number. */
static ap_status check_launch_sizes(const ap_plan *plan, ap_error *err) {
  for (int64_t i = 0; i < plan->num_kernels; i++) {
    const ap_kernel *kernel = &plan->kernels[i];
    if (ap_min(kernel->blocks, ap_min(kernel->threads, kernel->shared_bytes)) < 0 ||
        ap_max(kernel->blocks, ap_max(kernel->threads, kernel->shared_bytes)) > INT32_MAX)
      return ap_fail(err, AP_INVALID,
                     "kernel %" PRId64 " asks for %" PRId64 " blocks of %" PRId64
                     " threads and %" PRId64 " shared bytes, which no GPU can launch",
                     i, kernel->blocks, kernel->threads, kernel->shared_bytes);
  }
  return AP_OK;
}

static ap_status prepare_backend(ap_cuda_backend *backend, ap_error *err) {
  AP_TRY(check_launch_sizes(backend->plan, err));
  AP_TRY(ap_driver_load(err, &backend->driver));
  AP_TRY(count_gpus(&backend->driver, backend->num_gpus, err));
  AP_TRY(ap_cublas_load(err, &backend->cublas));
  AP_TRY_NEW(&backend->arena, backend->gpus, backend->num_gpus, err);
  for (int i = 0; i < backend->num_gpus; i++) {
    ap_gpu *gpu = &backend->gpus[i];
    AP_TRY(describe_gpu(&backend->driver, i, err, gpu));
    const ap_gpu *twin = backend->gpus;
    while (twin->capability != gpu->capability)
      twin++;
    if (twin == gpu)
      AP_TRY(ap_cuda_image_for(backend->plan, gpu->capability, &backend->arena, err, &gpu->image));
    else
      gpu->image = twin->image;
  }
  return AP_OK;
}

static void close_backend(ap_backend *base) {
  ap_cuda_backend *backend = (ap_cuda_backend *)base;
  ap_arena_release(&backend->arena);
  free(backend);
}

ap_status ap_cuda_backend_open(const ap_plan *plan, int64_t local_ranks, ap_error *err,
                               ap_backend **out_backend) {
  static const ap_backend_table table = {.close = close_backend, .open_device = open_device};
  *out_backend = NULL;
  ap_cuda_backend *backend = malloc(sizeof *backend);
  if (!backend)
    return ap_out_of_memory(err);
  *backend = (ap_cuda_backend){.base = {&table}, .plan = plan, .num_gpus = local_ranks};
  ap_status status = prepare_backend(backend, err);
  if (status != AP_OK) {
    close_backend(&backend->base);
    return status;
  }
  *out_backend = &backend->base;
  return AP_OK;
}
