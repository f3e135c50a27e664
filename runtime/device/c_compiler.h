/* The system's C compiler, run without a shell to turn one source file into a shared library. */
#ifndef AP_RUNTIME_DEVICE_C_COMPILER_H
#define AP_RUNTIME_DEVICE_C_COMPILER_H

#include "runtime/device/kernel_cache.h"

/* $AUTOPAR_CC, else cc, as a path. */
AP_NODISCARD ap_status ap_c_compiler_find(ap_error *err, ap_path *out_compiler);

/* Appends all that decides the code besides the source: compiler, flags and processor. */
void ap_c_compiler_describe(const ap_path *compiler, ap_text *text);

/* Works in a folder of its own inside `cache`. The caller releases `*out_library`. Thread-safe. */
AP_NODISCARD ap_status ap_c_compiler_build(const ap_path *compiler, const ap_kernel_cache *cache,
                                           const ap_text *source, bool optimize, ap_error *err,
                                           ap_text *out_library);

#endif
