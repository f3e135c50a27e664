/* Finds NVIDIA's libraries: among those that the process has loaded, then in the Python packages
 * beside ours, then where the system's loader does, and last in the toolkit's folder. */
#include "runtime/cuda/libraries.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <link.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if CUDA_VERSION < 12000
#error "the CUDA back end needs the headers of CUDA 12 or later"
#endif

enum {
  TOOLKIT_MAJOR = CUDA_VERSION / 1000,
  /* The first that aborts several communicators at once, which one at a time can deadlock. */
  OLDEST_NCCL = NCCL_VERSION(2, 22, 0),
  FIRST_NCCL_WITH_ALL_TO_ALL = NCCL_VERSION(2, 28, 3),
};

#define DRIVER_SYMBOL(name) {AP_QUOTED(name), offsetof(ap_driver, name)},
#define NVRTC_SYMBOL(name) {AP_QUOTED(name), offsetof(ap_nvrtc, name)},
#define NCCL_SYMBOL(name) {AP_QUOTED(name), offsetof(ap_nccl, name)},

static void *open_file(const char *path) {
  /* NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): users choose their toolkit */
  return dlopen(path, RTLD_LAZY | RTLD_NODELETE);
}

static void *open_in_toolkit(const char *soname) {
  const char *roots[] = {getenv("CUDA_HOME"), getenv("CUDA_PATH"), "/usr/local/cuda"};
  const char *folders[] = {"lib64", "lib"};
  for (int i = 0; i < AP_COUNT(roots); i++) {
    for (int j = 0; roots[i] && *roots[i] && j < AP_COUNT(folders); j++) {
      char path[PATH_MAX];
      int length = snprintf(path, sizeof path, "%s/%s/%s", roots[i], folders[j], soname);
      void *library = length < (int)sizeof path ? open_file(path) : NULL;
      if (library)
        return library;
    }
  }
  return NULL;
}

/* The file that holds this code: a shared library, or else the program. */
static bool find_own_file(char out_path[PATH_MAX]) {
  static const char anchor;
  Dl_info info;
  struct link_map *map;
  return dladdr1(&anchor, &info, (void **)&map, RTLD_DL_LINKMAP) &&
         realpath(*map->l_name ? map->l_name : "/proc/self/exe", out_path);
}

/* PyTorch's wheels have NVIDIA's libraries in site-packages/nvidia/NAME/lib. Our own wheel has its
 * commands one folder below site-packages, and its libraries two. */
static void *open_in_python_packages(const char *soname) {
  char own[PATH_MAX], pattern[2 * PATH_MAX + 128];
  if (!find_own_file(own))
    return NULL;
  size_t length = 0;
  for (const char *c = own, *end = strrchr(own, '/'); c < end; c++) {
    if (strchr("\\*?[", *c))
      pattern[length++] = '\\';
    pattern[length++] = *c;
  }
  snprintf(pattern + length, sizeof pattern - length, "/{..,../..}/nvidia/*/lib/%s", soname);
  glob_t found = {0};
  void *library = NULL;
  if (glob(pattern, GLOB_BRACE, NULL, &found) == 0)
    for (size_t i = 0; !library && i < found.gl_pathc; i++)
      library = open_file(found.gl_pathv[i]);
  globfree(&found);
  return library;
}

ap_status ap_open_library(const char *what, const char *stem, int version, const char *advice,
                          ap_error *err, void **out_library) {
  /* PyTorch comes for CUDA 12 and for 13, and 13 keeps all that we call of NVRTC and cuBLASLt. */
  int newest = version == 12 ? 13 : version;
  char soname[64], cause[1024] = "";
  for (int each = version; each <= newest; each++) {
    snprintf(soname, sizeof soname, "%s.so.%d", stem, each);
    *out_library = dlopen(soname, RTLD_LAZY | RTLD_NODELETE | RTLD_NOLOAD);
    if (!*out_library)
      *out_library = open_in_python_packages(soname);
    if (*out_library)
      return AP_OK;
  }
  for (int each = version; each <= newest; each++) {
    snprintf(soname, sizeof soname, "%s.so.%d", stem, each);
    *out_library = open_file(soname);
    if (*out_library)
      return AP_OK;
    if (each == version)
      snprintf(cause, sizeof cause, "%s", dlerror());
    *out_library = open_in_toolkit(soname);
    if (*out_library)
      return AP_OK;
  }
  return ap_fail(err, AP_UNAVAILABLE, "found no %s (%s); %s", what, cause, advice);
}

ap_status ap_bind_symbols(void *library, const char *what, const ap_symbol *symbols, int count,
                          ap_error *err, void *out_table) {
  for (int i = 0; i < count; i++) {
    void *function = dlsym(library, symbols[i].name);
    if (!function)
      return ap_fail(err, AP_UNAVAILABLE, "the %s that was found is too old: it lacks %s", what,
                     symbols[i].name);
    memcpy((char *)out_table + symbols[i].offset, &function, sizeof function);
  }
  return AP_OK;
}

