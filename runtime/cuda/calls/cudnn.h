/* cuDNN, loaded at run time like the libraries of runtime/cuda/libraries.h. */
#ifndef AP_RUNTIME_CUDA_CALLS_CUDNN_H
#define AP_RUNTIME_CUDA_CALLS_CUDNN_H

#include <cudnn_graph.h>

#include "runtime/cuda/libraries.h"

#define AP_CUDNN_FUNCTIONS(X)                                                                      \
  X(cudnnBackendCreateDescriptor)                                                                  \
  X(cudnnBackendDestroyDescriptor)                                                                 \
  X(cudnnBackendExecute)                                                                           \
  X(cudnnBackendFinalize)                                                                          \
  X(cudnnBackendGetAttribute)                                                                      \
  X(cudnnBackendSetAttribute)                                                                      \
  X(cudnnCreate)                                                                                   \
  X(cudnnDestroy)                                                                                  \
  X(cudnnGetErrorString)                                                                           \
  X(cudnnSetStream)

typedef struct ap_cudnn {
  AP_CUDNN_FUNCTIONS(AP_FUNCTION_POINTER)
  int version;   /* 91900 for 9.19.0 */
  char name[48]; /* "cuDNN 9.19.0" */
} ap_cudnn;

/* Fails with AP_UNAVAILABLE if the library is missing or too old. */
AP_NODISCARD ap_status ap_cudnn_load(ap_error *err, ap_cudnn *out_cudnn);

/* Turns the result of a call into AP_OK or AP_FAILED. */
AP_NODISCARD ap_status ap_cudnn_check(const ap_cudnn *cudnn, cudnnStatus_t result, const char *call,
                                      ap_error *err);
#define AP_CUDNN_CALL(cudnn, err, function, ...)                                                   \
  ap_cudnn_check((cudnn), (cudnn)->function(__VA_ARGS__), #function, (err))

#endif
