#include "runtime/device/onednn.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>

/* Loaded once, and kept: OpenMP's runtime cannot be unloaded. */
static struct {
  void *library;
  int (*get_threads)(void);
  void (*set_threads)(int);
  ap_error failure;
} onednn;

/* As the loader binds oneDNN's own calls: an OpenMP that the process has made global comes first,
 * as PyTorch's does. */
static void *find_openmp(const char *name) {
  void *function = dlsym(RTLD_DEFAULT, name);
  return function ? function : dlsym(onednn.library, name);
}

static void load(void) {
  /* Under OMP_PROC_BIND, OpenMP pins the thread that loads it, and so all that it starts. */
  cpu_set_t cores;
  bool has_cores = sched_getaffinity(0, sizeof cores, &cores) == 0;
  onednn.library = dlopen("libdnnl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (!onednn.library) {
    ap_error_set(&onednn.failure, "the CPU needs oneDNN 2 (on Debian, libdnnl2): %s", dlerror());
    return;
  }
  if (has_cores)
    sched_setaffinity(0, sizeof cores, &cores);
  *(void **)&onednn.get_threads = find_openmp("omp_get_max_threads");
  *(void **)&onednn.set_threads = find_openmp("omp_set_num_threads");
}

ap_status ap_onednn_load(ap_error *err) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load);
  if (!onednn.library)
    return ap_fail(err, AP_UNAVAILABLE, "%s", onednn.failure.message);
  if (!onednn.get_threads || !onednn.set_threads)
    return ap_fail(err, AP_UNAVAILABLE, "the CPU needs a oneDNN that is built on OpenMP");
  return AP_OK;
}

void *ap_onednn_find(const char *name) { return dlsym(onednn.library, name); }

ap_onednn_caller ap_onednn_enter(void) {
  ap_onednn_caller caller = {.threads = onednn.get_threads()};
  onednn.set_threads(1);
  /* Before 3.11.2, some products move the stack pointer into a heap buffer, so a handler's frame
   * overwrites the heap. Faults cannot wait. */
  sigset_t waiting;
  sigfillset(&waiting);
  sigdelset(&waiting, SIGSEGV);
  sigdelset(&waiting, SIGBUS);
  sigdelset(&waiting, SIGFPE);
  sigdelset(&waiting, SIGILL);
  pthread_sigmask(SIG_BLOCK, &waiting, &caller.blocked);
  return caller;
}

void ap_onednn_leave(const ap_onednn_caller *caller) {
  onednn.set_threads(caller->threads);
  pthread_sigmask(SIG_SETMASK, &caller->blocked, NULL);
}
