/* Opening and closing: finds the GPUs, and gives a rank its context, streams and pinned memory. */
#include <inttypes.h>
#include <stdlib.h>

#include "runtime/cuda/device.h"

static ap_status create_events(ap_cuda_device *device, int64_t count, ap_error *err,
                               CUevent *out_events) {
  for (int64_t i = 0; i < count; i++)
    AP_TRY(ap_cuda_create_event(device, err, &out_events[i]));
  return AP_OK;
}

static void destroy_events(const ap_driver *driver, int64_t count, CUevent *events) {
  for (int64_t i = 0; i < count && events[i]; i++)
    driver->cuEventDestroy(events[i]);
}

static ap_status prepare_device(ap_cuda_device *device, ap_error *err) {
  const ap_driver *driver = device->driver;
  CUcontext context;
  AP_TRY(AP_DRIVER_CALL(driver, err, cuDevicePrimaryCtxRetain, &context, device->gpu->handle));
  device->context = context;
  AP_TRY(ap_cuda_activate(device, err));
  for (int i = 0; i < AP_NUM_STREAMS; i++) {
    /* Lower goes first. A collective keeps other GPUs waiting, so it must not queue for blocks. */
    int priority = i == AP_STREAM_COMMUNICATION ? -1 : 0;
    AP_TRY(AP_DRIVER_CALL(driver, err, cuStreamCreateWithPriority, &device->streams[i].handle,
                          CU_STREAM_NON_BLOCKING, priority));
    AP_TRY(create_events(device, AP_NUM_MARKS, err, device->streams[i].marks));
  }
  AP_TRY(ap_cuda_create_event(device, err, &device->fence));
  AP_TRY(create_events(device, AP_COUNT(device->pinned.copied), err, device->pinned.copied));
  void *pinned;
  AP_TRY(AP_DRIVER_CALL(driver, err, cuMemAllocHost, &pinned, (size_t)2 * AP_PINNED_HALF_BYTES));
  device->pinned.memory = pinned;
  char *control;
  AP_TRY(ap_cuda_allocate(&device->base, sizeof(ap_control), err, &control));
  device->base.control = (ap_control *)control;
  return AP_OK;
}

/* Errors are ignored: after a kernel's fault every call repeats it, and it has been reported. */
void ap_cuda_device_close(ap_device *base) {
  ap_cuda_device *device = (ap_cuda_device *)base;
  const ap_driver *driver = device->driver;
  if (device->context) {
    driver->cuCtxSetCurrent(device->context);
    for (int i = 0; i < AP_NUM_STREAMS && device->streams[i].handle; i++)
      driver->cuStreamSynchronize(device->streams[i].handle);
    ap_cuda_close_handles(base);
    ap_cuda_deallocate(base, (char *)base->control, sizeof(ap_control));
    if (device->pinned.memory)
      driver->cuMemFreeHost(device->pinned.memory);
    for (int i = 0; i < AP_NUM_STREAMS && device->streams[i].handle; i++) {
      destroy_events(driver, AP_NUM_MARKS, device->streams[i].marks);
      driver->cuStreamDestroy(device->streams[i].handle);
    }
    destroy_events(driver, device->events.count, device->events.items);
    destroy_events(driver, AP_COUNT(device->pinned.copied), device->pinned.copied);
    destroy_events(driver, 1, &device->fence);
    if (device->first_module)
      ap_cuda_free_module(device, device->first_module);
    driver->cuDevicePrimaryCtxRelease(device->gpu->handle);
  }
  ap_arena_release(&device->arena);
  free(device);
}

static ap_status open_device(ap_backend *base, int64_t local_index, ap_error *err,
                             ap_device **out_device) {
  const ap_cuda_backend *backend = (ap_cuda_backend *)base;
  *out_device = NULL;
  if (local_index < 0 || local_index >= backend->num_gpus)
    return ap_fail(err, AP_INVALID, "no GPU was set aside for local rank %" PRId64, local_index);
  ap_cuda_device *device = malloc(sizeof *device);
  if (!device)
    return ap_out_of_memory(err);
  *device = (ap_cuda_device){.base = {.table = &ap_cuda_device_table, .ordinal = local_index},
                             .driver = &backend->driver,
                             .gpu = &backend->gpus[local_index]};
  ap_status status = prepare_device(device, err);
  /* A lack of memory names its GPU already. */
  status = status == AP_NO_MEMORY ? status : ap_cuda_blame(device, status, err);
  if (status == AP_OK)
    *out_device = &device->base;
  else
    ap_cuda_device_close(&device->base);
  return status;
}

/* Setting a context replaces the top of the thread's stack. Nothing else may set NULL, which pops.
 */
static void keep_context(ap_backend *base, void (*function)(void *argument), void *argument) {
  const ap_driver *driver = &((ap_cuda_backend *)base)->driver;
  CUcontext callers = NULL;
  driver->cuCtxGetCurrent(&callers);
  function(argument);
  driver->cuCtxSetCurrent(callers);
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

static ap_status prepare_backend(ap_cuda_backend *backend, ap_error *err) {
  AP_TRY(ap_driver_load(err, &backend->driver));
  AP_TRY(count_gpus(&backend->driver, backend->num_gpus, err));
  AP_TRY_NEW(&backend->arena, backend->gpus, backend->num_gpus, err);
  for (int i = 0; i < backend->num_gpus; i++)
    AP_TRY(describe_gpu(&backend->driver, i, err, &backend->gpus[i]));
  return AP_OK;
}

static void close_backend(ap_backend *base) {
  ap_cuda_backend *backend = (ap_cuda_backend *)base;
  ap_arena_release(&backend->arena);
  free(backend);
}

ap_status ap_cuda_backend_open(int64_t local_ranks, ap_error *err, ap_backend **out_backend) {
  static const ap_backend_table table = {.close = close_backend,
                                         .build = ap_cuda_build,
                                         .discard = ap_cuda_discard,
                                         .open_device = open_device,
                                         .keep_context = keep_context};
  *out_backend = NULL;
  ap_cuda_backend *backend = malloc(sizeof *backend);
  if (!backend)
    return ap_out_of_memory(err);
  *backend = (ap_cuda_backend){.base = {&table}, .num_gpus = local_ranks};
  ap_status status = prepare_backend(backend, err);
  if (status != AP_OK) {
    close_backend(&backend->base);
    return status;
  }
  *out_backend = &backend->base;
  return AP_OK;
}
