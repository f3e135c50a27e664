#include "runtime/transport/mpi/library.h"

#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime/host/bell.h"
#include "runtime/host/machine.h"

/* Older ones may free the datatypes of a collective that is still in flight. */
enum { OLDEST_OPEN_MPI_MAJOR = 4, OLDEST_OPEN_MPI_MINOR = 1 };

/* MPICH's ABI is also that of Intel MPI, MVAPICH and Cray MPICH. */
static const struct {
  const char *soname;
  bool is_open_mpi;
} files[] = {{"libmpi.so.40", true},
             {"libmpi.so.12", false},
             {"libmpich.so.12", false},
             {"libmpi_cray.so.12", false}};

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
typedef struct pending_call {
  ap_mpi mpi;
  ap_mpi_blocking_call *call;
  int result;
  ap_bell done;
  max_align_t arguments[];
} pending_call;

static void *run_pending_call(void *argument) {
  pending_call *e = argument;
  e->result = e->call(&e->mpi, e->arguments);
  ap_bell_ring(&e->done);
  return NULL;
}

static ap_status call_on_thread(const ap_mpi *mpi, ap_mpi_blocking_call *call, void *arguments,
                                size_t size, double timeout_seconds, ap_error *err) {
  pending_call *e = calloc(1, sizeof *e + size);
  if (!e)
    return ap_out_of_memory(err);
  e->mpi = *mpi;
  e->call = call;
  memcpy(e->arguments, arguments, size);
  pthread_t thread;
  int error = pthread_create(&thread, NULL, run_pending_call, e);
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

/* Open MPI reaches the other ranks only through PMIx. MPICH has PMI as well. */
static bool launcher_suits(bool is_open_mpi) {
  if (getenv("OMPI_COMM_WORLD_RANK"))
    return is_open_mpi && getenv("PMIX_RANK");
  return getenv("PMIX_RANK") || (!is_open_mpi && getenv("PMI_RANK"));
}

static void *open_file(const char *path, int flags) {
  /* NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): users choose their MPI */
  return dlopen(path, RTLD_NOW | RTLD_GLOBAL | RTLD_NODELETE | flags);
}

/* One that the process has loaded already comes first, whatever the launcher. */
static void *find_loaded(void) {
  const char *named = getenv("AUTOPAR_MPI_LIBRARY");
  if (named && *named)
    return open_file(named, RTLD_NOLOAD);
  void *library = NULL;
  for (int i = 0; !library && i < AP_COUNT(files); i++)
    library = open_file(files[i].soname, RTLD_NOLOAD);
  return library;
}

/* Without a way to the others, MPI would abort the process, or make it a world of one. */
static ap_status refuse_launcher(ap_error *err) {
  return ap_fail(err, AP_UNAVAILABLE,
                 "MPI cannot reach the other ranks through this launcher; use the mpirun that "
                 "comes with the MPI library, or srun --mpi=pmix, or with MPICH srun --mpi=pmi2");
}

static ap_status open_library(ap_error *err, void **out_library) {
  const char *named = getenv("AUTOPAR_MPI_LIBRARY");
  *out_library = named && *named ? open_file(named, 0) : find_loaded();
  if (*out_library)
    return AP_OK;
  if (named && *named)
    return ap_fail(err, AP_UNAVAILABLE, "found no MPI at AUTOPAR_MPI_LIBRARY (%s)", dlerror());
  char cause[1024] = "";
  for (int i = 0; i < AP_COUNT(files); i++) {
    if (!launcher_suits(files[i].is_open_mpi))
      continue;
    *out_library = open_file(files[i].soname, 0);
    if (*out_library)
      return AP_OK;
    if (!*cause)
      snprintf(cause, sizeof cause, "%s", dlerror());
  }
  if (!*cause)
    return refuse_launcher(err);
  return ap_fail(err, AP_UNAVAILABLE,
                 "ranks that are processes need the library of the launcher's Open MPI or MPICH "
                 "(%s); add its folder to LD_LIBRARY_PATH, or set AUTOPAR_MPI_LIBRARY to its file",
                 cause);
}

static bool is_open_mpi(void *library) { return dlsym(library, "ompi_mpi_comm_world"); }

/* From the whole process, not from the library alone: a program that is linked with MPI holds the
 * live copies of the handles, and a profiler may wrap the functions. */
static ap_status bind_symbol(const char *name, ap_error *err, void *out_address) {
  void *address = dlsym(RTLD_DEFAULT, name);
  memcpy(out_address, &address, sizeof address);
  return address ? AP_OK : ap_fail(err, AP_UNAVAILABLE, "the MPI that was found lacks %s", name);
}

static ap_status bind_library(void *library, ap_error *err, ap_mpi *out_mpi) {
  bool is_open = is_open_mpi(library);
#define FUNCTION(name, ...) AP_TRY(bind_symbol(#name, err, &out_mpi->name));
#define ADDRESS(type, name, mpich)                                                                 \
  AP_TRY(bind_symbol("ompi_mpi_" #name, err, &out_mpi->mpi_##name));
#define NUMBER(type, name, mpich) out_mpi->mpi_##name = (type)(intptr_t)(mpich);
#define CONSTANT(type, name, open, mpich) NUMBER(type, name, is_open ? (open) : (mpich))
  AP_MPI_FUNCTIONS(FUNCTION)
  /* NOLINTBEGIN(performance-no-int-to-ptr): MPI's own definitions */
  AP_MPI_CONSTANTS(CONSTANT)
  if (is_open) {
    AP_MPI_HANDLES(ADDRESS)
  } else {
    AP_MPI_HANDLES(NUMBER)
  }
  /* NOLINTEND(performance-no-int-to-ptr) */
  return AP_OK;
}

static ap_status check_version(void *library, const ap_mpi *mpi, ap_error *err) {
  char version[MPI_MAX_LIBRARY_VERSION_STRING] = "";
  int length;
  mpi->MPI_Get_library_version(version, &length);
  if (!is_open_mpi(library)) {
    /* A build for MPI 5's standard ABI has other handles again. */
    int (*get_abi)(int *, int *) = dlsym(library, "MPI_Abi_get_version");
    int major = -1, minor = -1;
    if (get_abi)
      get_abi(&major, &minor);
    if (major < 0 &&
        (strstr(version, "MPICH") || strstr(version, "MVAPICH") || strstr(version, "Intel(R) MPI")))
      return AP_OK;
    return ap_fail(err, AP_UNAVAILABLE,
                   "the MPI that was found (%.*s) has the ABI of neither Open MPI nor MPICH",
                   (int)strcspn(version, ",\n"), version);
  }
  char *end = version + strcspn(version, "0123456789");
  long major = strtol(end, &end, 10), minor = *end == '.' ? strtol(end + 1, NULL, 10) : 0;
  if (major < OLDEST_OPEN_MPI_MAJOR ||
      (major == OLDEST_OPEN_MPI_MAJOR && minor < OLDEST_OPEN_MPI_MINOR))
    return ap_fail(err, AP_UNAVAILABLE, "found Open MPI %ld.%ld; %d.%d or later is needed", major,
                   minor, OLDEST_OPEN_MPI_MAJOR, OLDEST_OPEN_MPI_MINOR);
  return AP_OK;
}

static ap_status load(void *library, ap_error *err, ap_mpi *out_mpi) {
  AP_TRY(bind_library(library, err, out_mpi));
  return check_version(library, out_mpi, err);
}

static bool is_true(int (*query)(int *)) {
  int flag = 0;
  return query(&flag) == MPI_SUCCESS && flag;
}

bool ap_mpi_find_running(ap_mpi *out_mpi) {
  ap_error ignored;
  void *library = is_stuck ? NULL : find_loaded();
  return library && load(library, &ignored, out_mpi) == AP_OK &&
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
  if (dladdr(files, &self))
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
  void *library;
  AP_TRY(open_library(err, &library));
  AP_TRY(load(library, err, out_mpi));
  if (is_stuck || is_true(out_mpi->MPI_Finalized))
    return ap_fail(err, AP_UNAVAILABLE, "MPI has %s in this process, and cannot start again",
                   is_stuck ? "timed out" : "ended");
  if (!launcher_suits(is_open_mpi(library)))
    return refuse_launcher(err);
  int level = 0;
  ap_status status = call_on_thread(out_mpi, initialize, &level, sizeof level,
                                    timeout_seconds + start_allowance_seconds, err);
  if (status != AP_OK) {
    ap_error_prefix(err, "starting MPI, which waits for all ranks");
    return status;
  }
  return arrange_ending(err);
}
