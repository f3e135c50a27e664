/* Launchers differ only in the names of their variables. */
#include "runtime/transport/launcher.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/mesh.h"
#include "runtime/host/machine.h"
#include "runtime/io/file.h"

enum { OWN, OPEN_MPI, MPICH, SLURM, NUM_LAUNCHERS };

/* In order of precedence, as mpirun may run inside an srun. `marker` is set by no other. */
static const struct {
  const char *name, *marker, *rank, *world_size, *local_rank, *local_size;
} launchers[NUM_LAUNCHERS] = {
    [OWN] = {"the launcher", "AUTOPAR_RANK", "AUTOPAR_RANK", "AUTOPAR_WORLD_SIZE",
             "AUTOPAR_LOCAL_RANK", NULL},
    [OPEN_MPI] = {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                  "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    [MPICH] = {"mpirun", "MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID",
               "MPI_LOCALNRANKS"},
    /* A batch script has SLURM_PROCID and SLURM_NTASKS too, yet is no rank. */
    [SLURM] = {"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS",
               "SLURM_LOCALID", NULL},
};

static const char *variable(const char *name, const char *otherwise) {
  const char *value = getenv(name);
  return value && *value ? value : otherwise;
}

static ap_status read_number(const char *name, int64_t least, int64_t most, ap_error *err,
                             int64_t *out_number) {
  const char *value = variable(name, "");
  char *end;
  *out_number = strtoll(value, &end, 10);
  if (end == value || *end || *out_number < least || *out_number > most)
    return ap_fail(err, AP_INVALID, "%s must be a number from %" PRId64 " to %" PRId64 ", not '%s'",
                   name, least, most, value);
  return AP_OK;
}

static ap_status choose_rendezvous(int kind, ap_error *err, ap_launcher *launcher) {
  const char *path = variable("AUTOPAR_RENDEZVOUS", NULL);
  int length = 0, room = (int)sizeof launcher->rendezvous;
  if (path)
    length = snprintf(launcher->rendezvous, (size_t)room, "%s", path);
  else if (kind == SLURM)
    length = snprintf(launcher->rendezvous, (size_t)room, ".autopar-rendezvous-%s.%s.%s",
                      variable("SLURM_JOB_ID", "0"), variable("SLURM_RESTART_COUNT", "0"),
                      variable("SLURM_STEP_ID", "0"));
  if (length >= room || (length == 0 && kind != OPEN_MPI && launcher->world_size > 1))
    return ap_fail(err, AP_INVALID,
                   "under %s, AUTOPAR_RENDEZVOUS must name a new file that all ranks can reach",
                   launcher->name);
  return AP_OK;
}

ap_status ap_launcher_detect(ap_error *err, ap_launcher *out_launcher) {
  *out_launcher = (ap_launcher){0};
  int kind = 0;
  while (kind < NUM_LAUNCHERS && !variable(launchers[kind].marker, NULL))
    kind++;
  if (kind == NUM_LAUNCHERS)
    return AP_OK;

  ap_launcher found = {.name = launchers[kind].name};
  AP_TRY(read_number(launchers[kind].world_size, 1, AP_MAX_RANKS, err, &found.world_size));
  /* One task is how srun opens a shell, or starts a process that has threads for ranks. */
  if (kind == SLURM && found.world_size == 1)
    return AP_OK;
  AP_TRY(read_number(launchers[kind].rank, 0, found.world_size - 1, err, &found.rank));
  AP_TRY(read_number(launchers[kind].local_rank, 0, found.world_size - 1, err, &found.local_rank));
  found.local_size = found.local_rank + 1;
  if (launchers[kind].local_size)
    AP_TRY(read_number(launchers[kind].local_size, found.local_size, found.world_size, err,
                       &found.local_size));
  /* A process that is shown one GPU has been given it, as by srun --gpus-per-task=1. */
  if (!strchr(variable("CUDA_VISIBLE_DEVICES", ","), ',')) {
    found.local_rank = 0;
    found.local_size = 1;
  }
  AP_TRY(choose_rendezvous(kind, err, &found));
  *out_launcher = found;
  return AP_OK;
}

/* Open MPI's handles are the addresses of its variables, so none of its headers is needed. An
 * embedder's own MPI is left running. */
static ap_status share_through_open_mpi(void *bytes, int size, ap_error *err) {
  void *library = dlopen("libmpi.so.40", RTLD_NOW | RTLD_GLOBAL | RTLD_NODELETE);
  if (!library)
    return ap_fail(err, AP_UNAVAILABLE,
                   "found no Open MPI library (%s); instead, set AUTOPAR_RENDEZVOUS to a new file "
                   "that all ranks can reach",
                   dlerror());
  int (*init)(int *, char ***) = dlsym(library, "MPI_Init");
  int (*initialized)(int *) = dlsym(library, "MPI_Initialized");
  int (*finalized)(int *) = dlsym(library, "MPI_Finalized");
  int (*broadcast)(void *, int, void *, int, void *) = dlsym(library, "MPI_Bcast");
  int (*finalize)(void) = dlsym(library, "MPI_Finalize");
  /* A program that is linked with MPI holds the live copies of these itself. */
  void *world = dlsym(RTLD_DEFAULT, "ompi_mpi_comm_world");
  void *byte = dlsym(RTLD_DEFAULT, "ompi_mpi_byte");
  int was_running = 0, has_ended = 0;
  if (!init || !initialized || !finalized || !broadcast || !finalize || !world || !byte ||
      initialized(&was_running) != 0 || finalized(&has_ended) != 0 || has_ended)
    return ap_fail(err, AP_UNAVAILABLE,
                   "MPI is not Open MPI, or has ended in this process; instead, set "
                   "AUTOPAR_RENDEZVOUS to a new file that all ranks can reach");
  if ((!was_running && init(NULL, NULL) != 0) || broadcast(bytes, size, byte, 0, world) != 0 ||
      (!was_running && finalize() != 0))
    return ap_fail(err, AP_FAILED, "MPI failed to reach the other ranks");
  return AP_OK;
}

static ap_status await_file(const char *path, void *bytes, int size, double timeout_seconds,
                            ap_error *err) {
  for (double began = ap_seconds_now(); access(path, F_OK) != 0;) {
    if (ap_seconds_now() - began > timeout_seconds)
      return ap_fail(err, AP_FAILED,
                     "timed out after %g s of waiting for rank 0 to write %s; AUTOPAR_RENDEZVOUS "
                     "can name a file in a folder that all ranks share",
                     timeout_seconds, path);
    nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
  }
  ap_text text = {0};
  AP_TRY(ap_file_read(path, size, err, &text));
  bool is_whole = text.length == (size_t)size;
  memcpy(bytes, text.data, text.length);
  ap_text_release(&text);
  return is_whole ? AP_OK : ap_fail(err, AP_INVALID, "%s was not written by rank 0", path);
}

ap_status ap_launcher_share(const ap_launcher *launcher, void *bytes, int size,
                            double timeout_seconds, ap_error *err) {
  const char *path = launcher->rendezvous;
  if (!*path)
    return share_through_open_mpi(bytes, size, err);
  if (launcher->rank > 0)
    return await_file(path, bytes, size, timeout_seconds, err);
  if (access(path, F_OK) == 0)
    return ap_fail(err, AP_INVALID,
                   "the rendezvous file %s exists already, so other ranks may have read an old "
                   "one; remove it, or name a new one",
                   path);
  return ap_file_write(path, bytes, (size_t)size, err);
}

void ap_launcher_end_share(const ap_launcher *launcher) {
  if (launcher->rank == 0 && *launcher->rendezvous)
    unlink(launcher->rendezvous);
}
