/* Loads stand-in cubins, and holds launches to a GPU's limits. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/gpu/stand_ins/context.h"
#include "tests/gpu/stand_ins/grid.h"

enum { MAX_PARAMETER_BYTES = 4096, DEFAULT_SHARED_BYTES = 48 << 10, MAX_SHARED_BYTES = 163 << 10 };

struct CUmod_st {
  CUcontext context;
  int file; /* kept open, because the loader knows a library by its path */
  void *library;
  fake_machine *machine;
  CUfunction functions;
  unsigned num_launches;
};

struct CUfunc_st {
  CUfunction next;
  CUmodule module;
  const fake_kernel *kernel;
  int max_shared_bytes;
  char name[128];
};

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  FAKE_ENTER(context);
  const fake_cubin_header *header = image;
  if (strncmp(image, FAKE_CUBIN_MAGIC, sizeof header->magic) != 0)
    return fake_refuse(CUDA_ERROR_NO_BINARY_FOR_GPU, "a real cubin cannot run here");
  if (header->capability / 10 != fake_capability() / 10 || header->capability > fake_capability() ||
      (header->suffix == 'a' && header->capability != fake_capability()))
    return fake_refuse(CUDA_ERROR_NO_BINARY_FOR_GPU, "a cubin for sm_%d%s cannot run on sm_%d",
                       header->capability, header->suffix == 'a' ? "a" : "", fake_capability());
  int file = memfd_create("cubin", MFD_CLOEXEC);
  if (file < 0)
    return CUDA_ERROR_OUT_OF_MEMORY;
  char path[64];
  snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  void *library =
      write(file, header + 1, (size_t)header->size) == header->size ? dlopen(path, RTLD_NOW) : NULL;
  if (!library) {
    close(file);
    return fake_refuse(CUDA_ERROR_INVALID_IMAGE, "a cubin does not load: %s", dlerror());
  }
  *module = fake_allocate(sizeof **module);
  **module = (struct CUmod_st){.context = context,
                               .file = file,
                               .library = library,
                               .machine = dlsym(library, "fake_machine_state"),
                               .num_launches = (unsigned)context->gpu};
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule hmod) {
  CUresult result = fake_synchronize(hmod->context);
  for (CUfunction function; (function = hmod->functions); free(function))
    hmod->functions = function->next;
  dlclose(hmod->library);
  close(hmod->file);
  free(hmod);
  return result;
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name) {
  FAKE_ENTER(context);
  char symbol[256];
  snprintf(symbol, sizeof symbol, "fake_kernel_%s", name);
  const fake_kernel *kernel = dlsym(hmod->library, symbol);
  if (!kernel)
    return CUDA_ERROR_NOT_FOUND;
  FAKE_TRY(fake_load_kernel(context, (uintptr_t)kernel));
  CUfunction function = fake_allocate(sizeof *function);
  *function = (struct CUfunc_st){.next = hmod->functions,
                                 .module = hmod,
                                 .kernel = kernel,
                                 .max_shared_bytes = DEFAULT_SHARED_BYTES};
  snprintf(function->name, sizeof function->name, "%s", name);
  *hfunc = hmod->functions = function;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction hfunc, CUfunction_attribute attrib, int value) {
  if (attrib != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > MAX_SHARED_BYTES)
    return CUDA_ERROR_INVALID_VALUE;
  hfunc->max_shared_bytes = value;
  return CUDA_SUCCESS;
}

typedef struct launch {
  fake_work work;
  fake_grid grid;
  uint64_t values[MAX_PARAMETER_BYTES / sizeof(uint64_t)];
  void *parameters[];
} launch;

static CUresult run_launch(fake_work *work) { return fake_run_grid(&((launch *)work)->grid); }

/* Values are copied at the launch, as on a GPU, and pointers become the host's. */
static CUresult copy_parameters(CUcontext context, void *const *given, launch *job) {
  const fake_kernel *kernel = job->grid.kernel;
  size_t used = 0;
  for (int i = 0; i < kernel->num_parameters; i++) {
    size_t bytes = (size_t)kernel->parameter_bytes[i];
    size_t words = bytes ? (bytes + sizeof(uint64_t) - 1) / sizeof(uint64_t) : 1;
    if (!given[i] || (used + words) * sizeof(uint64_t) > MAX_PARAMETER_BYTES)
      return fake_refuse(CUDA_ERROR_INVALID_VALUE, "%s: parameter %d is missing or too large",
                         job->grid.name, i);
    job->parameters[i] = &job->values[used];
    used += words;
    if (bytes) {
      memcpy(job->parameters[i], given[i], bytes);
    } else if (*(void **)given[i]) {
      void *host = fake_resolve(context, *(void **)given[i], 0, job->grid.name);
      if (!host)
        return CUDA_ERROR_ILLEGAL_ADDRESS;
      memcpy(job->parameters[i], (void *)&host, sizeof host);
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void **kernelParams,
                        void **extra) {
  FAKE_ENTER(context);
  if (f->module->context != context)
    return fake_refuse(CUDA_ERROR_INVALID_HANDLE, "%s was loaded on another GPU", f->name);
  if (gridDimY != 1 || gridDimZ != 1 || blockDimY != 1 || blockDimZ != 1 || extra)
    return fake_refuse(CUDA_ERROR_NOT_SUPPORTED, "only one-dimensional launches are modelled");
  if (gridDimX == 0 || gridDimX > INT32_MAX || blockDimX == 0 || blockDimX > FAKE_MAX_THREADS ||
      blockDimX > (unsigned)f->kernel->max_threads ||
      sharedMemBytes > (unsigned)f->max_shared_bytes)
    return fake_refuse(CUDA_ERROR_INVALID_VALUE,
                       "%s: %u blocks of %u threads and %u shared bytes are outside the limits",
                       f->name, gridDimX, blockDimX, sharedMemBytes);

  launch *job = fake_allocate(sizeof *job + (size_t)f->kernel->num_parameters * sizeof(void *));
  job->work.run = run_launch;
  job->grid = (fake_grid){.name = f->name,
                          .kernel = f->kernel,
                          .machine = f->module->machine,
                          .parameters = job->parameters,
                          .blocks = gridDimX,
                          .threads = blockDimX,
                          .backwards = f->module->num_launches++ % 2 == 1};
  CUresult result = copy_parameters(context, kernelParams, job);
  if (result == CUDA_SUCCESS)
    return fake_enqueue(context, hStream, &job->work);
  free(job);
  return result;
}
