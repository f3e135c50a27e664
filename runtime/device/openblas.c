#include "runtime/device/openblas.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "runtime/host/machine.h"

static const char file_name[] = "libopenblas.so.0";
static const char core_name[] = "OPENBLAS_CORETYPE";

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
  void *library;
  int (*get_threads)(void);
  void (*set_threads)(int);
  /* Only of a build on OpenMP, which follows each thread's own limit. Once it has been given a
   * number itself, it hangs inside its caller's parallel regions, such as PyTorch's attention. */
  int (*get_own_threads)(void);
  void (*set_own_threads)(int);
  bool was_loaded_here; /* and so without its threads */
  int num_users, num_pauses;
  int paused_threads; /* 0 unless there is a number to restore */
} shared;

bool ap_openblas_find(void *library, const char *name, void *out_function) {
  void *symbol = dlsym(library, name);
  memcpy(out_function, &symbol, sizeof symbol);
  return symbol;
}

/* OpenBLAS reads its settings from the environment, and only while it is loaded. */
static void *load_with(const char *core) {
  static const char threads_name[] = "OPENBLAS_NUM_THREADS";
  const char *value = getenv(threads_name);
  char *saved = value ? strdup(value) : NULL;
  setenv(threads_name, "1", 1);
  if (core)
    setenv(core_name, core, 1);
  void *library = dlopen(file_name, RTLD_NOW | RTLD_LOCAL);
  if (core)
    unsetenv(core_name);
  if (saved)
    setenv(threads_name, saved, 1);
  else
    unsetenv(threads_name);
  free(saved);
  return library;
}

/* NULL if OpenBLAS's own choice suits the processor. */
static const char *better_core(const char *chosen) {
#if defined(__x86_64__)
  static const char *const old_cores[] = {"Katmai",  "Prescott",    "Core2",    "Atom",
                                          "Nehalem", "Sandybridge", "Barcelona"};
  bool is_old = false;
  for (int i = 0; i < AP_COUNT(old_cores); i++)
    is_old |= strcmp(chosen, old_cores[i]) == 0;
  if ((is_old || strcmp(chosen, "Zen") == 0) && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
    return "SkylakeX";
  if (is_old && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return "Haswell";
#endif
  (void)chosen;
  return NULL;
}

/* OpenBLAS goes by model number, and runs its oldest kernels on a processor newer than itself. */
static void *load_without_threads(void) {
  void *library = load_with(NULL);
  const char *(*chosen)(void);
  const char *core =
      library && !getenv(core_name) && ap_openblas_find(library, "openblas_get_corename", &chosen)
          ? better_core(chosen())
          : NULL;
  if (!core)
    return library;
  dlclose(library);
  return load_with(core);
}

/* The threads that held these are not in the child. */
static void reset_in_child(void) {
  lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  shared.num_pauses = 0;
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, reset_in_child); }

static void find_openmp(void *library) {
  enum { ON_OPENMP = 2 };
  int (*threading)(void);
  if (!ap_openblas_find(library, "openblas_get_parallel", &threading) || threading() != ON_OPENMP ||
      !ap_openblas_find(library, "omp_get_max_threads", &shared.get_own_threads) ||
      !ap_openblas_find(library, "omp_set_num_threads", &shared.set_own_threads))
    shared.set_own_threads = NULL;
}

static ap_status load(ap_error *err) {
  void *library = dlopen(file_name, RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
  shared.was_loaded_here = !library;
  if (!library)
    library = load_without_threads();
  if (!library || !ap_openblas_find(library, "openblas_get_num_threads", &shared.get_threads) ||
      !ap_openblas_find(library, "openblas_set_num_threads", &shared.set_threads) ||
      !dlsym(library, "cblas_sgemm")) {
    ap_error_set(err, "matrix products on the CPU need OpenBLAS (on Debian, libopenblas0): %s",
                 dlerror());
    if (library)
      dlclose(library);
    return AP_UNAVAILABLE;
  }
  find_openmp(library);
  shared.library = library;
  return AP_OK;
}

/* What OpenBLAS takes when it is loaded. */
static int default_threads(void) {
  static const char *const names[] = {"OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS",
                                      "OMP_NUM_THREADS"};
  for (int i = 0; i < AP_COUNT(names); i++) {
    const char *value = getenv(names[i]);
    long threads = value ? strtol(value, NULL, 10) : 0;
    if (threads > 0)
      return (int)ap_min(threads, ap_machine_cores());
  }
  return (int)ap_machine_cores();
}

/* If the library stays, the caller has loaded it since we did, and has found it without threads. */
static void unload(void) {
  dlclose(shared.library);
  void *kept =
      shared.was_loaded_here ? dlopen(file_name, RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD) : NULL;
  if (!kept)
    return;
  if (!shared.set_own_threads && shared.get_threads() == 1)
    shared.set_threads(default_threads());
  dlclose(kept);
}

ap_status ap_openblas_retain(ap_error *err, void **out_library) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_forks);
  pthread_mutex_lock(&lock);
  ap_status status = shared.num_users > 0 ? AP_OK : load(err);
  shared.num_users += status == AP_OK;
  *out_library = shared.library;
  pthread_mutex_unlock(&lock);
  return status;
}

void ap_openblas_release(void) {
  pthread_mutex_lock(&lock);
  if (--shared.num_users == 0)
    unload();
  pthread_mutex_unlock(&lock);
}

void ap_openblas_pause_threads(void) {
  pthread_mutex_lock(&lock);
  shared.num_pauses++;
  if (!shared.set_own_threads && shared.get_threads() > 1) {
    shared.paused_threads = shared.get_threads();
    shared.set_threads(1);
  }
  pthread_mutex_unlock(&lock);
}

int ap_openblas_limit_own_threads(int threads) {
  int before = shared.set_own_threads ? shared.get_own_threads() : threads;
  if (before != threads)
    shared.set_own_threads(threads);
  return before;
}

void ap_openblas_resume_threads(void) {
  pthread_mutex_lock(&lock);
  if (--shared.num_pauses == 0 && shared.paused_threads > 0) {
    shared.set_threads(shared.paused_threads);
    shared.paused_threads = 0;
  }
  pthread_mutex_unlock(&lock);
}
