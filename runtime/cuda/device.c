/* The device table on the driver API: the calls that queue work, and the waits that pace them. */
#include "runtime/cuda/device.h"

#include <inttypes.h>
#include <sched.h>
#include <time.h>

#include "base/checked.h"
#include "runtime/cuda/copy_kernel.h"
#include "runtime/host/machine.h"

enum { COPY_THREADS = 256, COPY_BLOCKS_PER_MULTIPROCESSOR = 32 };

static ap_cuda_device *cuda(ap_device *device) { return (ap_cuda_device *)device; }

ap_status ap_cuda_blame(const ap_cuda_device *device, ap_status status, ap_error *err) {
  if (status != AP_OK)
    ap_error_prefix(err, "GPU %" PRId64 " (%s)", device->base.ordinal, device->gpu->name);
  return status;
}

ap_status ap_cuda_activate(ap_cuda_device *device, ap_error *err) {
  return AP_DRIVER_CALL(device->driver, err, cuCtxSetCurrent, device->context);
}

ap_status ap_cuda_pause(ap_cuda_device *device, double *began, ap_error *err) {
  double now = ap_seconds_now();
  if (*began == 0)
    *began = now;
  double waited = now - *began;
  if (device->watch.check)
    AP_TRY(device->watch.check(device->watch.context, waited, err));

  /* Oversleeps by at most a hundredth of the wait. A shorter sleep than this is not to be had. */
  const int64_t shortest_nanoseconds = 50000, longest_nanoseconds = 500000;
  int64_t nanoseconds = ap_min((int64_t)(waited * 1e7), longest_nanoseconds);
  if (nanoseconds < shortest_nanoseconds)
    sched_yield();
  else
    nanosleep(&(struct timespec){.tv_nsec = nanoseconds}, NULL);
  return AP_OK;
}

ap_status ap_cuda_await(ap_cuda_device *device, CUevent event, ap_error *err) {
  CUresult result;
  for (double began = 0; (result = device->driver->cuEventQuery(event)) == CUDA_ERROR_NOT_READY;)
    AP_TRY(ap_cuda_pause(device, &began, err));
  return ap_driver_check(device->driver, result, "work on the GPU", err);
}

ap_status ap_cuda_create_event(ap_cuda_device *device, ap_error *err, CUevent *out_event) {
  return AP_DRIVER_CALL(device->driver, err, cuEventCreate, out_event, CU_EVENT_DISABLE_TIMING);
}

ap_status ap_cuda_order(ap_cuda_device *device, CUstream earlier, CUstream later, ap_error *err) {
  AP_TRY(AP_DRIVER_CALL(device->driver, err, cuEventRecord, device->fence, earlier));
  return AP_DRIVER_CALL(device->driver, err, cuStreamWaitEvent, later, device->fence,
                        CU_EVENT_WAIT_DEFAULT);
}

ap_status ap_cuda_admit(ap_cuda_device *device, ap_stream which, ap_error *err) {
  AP_TRY(ap_cuda_activate(device, err));
  ap_cuda_stream *stream = &device->streams[which];
  /* A capture fills no queue, and allows no query. */
  if (device->is_capturing)
    return AP_OK;
  if (which != AP_STREAM_COMPUTE && device->has_unseen_writes) {
    AP_TRY(ap_cuda_order(device, device->streams[AP_STREAM_COMPUTE].handle, stream->handle, err));
    device->has_unseen_writes = false;
  }
  if (++stream->num_calls % AP_CALLS_PER_MARK != 0)
    return AP_OK;
  CUevent oldest = stream->marks[stream->num_calls / AP_CALLS_PER_MARK % AP_NUM_MARKS];
  AP_TRY(ap_cuda_await(device, oldest, err));
  return AP_DRIVER_CALL(device->driver, err, cuEventRecord, oldest, stream->handle);
}

static ap_status zero(ap_device *base, ap_stream stream, void *target, int64_t bytes,
                      ap_error *err) {
  ap_cuda_device *device = cuda(base);
  if (bytes == 0)
    return AP_OK;
  AP_TRY(ap_cuda_admit(device, stream, err));
  return AP_DRIVER_CALL(device->driver, err, cuMemsetD8Async, ap_cuda_address(target), 0,
                        (size_t)bytes, device->streams[stream].handle);
}

static ap_status launch_grid(ap_cuda_device *device, ap_stream stream, CUfunction function,
                             const ap_kernel *grid, void **parameters, ap_error *err) {
  if (grid->blocks == 0)
    return AP_OK;
  AP_TRY(ap_cuda_admit(device, stream, err));
  return AP_DRIVER_CALL(device->driver, err, cuLaunchKernel, function, (unsigned)grid->blocks, 1, 1,
                        (unsigned)grid->threads, 1, 1, (unsigned)grid->shared_bytes,
                        device->streams[stream].handle, parameters, NULL);
}

