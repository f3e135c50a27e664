/* A GPU's memory, and copies to and from the host and other GPUs. */
#include <inttypes.h>
#include <string.h>

#include "base/checked.h"
#include "runtime/cuda/device.h"

static ap_cuda_device *cuda(ap_device *device) { return (ap_cuda_device *)device; }
static CUstream compute_stream(ap_cuda_device *device) {
  return device->streams[AP_STREAM_COMPUTE].handle;
}

static ap_status refuse_amount(ap_cuda_device *device, int64_t bytes, bool in_any_case,
                               ap_error *err) {
  const double mebibyte = 1 << 20;
  size_t free_bytes, total_bytes;
  AP_TRY(AP_DRIVER_CALL(device->driver, err, cuMemGetInfo, &free_bytes, &total_bytes));
  if (!in_any_case && (size_t)bytes <= free_bytes)
    return AP_OK;
  ap_error_set(err, "the rank needs %.1f MiB of GPU memory, and found %.1f MiB free of %.1f MiB",
               (double)bytes / mebibyte, (double)free_bytes / mebibyte,
               (double)total_bytes / mebibyte);
  return ap_cuda_blame(device, AP_NO_MEMORY, err);
}

ap_status ap_cuda_check_room(ap_device *base, int64_t bytes, ap_error *err) {
  AP_TRY(ap_cuda_activate(cuda(base), err));
  return refuse_amount(cuda(base), bytes, false, err);
}

ap_status ap_cuda_total_bytes(ap_device *base, ap_error *err, int64_t *out_bytes) {
  size_t free_bytes, total_bytes;
  AP_TRY(ap_cuda_activate(cuda(base), err));
  AP_TRY(AP_DRIVER_CALL(cuda(base)->driver, err, cuMemGetInfo, &free_bytes, &total_bytes));
  *out_bytes = (int64_t)total_bytes;
  return AP_OK;
}

void ap_cuda_deallocate(ap_device *base, char *memory, int64_t bytes) {
  (void)bytes;
  ap_cuda_device *device = cuda(base);
  if (!memory)
    return;
  device->driver->cuCtxSetCurrent(device->context);
  device->driver->cuMemFree(ap_cuda_address(memory));
}