const char *ap_file_of(void *function) {
  Dl_info info;
  return dladdr(function, &info) && info.dli_fname ? info.dli_fname : "an unknown file";
}

ap_status ap_driver_check(const ap_driver *driver, CUresult result, const char *call,
                          ap_error *err) {
  if (result == CUDA_SUCCESS)
    return AP_OK;
  const char *cause = NULL;
  if (driver->cuGetErrorString(result, &cause) != CUDA_SUCCESS || !cause)
    cause = "an unknown error";
  return ap_fail(err, result == CUDA_ERROR_OUT_OF_MEMORY ? AP_NO_MEMORY : AP_FAILED,
                 "%s failed: %s (CUDA error %d)", call, cause, (int)result);
}

ap_status ap_driver_load(ap_error *err, ap_driver *out_driver) {
  static const ap_symbol symbols[] = {AP_DRIVER_FUNCTIONS(DRIVER_SYMBOL)};
  void *library;
  AP_TRY(ap_open_library("NVIDIA driver", "libcuda", 1,
                         "the cuda target needs one, and a GPU; the cpu target needs neither", err,
                         &library));
  AP_TRY(ap_bind_symbols(library, "NVIDIA driver", symbols, AP_COUNT(symbols), err, out_driver));
  int version = 0;
  if (AP_DRIVER_CALL(out_driver, err, cuDriverGetVersion, &version) != AP_OK)
    return AP_UNAVAILABLE;
  if (version / 1000 < TOOLKIT_MAJOR)
    return ap_fail(err, AP_UNAVAILABLE,
                   "found an NVIDIA driver for CUDA %d.%d; this build needs CUDA %d.0 or later",
                   version / 1000, version % 1000 / 10, TOOLKIT_MAJOR);
  return AP_OK;
}

/* NVRTC loads this library by its bare name, which fails in a folder unknown to the loader unless
 * it is loaded already. If it is not beside NVRTC, the first compilation says so. */
static void preload_builtins(const ap_nvrtc *nvrtc) {
  const char *slash = strrchr(nvrtc->path, '/');
  char path[PATH_MAX];
  if (slash &&
      snprintf(path, sizeof path, "%.*s/libnvrtc-builtins.so.%d.%d", (int)(slash - nvrtc->path),
               nvrtc->path, nvrtc->major, nvrtc->minor) < (int)sizeof path)
    open_file(path);
}

ap_status ap_nvrtc_load(ap_error *err, ap_nvrtc *out_nvrtc) {
  static const ap_symbol symbols[] = {AP_NVRTC_FUNCTIONS(NVRTC_SYMBOL)};
  void *library;
  AP_TRY(ap_open_library("NVRTC", "libnvrtc", TOOLKIT_MAJOR,
                         "set CUDA_HOME to the CUDA toolkit, or run a plan compiled with --arch",
                         err, &library));
  AP_TRY(ap_bind_symbols(library, "NVRTC", symbols, AP_COUNT(symbols), err, out_nvrtc));
  out_nvrtc->path = ap_file_of((void *)out_nvrtc->nvrtcVersion);
  if (out_nvrtc->nvrtcVersion(&out_nvrtc->major, &out_nvrtc->minor) != NVRTC_SUCCESS)
    return ap_fail(err, AP_UNAVAILABLE, "%s does not tell its version", out_nvrtc->path);
  preload_builtins(out_nvrtc);
  return AP_OK;
}

ap_status ap_nccl_load(ap_error *err, ap_nccl *out_nccl) {
  static const ap_symbol symbols[] = {AP_NCCL_FUNCTIONS(NCCL_SYMBOL)};
  void *library;
  AP_TRY(ap_open_library("NCCL", "libnccl", NCCL_MAJOR,
                         "more than one GPU needs it; add its folder to LD_LIBRARY_PATH", err,
                         &library));
  /* First, so that an old library is refused by its version and not by a missing symbol. */
  __typeof__(ncclGetVersion) *get_version = dlsym(library, "ncclGetVersion");
  int version = 0;
  if (!get_version || get_version(&version) != ncclSuccess)
    return ap_fail(err, AP_UNAVAILABLE, "the NCCL that was found does not tell its version");
  if (version < OLDEST_NCCL) {
    int major_unit = version < 10000 ? 1000 : 10000; /* the code gained a digit in 2.9 */
    return ap_fail(err, AP_UNAVAILABLE, "found NCCL %d.%d.%d in %s; %d.%d or later is needed",
                   version / major_unit, version % major_unit / 100, version % 100,
                   ap_file_of((void *)get_version), OLDEST_NCCL / 10000, OLDEST_NCCL % 10000 / 100);
  }
  out_nccl->ncclAlltoAll =
      version >= FIRST_NCCL_WITH_ALL_TO_ALL ? dlsym(library, "ncclAlltoAll") : NULL;
  return ap_bind_symbols(library, "NCCL", symbols, AP_COUNT(symbols), err, out_nccl);
}
