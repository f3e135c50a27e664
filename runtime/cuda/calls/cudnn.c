/* Finds cuDNN, and refuses the versions whose attention is known to be wrong. */
#include "runtime/cuda/calls/cudnn.h"

#include <dlfcn.h>
#include <limits.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Older ones mask with another constant, and NVIDIA's own front end refuses 9.10.0 and 9.10.1. */
enum { OLDEST_CUDNN = 91002 };

#define CUDNN_SYMBOL(name) {AP_QUOTED(name), offsetof(ap_cudnn, name)},

/* cuDNN comes apart from the toolkit, often in a Python package, so its file can be named. */
static ap_status open_cudnn(ap_error *err, void **out_library) {
  const char *path = getenv("AUTOPAR_CUDNN");
  if (!path || !*path)
    return ap_open_library("cuDNN", "libcudnn", CUDNN_MAJOR, "set AUTOPAR_CUDNN to its file", err,
                           out_library);
  /* NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): users choose their cuDNN */
  *out_library = dlopen(path, RTLD_LAZY | RTLD_NODELETE);
  return *out_library
             ? AP_OK
             : ap_fail(err, AP_UNAVAILABLE, "found no cuDNN at AUTOPAR_CUDNN (%s)", dlerror());
}

/* The library is a shell that loads its parts by their bare names, for which the loader's path may
 * hold another version, or none. If a part is not beside it, cudnnCreate() says so. */
static void preload_parts(const char *shell) {
  static const char *const parts[] = {"graph", "engines_precompiled", "engines_runtime_compiled",
                                      "heuristic"};
  const char *slash = strrchr(shell, '/');
  for (int i = 0; slash && i < AP_COUNT(parts); i++) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%.*s/libcudnn_%s.so.%d", (int)(slash - shell), shell, parts[i],
                 CUDNN_MAJOR) < (int)sizeof path)
      dlopen(path, RTLD_LAZY | RTLD_NODELETE);
  }
}

/* cuDNN also loads NVRTC by its bare name. If that is nowhere, it will have no engine. */
static void preload_nvrtc(void) {
  ap_nvrtc nvrtc;
  ap_error ignored;
  ap_status status = ap_nvrtc_load(&ignored, &nvrtc);
  (void)status;
}

static void write_name(int version, char *name, size_t size) {
  int major_unit = version < 10000 ? 1000 : 10000; /* the code gained a digit in 9.0 */
  snprintf(name, size, "cuDNN %d.%d.%d", version / major_unit, version % major_unit / 100,
           version % 100);
}

ap_status ap_cudnn_load(ap_error *err, ap_cudnn *out_cudnn) {
  static const ap_symbol symbols[] = {AP_CUDNN_FUNCTIONS(CUDNN_SYMBOL)};
  void *library;
  AP_TRY(open_cudnn(err, &library));
  __typeof__(cudnnGetVersion) *get_version = dlsym(library, "cudnnGetVersion");
  if (!get_version)
    return ap_fail(err, AP_UNAVAILABLE, "the cuDNN that was found does not tell its version");
  const char *path = ap_file_of((void *)get_version);
  preload_parts(path);
  preload_nvrtc();
  out_cudnn->version = (int)get_version();
  write_name(out_cudnn->version, out_cudnn->name, sizeof out_cudnn->name);
  if (out_cudnn->version < OLDEST_CUDNN) {
    char oldest[sizeof out_cudnn->name];
    write_name(OLDEST_CUDNN, oldest, sizeof oldest);
    return ap_fail(err, AP_UNAVAILABLE, "found %s in %s; %s or later is needed", out_cudnn->name,
                   path, oldest);
  }
  return ap_bind_symbols(library, "cuDNN", symbols, AP_COUNT(symbols), err, out_cudnn);
}

ap_status ap_cudnn_check(const ap_cudnn *cudnn, cudnnStatus_t result, const char *call,
                         ap_error *err) {
  if (result == CUDNN_STATUS_SUCCESS)
    return AP_OK;
  return ap_fail(err, AP_FAILED, "%s of %s failed with %s", call, cudnn->name,
                 cudnn->cudnnGetErrorString(result));
}