ap_status ap_cuda_allocate(ap_device *base, int64_t bytes, ap_error *err, char **out_memory) {
  ap_cuda_device *device = cuda(base);
  const ap_driver *driver = device->driver;
  CUdeviceptr address;
  *out_memory = NULL;
  AP_TRY(ap_cuda_activate(device, err));
  CUresult result = driver->cuMemAlloc(&address, (size_t)bytes);
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    return refuse_amount(device, bytes, true, err);
  AP_TRY(ap_driver_check(driver, result, "cuMemAlloc", err));
  char *memory = (char *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
  ap_status status = base->table->zero(base, AP_STREAM_COMPUTE, memory, bytes, err);
  if (status == AP_OK)
    status = AP_DRIVER_CALL(driver, err, cuStreamSynchronize, compute_stream(device));
  if (status == AP_OK)
    *out_memory = memory;
  else
    ap_cuda_deallocate(base, memory, bytes);
  return status;
}

/* Goes on to the other half of the pinned memory, once the copies out of that one are done. */
static ap_status switch_halves(ap_cuda_device *device, ap_error *err) {
  ap_cuda_pinned *pinned = &device->pinned;
  AP_TRY(AP_DRIVER_CALL(device->driver, err, cuEventRecord, pinned->copied[pinned->half],
                        compute_stream(device)));
  pinned->half = 1 - pinned->half;
  pinned->used = 0;
  return ap_cuda_await(device, pinned->copied[pinned->half], err);
}

/* From pageable memory, the driver would wait for the stream before it copies. */
ap_status ap_cuda_write(ap_device *base, void *target, const void *host, int64_t bytes,
                        ap_error *err) {
  ap_cuda_device *device = cuda(base);
  ap_cuda_pinned *pinned = &device->pinned;
  for (int64_t at = 0, count; at < bytes; at += count) {
    AP_TRY(ap_cuda_admit(device, AP_STREAM_COMPUTE, err));
    count = ap_min(bytes - at, AP_PINNED_HALF_BYTES);
    if (pinned->used + count > AP_PINNED_HALF_BYTES)
      AP_TRY(switch_halves(device, err));
    char *staged = pinned->memory + (int64_t)pinned->half * AP_PINNED_HALF_BYTES + pinned->used;
    memcpy(staged, (const char *)host + at, (size_t)count);
    pinned->used += ap_round_up(count, AP_BUFFER_ALIGNMENT);
    device->has_unseen_writes = true;
    AP_TRY(AP_DRIVER_CALL(device->driver, err, cuMemcpyHtoDAsync,
                          ap_cuda_address(target) + (CUdeviceptr)at, staged, (size_t)count,
                          compute_stream(device)));
  }
  return AP_OK;
}

ap_status ap_cuda_read(ap_device *base, void *host, const void *source, int64_t bytes,
                       ap_error *err) {
  ap_cuda_device *device = cuda(base);
  if (bytes == 0)
    return AP_OK;
  AP_TRY(ap_cuda_activate(device, err));
  AP_TRY(AP_DRIVER_CALL(device->driver, err, cuMemcpyDtoHAsync, host, ap_cuda_address(source),
                        (size_t)bytes, compute_stream(device)));
  return AP_DRIVER_CALL(device->driver, err, cuStreamSynchronize, compute_stream(device));
}

/* Both ends are asked, since an allocator may map one tensor from several allocations. */
ap_status ap_cuda_check_address(const ap_device *base, const void *data, int64_t bytes,
                                ap_error *err) {
  const ap_driver *driver = ((const ap_cuda_device *)base)->driver;
  CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                 CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  for (int is_last = 0; bytes > 0 && is_last <= 1; is_last++) {
    unsigned type = 0;
    int ordinal = -1;
    AP_TRY(AP_DRIVER_CALL(driver, err, cuPointerGetAttributes, AP_COUNT(asked), asked,
                          (void *[]){&type, &ordinal},
                          ap_cuda_address(data) + (CUdeviceptr)(is_last * (bytes - 1))));
    if (type != CU_MEMORYTYPE_DEVICE)
      return ap_fail(err, AP_INVALID, "its %s byte is not in a GPU's memory",
                     is_last ? "last" : "first");
    if (ordinal != base->ordinal)
      return ap_fail(err, AP_INVALID, "it claims GPU %" PRId64 ", but its data is on GPU %d",
                     base->ordinal, ordinal);
  }
  return AP_OK;
}

ap_status ap_cuda_await_caller(ap_device *base, ap_error *err) {
  AP_TRY(ap_cuda_activate(cuda(base), err));
  return ap_cuda_order(cuda(base), CU_STREAM_LEGACY, compute_stream(cuda(base)), err);
}

ap_status ap_cuda_release_caller(ap_device *base, ap_error *err) {
  AP_TRY(ap_cuda_activate(cuda(base), err));
  return ap_cuda_order(cuda(base), compute_stream(cuda(base)), CU_STREAM_LEGACY, err);
}

/* Copies the dims from `dim` on. `rows` has the contexts and the addresses. */
static ap_status copy_rows(ap_cuda_device *device, const ap_copy *box, int dim,
                           CUDA_MEMCPY3D_PEER rows, ap_error *err) {
  int64_t item = ap_dtype_bytes(box->dtype);
  int last = box->rank - 1;
  bool ends_in_run = last >= 0 && box->source_strides[last] == 1 && box->target_strides[last] == 1;
  int loops = box->rank - ends_in_run;
  rows.WidthInBytes = (size_t)(item * (ends_in_run ? box->extents[last] : 1));
  if (dim == loops) {
    AP_TRY(ap_cuda_admit(device, AP_STREAM_COMPUTE, err));
    return AP_DRIVER_CALL(device->driver, err, cuMemcpyPeerAsync, rows.dstDevice, rows.dstContext,
                          rows.srcDevice, rows.srcContext, rows.WidthInBytes,
                          compute_stream(device));
  }
  int64_t source_pitch = box->source_strides[dim] * item,
          target_pitch = box->target_strides[dim] * item;
  if (dim == loops - 1 && ap_max(source_pitch, target_pitch) <= INT32_MAX) {
    rows.srcPitch = (size_t)source_pitch;
    rows.dstPitch = (size_t)target_pitch;
    rows.Height = rows.srcHeight = rows.dstHeight = (size_t)box->extents[dim];
    AP_TRY(ap_cuda_admit(device, AP_STREAM_COMPUTE, err));
    return AP_DRIVER_CALL(device->driver, err, cuMemcpy3DPeerAsync, &rows, compute_stream(device));
  }
  for (int64_t i = 0; i < box->extents[dim]; i++) {
    AP_TRY(copy_rows(device, box, dim + 1, rows, err));
    rows.srcDevice += (CUdeviceptr)source_pitch;
    rows.dstDevice += (CUdeviceptr)target_pitch;
  }
  return AP_OK;
}

ap_status ap_cuda_copy_between(ap_device *base, const ap_device *source, const ap_device *target,
                               const ap_copy *copy, ap_error *err) {
  cuda(base)->has_unseen_writes = true;
  return copy_rows(cuda(base), copy, 0,
                   (CUDA_MEMCPY3D_PEER){.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                        .srcDevice = ap_cuda_address(copy->source),
                                        .srcContext = ((const ap_cuda_device *)source)->context,
                                        .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                                        .dstDevice = ap_cuda_address(copy->target),
                                        .dstContext = ((const ap_cuda_device *)target)->context,
                                        .Depth = 1},
                   err);
}
