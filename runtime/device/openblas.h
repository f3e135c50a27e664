/* The process's one OpenBLAS, which the caller may be using too. Its number of threads belongs to
 * the whole process, so we set it to one only while our own work runs. */
#ifndef AP_RUNTIME_DEVICE_OPENBLAS_H
#define AP_RUNTIME_DEVICE_OPENBLAS_H

#include <stdbool.h>

#include "base/error.h"

/* Gives a handle for dlsym(). Each success is matched by one ap_openblas_release(). Sets
 * environment variables for a moment, since OpenBLAS takes some settings no other way. */
AP_NODISCARD ap_status ap_openblas_retain(ap_error *err, void **out_library);
void ap_openblas_release(void);

/* Between these, a product runs on the thread that calls it. Sessions may overlap in that. */
void ap_openblas_pause_threads(void);
void ap_openblas_resume_threads(void);
/* Around each product too, for a build on OpenMP. Returns the number to restore. */
int ap_openblas_limit_own_threads(int threads);

/* Looks a function up, and says whether the library has it. */
bool ap_openblas_find(void *library, const char *name, void *out_function);

#endif
