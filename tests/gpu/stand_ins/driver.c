/* Stands in for the NVIDIA driver: its GPUs, as the environment describes them, and contexts. */
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/gpu/stand_ins/context.h"

static struct CUctx_st contexts[FAKE_MAX_GPUS];
static pthread_mutex_t contexts_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_initialized;
enum { MOST_PUSHED = 16 };
static _Thread_local CUcontext stack[MOST_PUSHED];
static _Thread_local int depth;

void fake_complain(const char *format, ...) {
  char message[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  fprintf(stderr, "stand-in GPU: %s\n", message);
}

long fake_setting(const char *name, long otherwise) {
  const char *value = getenv(name);
  return value && *value ? strtol(value, NULL, 10) : otherwise;
}

void *fake_allocate(size_t bytes) {
  void *memory = calloc(1, bytes ? bytes : 1);
  if (!memory) {
    fake_complain("the host is out of memory");
    abort();
  }
  return memory;
}

int fake_capability(void) { return (int)fake_setting("FAKE_GPU_CAPABILITY", 80); }
CUcontext fake_current_context(void) { return depth > 0 ? stack[depth - 1] : NULL; }
int fake_gpu_of(CUcontext context) { return context->gpu; }

/* The GPU that has this ordinal, or -1. A list of visible ones ends at its first wrong entry. */
static int gpu_at(int ordinal) {
  long count = fake_setting("FAKE_GPU_COUNT", FAKE_MAX_GPUS), gpu = ordinal;
  char *visible = getenv("CUDA_VISIBLE_DEVICES");
  for (int i = 0; visible && i <= ordinal; i++) {
    char *entry = visible + (i > 0 && *visible == ',');
    gpu = strtol(entry, &visible, 10);
    if (visible == entry || gpu < 0 || gpu >= count)
      return -1;
  }
  return gpu >= 0 && gpu < count && gpu < FAKE_MAX_GPUS ? (int)gpu : -1;
}

static CUresult check_device(CUdevice device) {
  if (!is_initialized)
    return CUDA_ERROR_NOT_INITIALIZED;
  return gpu_at(device) < 0 ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult cuInit(unsigned Flags) {
  if (Flags)
    return CUDA_ERROR_INVALID_VALUE;
  is_initialized = gpu_at(0) >= 0;
  return is_initialized ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *driverVersion) {
  *driverVersion = (int)fake_setting("FAKE_GPU_DRIVER_VERSION", CUDA_VERSION);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  for (*count = 0; gpu_at(*count) >= 0;)
    ++*count;
  return check_device(0);
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return check_device(ordinal);
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev) {
  snprintf(name, (size_t)len, "stand-in");
  return check_device(dev);
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev) {
  if (attrib == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
    *pi = fake_capability() / 10;
  else if (attrib == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    *pi = fake_capability() % 10;
  else if (attrib == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    *pi = 1; /* so that small tests already loop over their grids */
  else
    return fake_refuse(CUDA_ERROR_NOT_SUPPORTED, "attribute %d is not modelled", (int)attrib);
  return check_device(dev);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev) {
  int gpu = gpu_at(dev);
  if (!is_initialized || gpu < 0)
    return check_device(dev);
  CUcontext context = *pctx = &contexts[gpu];
  pthread_mutex_lock(&contexts_lock);
  if (context->references == 0)
    *context = (struct CUctx_st){.lock = PTHREAD_MUTEX_INITIALIZER, .gpu = gpu};
  context->references++;
  pthread_mutex_unlock(&contexts_lock);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev) {
  int gpu = gpu_at(dev);
  if (!is_initialized || gpu < 0)
    return check_device(dev);
  CUcontext context = &contexts[gpu];
  pthread_mutex_lock(&contexts_lock);
  bool was_retained = context->references > 0;
  if (was_retained && --context->references == 0) {
    fake_release_streams(context);
    fake_release_memory(context);
    context->fault = CUDA_ERROR_CONTEXT_IS_DESTROYED;
  }
  pthread_mutex_unlock(&contexts_lock);
  return was_retained ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetCurrent(CUcontext *pctx) {
  *pctx = fake_current_context();
  return is_initialized ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuPointerGetAttributes(unsigned numAttributes, CUpointer_attribute *attributes,
                                void **data, CUdeviceptr ptr) {
  int ordinal = 0, gpu = gpu_at(0);
  while (gpu >= 0 && !(contexts[gpu].references > 0 && fake_holds(&contexts[gpu], ptr)))
    gpu = gpu_at(++ordinal);
  bool is_found = gpu >= 0;
  for (unsigned i = 0; i < numAttributes; i++) {
    if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
      *(unsigned *)data[i] = is_found ? CU_MEMORYTYPE_DEVICE : 0;
    else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
      *(int *)data[i] = is_found ? ordinal : CU_DEVICE_INVALID;
    else
      return fake_refuse(CUDA_ERROR_NOT_SUPPORTED, "attribute %d is not modelled",
                         (int)attributes[i]);
  }
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
  if (!ctx || depth == MOST_PUSHED)
    return CUDA_ERROR_INVALID_VALUE;
  stack[depth++] = ctx;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *pctx) {
  if (depth == 0)
    return CUDA_ERROR_INVALID_CONTEXT;
  *pctx = stack[--depth];
  return CUDA_SUCCESS;
}

/* Replaces the top of the stack, or for NULL pops it. */
CUresult cuCtxSetCurrent(CUcontext ctx) {
  depth -= depth > 0;
  if (ctx)
    stack[depth++] = ctx;
  return is_initialized ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuGetErrorString(CUresult error, const char **pStr) {
  static const struct {
    CUresult error;
    const char *text;
  } texts[] = {
      {CUDA_ERROR_INVALID_VALUE, "invalid argument"},
      {CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"},
      {CUDA_ERROR_INVALID_CONTEXT, "invalid device context"},
      {CUDA_ERROR_OUT_OF_MEMORY, "out of memory"},
      {CUDA_ERROR_NOT_FOUND, "named symbol not found"},
      {CUDA_ERROR_NO_BINARY_FOR_GPU, "no kernel image for this device"},
      {CUDA_ERROR_ILLEGAL_ADDRESS, "illegal memory access"},
      {CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned address"},
      {CUDA_ERROR_ILLEGAL_INSTRUCTION, "divergent barrier or warp operation"},
  };
  *pStr = NULL;
  for (size_t i = 0; i < sizeof texts / sizeof texts[0]; i++)
    if (texts[i].error == error)
      *pStr = texts[i].text;
  return *pStr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
