/* All of a driver that the real cuDNN needs to compile for a GPU that is only described. It ends by
 * loading what it compiled, which is taken on trust. The arguments that a function ignores are left
 * out, which is why cuda.h is not included. */
#include <elf.h>
#include <string.h>

enum { SUCCESS = 0, NO_DEVICE = 100, INVALID_IMAGE = 200 };

#define RETURNS(result, name)                                                                      \
  int name(void);                                                                                  \
  int name(void) { return result; }

int cuDriverGetVersion(int *version);
int cuLibraryLoadData(void **library, const void *code);
int cuLibraryGetKernel(void **kernel, void *library);

int cuDriverGetVersion(int *version) {
  *version = DRIVER_VERSION;
  return SUCCESS;
}

int cuLibraryLoadData(void **library, const void *code) {
  *library = (void *)code;
  return memcmp(code, ELFMAG, SELFMAG) == 0 ? SUCCESS : INVALID_IMAGE;
}

int cuLibraryGetKernel(void **kernel, void *library) {
  *kernel = library;
  return SUCCESS;
}

RETURNS(SUCCESS, cuKernelSetAttribute)
RETURNS(SUCCESS, cuLibraryUnload)

/* cuDNN only checks that these exist. */
RETURNS(NO_DEVICE, cuCtxGetCurrent)
RETURNS(NO_DEVICE, cuCtxGetDevice)
RETURNS(NO_DEVICE, cuCtxGetLimit)
RETURNS(NO_DEVICE, cuCtxPopCurrent)
RETURNS(NO_DEVICE, cuCtxPushCurrent)
RETURNS(NO_DEVICE, cuDeviceGet)
RETURNS(NO_DEVICE, cuDeviceGetAttribute)
RETURNS(NO_DEVICE, cuDeviceGetCount)
RETURNS(NO_DEVICE, cuDevicePrimaryCtxRelease)
RETURNS(NO_DEVICE, cuDevicePrimaryCtxReset)
RETURNS(NO_DEVICE, cuDevicePrimaryCtxRetain)
RETURNS(NO_DEVICE, cuFuncGetAttribute)
RETURNS(NO_DEVICE, cuFuncSetAttribute)
RETURNS(NO_DEVICE, cuGetErrorName)
RETURNS(NO_DEVICE, cuGetErrorString)
RETURNS(NO_DEVICE, cuInit)
RETURNS(NO_DEVICE, cuKernelGetAttribute)
RETURNS(NO_DEVICE, cuLaunchCooperativeKernel)
RETURNS(NO_DEVICE, cuLaunchKernel)
RETURNS(NO_DEVICE, cuLaunchKernelEx)
RETURNS(NO_DEVICE, cuLibraryLoadFromFile)
RETURNS(NO_DEVICE, cuLinkAddData)
RETURNS(NO_DEVICE, cuLinkAddData_v2)
RETURNS(NO_DEVICE, cuLinkAddFile_v2)
RETURNS(NO_DEVICE, cuLinkComplete)
RETURNS(NO_DEVICE, cuLinkCreate)
RETURNS(NO_DEVICE, cuLinkCreate_v2)
RETURNS(NO_DEVICE, cuLinkDestroy)
RETURNS(NO_DEVICE, cuMemcpyDtoH_v2)
RETURNS(NO_DEVICE, cuModuleGetFunction)
RETURNS(NO_DEVICE, cuModuleGetGlobal_v2)
RETURNS(NO_DEVICE, cuModuleLoadData)
RETURNS(NO_DEVICE, cuModuleLoadDataEx)
RETURNS(NO_DEVICE, cuModuleLoadFatBinary)
RETURNS(NO_DEVICE, cuModuleUnload)
RETURNS(NO_DEVICE, cuOccupancyMaxActiveBlocksPerMultiprocessor)
RETURNS(NO_DEVICE, cuOccupancyMaxPotentialClusterSize)
RETURNS(NO_DEVICE, cuStreamGetCtx)
RETURNS(NO_DEVICE, cuStreamSynchronize)
RETURNS(NO_DEVICE, cuTensorMapEncodeTiled)
