#include "runtime/transport/mpi/library.h"

#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime/host/bell.h"
#include "runtime/host/machine.h"

#if !defined(OPEN_MPI) || MPI_VERSION < 3
#error "the MPI transport needs the header of Open MPI 3 or later"
#endif

static const char soname[] = "libmpi.so.40";
/* Starting takes seconds on a large job even when no rank is late. */
static const double start_allowance_seconds = 10;
static const double farewell_seconds = 5;

/* The runtime's only global state. It describes MPI, of which a process has one. */
static atomic_bool has_silent_rank, is_stuck;

void ap_mpi_note_silent_rank(void) { has_silent_rank = true; }

ap_status ap_mpi_check(const ap_mpi *mpi, int result, ap_error *err) {
  if (result == MPI_SUCCESS)
    return AP_OK;
  char cause[MPI_MAX_ERROR_STRING] = "";
  int length;
  mpi->MPI_Error_string(result, cause, &length);
  return ap_fail(err, AP_FAILED, "MPI failed: %s", cause);
}

/* Owned by its thread for good if the call does not return in time. */
typedef struct errand {
  ap_mpi mpi;
  ap_mpi_blocking_call *call;
  int result;
  ap_bell done;
  max_align_t arguments[];
} errand;

static void *run_errand(void *argument) {
  errand *e = argument;
  e->result = e->call(&e->mpi, e->arguments);
  ap_bell_ring(&e->done);
  return NULL;
}

static ap_status call_on_thread(const ap_mpi *mpi, ap_mpi_blocking_call *call, void *arguments,
                                size_t size, double timeout_seconds, ap_error *err) {
  errand *e = calloc(1, sizeof *e + size);
  if (!e)
    return ap_out_of_memory(err);
  e->mpi = *mpi;
  e->call = call;
  memcpy(e->arguments, arguments, size);
  pthread_t thread;
  int error = pthread_create(&thread, NULL, run_errand, e);
  if (error) {
    free(e);
    return ap_fail(err, AP_UNAVAILABLE, "cannot start a thread: %s", strerror(error));
  }
  if (!ap_bell_wait(&e->done, 0, false, ap_seconds_now() + timeout_seconds)) {
    is_stuck = true;
    pthread_detach(thread);
    return ap_fail(err, AP_FAILED, "timed out after %g s", timeout_seconds);
  }
  pthread_join(thread, NULL);
  memcpy(arguments, e->arguments, size);
  int result = e->result;
  free(e);
  return ap_mpi_check(mpi, result, err);
}

ap_status ap_mpi_call_within(const ap_mpi *mpi, ap_mpi_blocking_call *call, void *arguments,
                             size_t size, double timeout_seconds, ap_error *err) {
  int level = MPI_THREAD_SINGLE;
  mpi->MPI_Query_thread(&level);
  return level >= MPI_THREAD_SERIALIZED
             ? call_on_thread(mpi, call, arguments, size, timeout_seconds, err)
             : ap_mpi_check(mpi, call(mpi, arguments), err);
}

/* Symbols come from the whole process, not from the library alone: a program that is linked with
 * MPI holds the live copies of the handles, and a profiler may wrap the functions. */
static ap_status load(int flags, ap_error *err, ap_mpi *out_mpi) {
#define FUNCTION(name) {#name, offsetof(ap_mpi, name)},
#define HANDLE(type, name) {"ompi_mpi_" #name, offsetof(ap_mpi, mpi_##name)},
  static const struct {
    const char *name;
    size_t offset;
  } symbols[] = {AP_MPI_FUNCTIONS(FUNCTION) AP_MPI_HANDLES(HANDLE)};
  if (!dlopen(soname, RTLD_NOW | RTLD_GLOBAL | RTLD_NODELETE | flags))
    return ap_fail(err, AP_UNAVAILABLE,
                   "ranks that are processes need Open MPI (on Debian, openmpi-bin): %s",
                   dlerror());
  for (int i = 0; i < AP_COUNT(symbols); i++) {
    void *address = dlsym(RTLD_DEFAULT, symbols[i].name);
    if (!address)
      return ap_fail(err, AP_UNAVAILABLE, "%s is not Open MPI 3 or later: it lacks %s", soname,
                     symbols[i].name);
    memcpy((char *)out_mpi + symbols[i].offset, &address, sizeof address);
  }
  return AP_OK;
}

static bool is_true(int (*query)(int *)) {
  int flag = 0;
  return query(&flag) == MPI_SUCCESS && flag;
}

bool ap_mpi_find_running(ap_mpi *out_mpi) {
  ap_error ignored;
  return !is_stuck && load(RTLD_NOLOAD, &ignored, out_mpi) == AP_OK &&
         is_true(out_mpi->MPI_Initialized) && !is_true(out_mpi->MPI_Finalized);
}

static int initialize(const ap_mpi *mpi, void *level) {
  return mpi->MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, level);
}

static int finalize(const ap_mpi *mpi, void *unused) {
  (void)unused;
  return mpi->MPI_Finalize();
}

/* Ending MPI waits for every process. One that has failed leaves without it, which tells the
 * launcher to end the rest. A forked child is no rank. */
static void end_with_process(int exit_status, void *starter) {
  bool is_rank = *(pid_t *)starter == getpid();
  free(starter);
  ap_mpi mpi;
  ap_error ignored;
  if (exit_status == 0 && is_rank && ap_mpi_find_running(&mpi))
    call_on_thread(&mpi, finalize, &exit_status, 0, has_silent_rank ? farewell_seconds : INFINITY,
                   &ignored);
}

static ap_status arrange_ending(ap_error *err) {
  /* The handler must outlive a dlclose() of the library that holds it. */
  Dl_info self;
  if (dladdr(soname, &self))
    dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
  pid_t *starter = malloc(sizeof *starter);
  if (starter)
    *starter = getpid();
  if (starter && on_exit(end_with_process, starter) == 0)
    return AP_OK;
  free(starter);
  return ap_out_of_memory(err);
}

ap_status ap_mpi_start(double timeout_seconds, ap_error *err, ap_mpi *out_mpi) {
  if (ap_mpi_find_running(out_mpi))
    return AP_OK;
  AP_TRY(load(0, err, out_mpi));
  if (is_stuck || is_true(out_mpi->MPI_Finalized))
    return ap_fail(err, AP_UNAVAILABLE, "MPI has %s in this process, and cannot start again",
                   is_stuck ? "timed out" : "ended");
  /* Without PMIx, Open MPI would abort the process, or make it a world of one. */
  if (!getenv("PMIX_RANK"))
    return ap_fail(err, AP_UNAVAILABLE,
                   "Open MPI cannot reach the other ranks through this launcher; use Open MPI's "
                   "mpirun, or srun --mpi=pmix");
  int level = 0;
  ap_status status = call_on_thread(out_mpi, initialize, &level, sizeof level,
                                    timeout_seconds + start_allowance_seconds, err);
  if (status != AP_OK) {
    ap_error_prefix(err, "starting MPI, which waits for all ranks");
    return status;
  }
  return arrange_ending(err);
}