static ap_status copy(ap_device *base, ap_stream stream, const ap_copy *box, ap_error *err) {
  ap_cuda_device *device = cuda(base);
  ap_copy_units units = ap_copy_units_of(box);
  ap_kernel grid = {
      .blocks = ap_min(ap_ceil_div(units.count, COPY_THREADS),
                       (int64_t)device->gpu->multiprocessors * COPY_BLOCKS_PER_MULTIPROCESSOR),
      .threads = ap_min(units.count, COPY_THREADS)};
  void *parameters[] = {(void *)&box->source, (void *)&box->target, &units};
  return launch_grid(device, stream, device->first_module->copy_kernel, &grid, parameters, err);
}

static ap_status launch(ap_device *base, ap_stream stream, const ap_module *loaded, int64_t kernel,
                        int num_buffers, void *const *buffers, int num_cuts, const int64_t *cuts,
                        ap_error *err) {
  ap_cuda_device *device = cuda(base);
  const ap_cuda_module *module = (const ap_cuda_module *)loaded;
  if (num_buffers > AP_MAX_KERNEL_BUFFERS || num_cuts > AP_MAX_KERNEL_CUTS)
    return ap_fail(err, AP_INVALID, "kernel %" PRId64 " is given too many arguments", kernel);
  void *parameters[1 + AP_MAX_KERNEL_BUFFERS + 2 * AP_MAX_KERNEL_CUTS] = {(void *)&base->control};
  for (int i = 0; i < num_buffers; i++)
    parameters[1 + i] = (void *)&buffers[i];
  for (int i = 0; i < 2 * num_cuts; i++)
    parameters[1 + num_buffers + i] = (void *)&cuts[i];
  return launch_grid(device, stream, module->kernels[kernel], &module->plan->kernels[kernel],
                     parameters, err);
}

static ap_status record(ap_device *base, ap_stream stream, int64_t event, ap_error *err) {
  ap_cuda_device *device = cuda(base);
  AP_TRY(ap_cuda_admit(device, stream, err));
  return AP_DRIVER_CALL(device->driver, err, cuEventRecord, device->events.items[event],
                        device->streams[stream].handle);
}

static ap_status wait_for(ap_device *base, ap_stream stream, int64_t event, ap_error *err) {
  ap_cuda_device *device = cuda(base);
  AP_TRY(ap_cuda_admit(device, stream, err));
  return AP_DRIVER_CALL(device->driver, err, cuStreamWaitEvent, device->streams[stream].handle,
                        device->events.items[event], CU_EVENT_WAIT_DEFAULT);
}

static ap_status poll_streams(ap_device *base, ap_error *err, bool *out_drained) {
  ap_cuda_device *device = cuda(base);
  *out_drained = false;
  AP_TRY(ap_cuda_activate(device, err));
  for (int i = 0; i < AP_NUM_STREAMS; i++) {
    CUresult result = device->driver->cuStreamQuery(device->streams[i].handle);
    if (result == CUDA_ERROR_NOT_READY)
      return AP_OK;
    AP_TRY(ap_driver_check(device->driver, result, "work on the GPU", err));
  }
  *out_drained = true;
  return AP_OK;
}

static const ap_gpu_table gpu_table = {.begin_capture = ap_cuda_begin_capture,
                                       .end_capture = ap_cuda_end_capture,
                                       .replay = ap_cuda_replay,
                                       .drop_graph = ap_cuda_drop_graph,
                                       .total_bytes = ap_cuda_total_bytes,
                                       .check_address = ap_cuda_check_address,
                                       .await_caller = ap_cuda_await_caller,
                                       .release_caller = ap_cuda_release_caller,
                                       .copy_between = ap_cuda_copy_between};

const ap_device_table ap_cuda_device_table = {.close = ap_cuda_device_close,
                                              .check_room = ap_cuda_check_room,
                                              .allocate = ap_cuda_allocate,
                                              .deallocate = ap_cuda_deallocate,
                                              .load = ap_cuda_load,
                                              .unload = ap_cuda_unload,
                                              .write = ap_cuda_write,
                                              .read = ap_cuda_read,
                                              .zero = zero,
                                              .copy = copy,
                                              .launch = launch,
                                              .record = record,
                                              .wait = wait_for,
                                              .poll = poll_streams,
                                              .libraries = ap_cuda_libraries,
                                              .gpu = &gpu_table};
