/* A plan's kernels: an image for each kind of GPU, and a module on each device. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/checked.h"
#include "runtime/cuda/copy_kernel.h"
#include "runtime/cuda/device.h"
#include "runtime/cuda/image.h"

enum { DEFAULT_SHARED_BYTES = 48 << 10 };

typedef struct cuda_binary {
  ap_arena arena;
  const ap_plan *plan;
  ap_image *images; /* by GPU */
} cuda_binary;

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

static ap_status find_images(const ap_cuda_backend *backend, cuda_binary *binary, ap_error *err) {
  AP_TRY(check_launch_sizes(binary->plan, err));
  AP_TRY_NEW(&binary->arena, binary->images, backend->num_gpus, err);
  for (int64_t i = 0; i < backend->num_gpus; i++) {
    int capability = backend->gpus[i].capability;
    int64_t twin = 0;
    while (backend->gpus[twin].capability != capability)
      twin++;
    if (twin == i)
      AP_TRY(ap_cuda_image_for(binary->plan, capability, &binary->arena, err, &binary->images[i]));
    binary->images[i] = binary->images[twin];
  }
  return AP_OK;
}

void ap_cuda_discard(ap_backend *backend, ap_binary *binary) {
  (void)backend;
  ap_arena_release(&((cuda_binary *)binary)->arena);
  free(binary);
}

ap_status ap_cuda_build(ap_backend *backend, const ap_plan *plan, ap_error *err,
                        ap_binary **out_binary) {
  *out_binary = NULL;
  cuda_binary *binary = calloc(1, sizeof *binary);
  if (!binary)
    return ap_out_of_memory(err);
  binary->plan = plan;
  ap_status status = find_images((ap_cuda_backend *)backend, binary, err);
  if (status == AP_OK)
    *out_binary = (ap_binary *)binary;
  else
    ap_cuda_discard(backend, (ap_binary *)binary);
  return status;
}

static ap_status add_events(ap_cuda_device *device, int64_t count, ap_error *err) {
  while (device->events.count < count) {
    AP_TRY_PUSH(&device->arena, &device->events, err, NULL);
    ap_status status =
        ap_cuda_create_event(device, err, &device->events.items[device->events.count - 1]);
    device->events.count -= status != AP_OK;
    AP_TRY(status);
  }
  return AP_OK;
}

static ap_status load_functions(ap_cuda_device *device, const ap_image *image,
                                ap_cuda_module *module, ap_error *err) {
  const ap_driver *driver = device->driver;
  const ap_plan *plan = module->plan;
  ap_status status = AP_DRIVER_CALL(driver, err, cuModuleLoadData, &module->handle, image->bytes);
  if (status != AP_OK) {
    module->handle = NULL;
    ap_error_prefix(err, "loading the kernels built for %s", image->arch);
    return status;
  }
  AP_TRY(AP_DRIVER_CALL(driver, err, cuModuleGetFunction, &module->copy_kernel, module->handle,
                        AP_COPY_KERNEL_NAME));
  /* Looking a kernel up loads it. Left to its first launch, that could wait on a collective. */
  for (int64_t i = 0; i < plan->num_kernels; i++) {
    AP_TRY(AP_DRIVER_CALL(driver, err, cuModuleGetFunction, &module->kernels[i], module->handle,
                          ap_cuda_kernel_name(i).text));
    if (plan->kernels[i].shared_bytes > DEFAULT_SHARED_BYTES)
      AP_TRY(AP_DRIVER_CALL(driver, err, cuFuncSetAttribute, module->kernels[i],
                            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                            (int)plan->kernels[i].shared_bytes));
  }
  return AP_OK;
}

void ap_cuda_free_module(ap_cuda_device *device, ap_cuda_module *module) {
  if (module->handle)
    device->driver->cuModuleUnload(module->handle);
  free(module);
}

/* The first module lends the device its copy kernel, which other plans' graphs may hold. */
void ap_cuda_unload(ap_device *base, ap_module *module) {
  ap_cuda_device *device = (ap_cuda_device *)base;
  device->driver->cuCtxSetCurrent(device->context);
  if ((ap_cuda_module *)module != device->first_module)
    ap_cuda_free_module(device, (ap_cuda_module *)module);
}

ap_status ap_cuda_load(ap_device *base, const ap_binary *built, int64_t num_events, ap_error *err,
                       ap_module **out_module) {
  ap_cuda_device *device = (ap_cuda_device *)base;
  const cuda_binary *binary = (const cuda_binary *)built;
  *out_module = NULL;
  AP_TRY(ap_cuda_activate(device, err));
  AP_TRY(add_events(device, num_events, err));
  ap_cuda_module *module =
      calloc(1, sizeof *module + (size_t)binary->plan->num_kernels * sizeof(CUfunction));
  if (!module)
    return ap_out_of_memory(err);
  module->plan = binary->plan;
  ap_status status = load_functions(device, &binary->images[base->ordinal], module, err);
  if (status != AP_OK) {
    ap_cuda_free_module(device, module);
    return ap_cuda_blame(device, status, err);
  }
  if (!device->first_module)
    device->first_module = module;
  *out_module = (ap_module *)module;
  return AP_OK;
}
