/* The driver, NVRTC and NCCL, each loaded at run time from one list of its functions.
 *
 * The real headers type every pointer. Their macros turn a name such as cuMemAlloc into the
 * versioned cuMemAlloc_v2 in the struct, at the call and in the look-up alike. A loaded library
 * stays loaded, since it runs threads of its own. */
#ifndef AP_RUNTIME_CUDA_LIBRARIES_H
#define AP_RUNTIME_CUDA_LIBRARIES_H

#include <cuda.h>
#include <nccl.h>
#include <nvrtc.h>

#include "base/error.h"

#define AP_DRIVER_FUNCTIONS(X)                                                                     \
  X(cuCtxGetCurrent)                                                                               \
  X(cuCtxSetCurrent)                                                                               \
  X(cuDeviceGet)                                                                                   \
  X(cuDeviceGetAttribute)                                                                          \
  X(cuDeviceGetCount)                                                                              \
  X(cuDeviceGetName)                                                                               \
  X(cuDevicePrimaryCtxRelease)                                                                     \
  X(cuDevicePrimaryCtxRetain)                                                                      \
  X(cuDriverGetVersion)                                                                            \
  X(cuEventCreate)                                                                                 \
  X(cuEventDestroy)                                                                                \
  X(cuEventQuery)                                                                                  \
  X(cuEventRecord)                                                                                 \
  X(cuFuncSetAttribute)                                                                            \
  X(cuGetErrorString)                                                                              \
  X(cuGraphDestroy)                                                                                \
  X(cuGraphExecDestroy)                                                                            \
  X(cuGraphInstantiateWithFlags)                                                                   \
  X(cuGraphLaunch)                                                                                 \
  X(cuInit)                                                                                        \
  X(cuLaunchKernel)                                                                                \
  X(cuMemAlloc)                                                                                    \
  X(cuMemAllocHost)                                                                                \
  X(cuMemFree)                                                                                     \
  X(cuMemFreeHost)                                                                                 \
  X(cuMemGetInfo)                                                                                  \
  X(cuMemcpy3DPeerAsync)                                                                           \
  X(cuMemcpyDtoHAsync)                                                                             \
  X(cuMemcpyHtoDAsync)                                                                             \
  X(cuMemcpyPeerAsync)                                                                             \
  X(cuMemsetD8Async)                                                                               \
  X(cuModuleGetFunction)                                                                           \
  X(cuModuleLoadData)                                                                              \
  X(cuModuleUnload)                                                                                \
  X(cuPointerGetAttributes)                                                                        \
  X(cuStreamBeginCapture)                                                                          \
  X(cuStreamCreateWithPriority)                                                                    \
  X(cuStreamDestroy)                                                                               \
  X(cuStreamEndCapture)                                                                            \
  X(cuStreamQuery)                                                                                 \
  X(cuStreamSynchronize)                                                                           \
  X(cuStreamWaitEvent)

#define AP_NVRTC_FUNCTIONS(X)                                                                      \
  X(nvrtcCompileProgram)                                                                           \
  X(nvrtcCreateProgram)                                                                            \
  X(nvrtcDestroyProgram)                                                                           \
  X(nvrtcGetCUBIN)                                                                                 \
  X(nvrtcGetCUBINSize)                                                                             \
  X(nvrtcGetErrorString)                                                                           \
  X(nvrtcGetNumSupportedArchs)                                                                     \
  X(nvrtcGetProgramLog)                                                                            \
  X(nvrtcGetProgramLogSize)                                                                        \
  X(nvrtcGetSupportedArchs)                                                                        \
  X(nvrtcVersion)

#define AP_NCCL_FUNCTIONS(X)                                                                       \
  X(ncclAllGather)                                                                                 \
  X(ncclAllReduce)                                                                                 \
  X(ncclBroadcast)                                                                                 \
  X(ncclCommAbort)                                                                                 \
  X(ncclCommDestroy)                                                                               \
  X(ncclCommFinalize)                                                                              \
  X(ncclCommGetAsyncError)                                                                         \
  X(ncclCommInitRankConfig)                                                                        \
  X(ncclCommSplit)                                                                                 \
  X(ncclGetErrorString)                                                                            \
  X(ncclGetLastError)                                                                              \
  X(ncclGetUniqueId)                                                                               \
  X(ncclGroupEnd)                                                                                  \
  X(ncclGroupStart)                                                                                \
  X(ncclRecv)                                                                                      \
  X(ncclReduceScatter)                                                                             \
  X(ncclSend)

#define AP_FUNCTION_POINTER(name) __typeof__(name) *(name);

typedef struct ap_driver {
  AP_DRIVER_FUNCTIONS(AP_FUNCTION_POINTER)
} ap_driver;

typedef struct ap_nvrtc {
  AP_NVRTC_FUNCTIONS(AP_FUNCTION_POINTER)
  const char *path; /* of the library's file */
  int major, minor;
} ap_nvrtc;

typedef struct ap_nccl {
  AP_NCCL_FUNCTIONS(AP_FUNCTION_POINTER)
  /* NULL before NCCL 2.28, whose headers do not declare it either. */
  ncclResult_t (*ncclAlltoAll)(const void *source, void *target, size_t count, ncclDataType_t type,
                               ncclComm_t communicator, cudaStream_t stream);
} ap_nccl;

/* A function's name, and the place of its pointer in a table. */
typedef struct ap_symbol {
  const char *name;
  size_t offset;
} ap_symbol;

/* Applied to an argument that the headers' macros have already renamed. */
#define AP_QUOTED(name) #name

/* Opens `stem`.so.`version`. `what` and `advice` go into the message if it is not found. */
AP_NODISCARD ap_status ap_open_library(const char *what, const char *stem, int version,
                                       const char *advice, ap_error *err, void **out_library);
AP_NODISCARD ap_status ap_bind_symbols(void *library, const char *what, const ap_symbol *symbols,
                                       int count, ap_error *err, void *out_table);
/* The path of the library that holds a function. */
const char *ap_file_of(void *function);

/* Each fails with AP_UNAVAILABLE if the library is missing or too old. */
AP_NODISCARD ap_status ap_driver_load(ap_error *err, ap_driver *out_driver);
AP_NODISCARD ap_status ap_nvrtc_load(ap_error *err, ap_nvrtc *out_nvrtc);
AP_NODISCARD ap_status ap_nccl_load(ap_error *err, ap_nccl *out_nccl);

/* Turns the result of a driver call into a status. */
AP_NODISCARD ap_status ap_driver_check(const ap_driver *driver, CUresult result, const char *call,
                                       ap_error *err);
#define AP_DRIVER_CALL(driver, err, function, ...)                                                 \
  ap_driver_check((driver), (driver)->function(__VA_ARGS__), #function, (err))

#endif
