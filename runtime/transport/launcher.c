/* Launchers differ only in the names of their variables. */
#include "runtime/transport/launcher.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/mesh.h"
#include "runtime/host/machine.h"
#include "runtime/io/file.h"
#include "runtime/transport/transport.h"

/* The others may be slow to start, and the failure should not wait long to be told. */
static const double withdrawal_seconds = 10;

enum { OWN, TORCHRUN, OPEN_MPI, MPICH, SLURM, BY_HAND, NUM_LAUNCHERS };

/* In order of precedence, as torchrun or mpirun may run inside an srun. `marker` is set by no
 * other. */
static const struct {
  const char *name, *marker, *rank, *world_size, *local_rank, *local_size;
} launchers[NUM_LAUNCHERS] = {
    [OWN] = {"the launcher", "AUTOPAR_RANK", "AUTOPAR_RANK", "AUTOPAR_WORLD_SIZE",
             "AUTOPAR_LOCAL_RANK", NULL},
    [TORCHRUN] = {"torchrun", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_RANK",
                  "LOCAL_WORLD_SIZE"},
    [OPEN_MPI] = {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                  "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    [MPICH] = {"mpirun", "MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID",
               "MPI_LOCALNRANKS"},
    /* A batch script has SLURM_PROCID and SLURM_NTASKS too, yet is no rank. */
    [SLURM] = {"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS",
               "SLURM_LOCALID", NULL},
    /* torch.distributed's variables, from another launcher. */
    [BY_HAND] = {"the launcher that set WORLD_SIZE", "MASTER_PORT", "RANK", "WORLD_SIZE",
                 "LOCAL_RANK", NULL},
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
  if (length >= room)
    return ap_fail(err, AP_INVALID, "AUTOPAR_RENDEZVOUS is too long for the name of a file");
  return AP_OK;
}

/* A process that is shown one GPU has been given it, as by srun --gpus-per-task=1. */
static void narrow_to_own_gpu(ap_launcher *launcher) {
  if (!strchr(variable("CUDA_VISIBLE_DEVICES", ","), ',')) {
    launcher->local_rank = 0;
    launcher->local_size = 1;
  }
}

ap_status ap_launcher_from(const ap_transport *t, ap_target target, ap_error *err,
                           ap_launcher *out_launcher) {
  if (t->rank < 0 || t->rank >= t->world_size || t->local_rank < 0 ||
      t->local_rank >= t->local_size || t->local_size > t->world_size)
    return ap_fail(err, AP_INVALID,
                   "the transport has rank %" PRId64 " of %" PRId64 ", and local rank %" PRId64
                   " of %" PRId64,
                   t->rank, t->world_size, t->local_rank, t->local_size);
  if (target == AP_TARGET_CPU ? !t->exchange : !t->share)
    return ap_fail(err, AP_INVALID, "the transport lacks %s, which this plan's target needs",
                   target == AP_TARGET_CPU ? "exchange()" : "share()");
  *out_launcher =
      (ap_launcher){t->name, t->rank, t->world_size, t->local_rank, t->local_size, .transport = t};
  narrow_to_own_gpu(out_launcher);
  return AP_OK;
}

ap_status ap_launcher_detect(ap_error *err, ap_launcher *out_launcher) {
  *out_launcher = (ap_launcher){0};
  int kind = 0;
  while (kind < NUM_LAUNCHERS && !variable(launchers[kind].marker, NULL))
    kind++;
  if (kind == NUM_LAUNCHERS ||
      (kind == BY_HAND && !(variable("RANK", NULL) && variable("WORLD_SIZE", NULL))))
    return AP_OK;

  ap_launcher found = {.name = launchers[kind].name,
                       .is_mpirun = kind == OPEN_MPI || kind == MPICH,
                       .is_torchrun = kind == TORCHRUN || kind == BY_HAND};
  AP_TRY(read_number(launchers[kind].world_size, 1, AP_MAX_RANKS, err, &found.world_size));
  /* One task is how srun opens a shell, or starts a process that has threads for ranks. */
  if ((kind == SLURM || found.is_torchrun) && found.world_size == 1)
    return AP_OK;
  AP_TRY(read_number(launchers[kind].rank, 0, found.world_size - 1, err, &found.rank));
  AP_TRY(read_number(launchers[kind].local_rank, 0, found.world_size - 1, err, &found.local_rank));
  found.local_size = found.local_rank + 1;
  if (launchers[kind].local_size)
    AP_TRY(read_number(launchers[kind].local_size, found.local_size, found.world_size, err,
                       &found.local_size));
  narrow_to_own_gpu(&found);
  AP_TRY(choose_rendezvous(kind, err, &found));
  *out_launcher = found;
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

static ap_status share_through_mpi(void *bytes, int size, double timeout_seconds, ap_error *err) {
  ap_status status = ap_mpi_share(bytes, size, timeout_seconds, err);
  if (status == AP_UNAVAILABLE)
    ap_error_prefix(err, "AUTOPAR_RENDEZVOUS names no new file that all ranks can reach");
  return status;
}

ap_status ap_launcher_share(const ap_launcher *launcher, void *bytes, int size,
                            double timeout_seconds, ap_error *err) {
  const char *path = launcher->rendezvous;
  if (launcher->transport) {
    ap_error_set(err, "the transport could not share NCCL's id");
    return launcher->transport->share(launcher->transport->context, bytes, size, timeout_seconds,
                                      err);
  }
  if (!*path && !launcher->is_mpirun)
    return ap_fail(err, AP_INVALID,
                   "under %s, AUTOPAR_RENDEZVOUS must name a new file that all ranks can reach",
                   launcher->name);
  if (!*path)
    return share_through_mpi(bytes, size, timeout_seconds, err);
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

void ap_launcher_withdraw(const ap_launcher *launcher, const ap_error *reason) {
  if (!launcher->is_mpirun || *launcher->rendezvous || launcher->world_size == 1)
    return;
  ap_error signed_reason = *reason;
  ap_error_prefix(&signed_reason, "rank %" PRId64, launcher->rank);
  ap_mpi_withdraw(&signed_reason, withdrawal_seconds);
}

ap_roll_entry ap_own_roll_entry(ap_terms terms) {
  return (ap_roll_entry){terms, ap_machine_identity(), ap_machine_affinity_identity(), getpid()};
}

ap_status ap_read_roll(const ap_roll_entry *all, int64_t count, int64_t rank, ap_error *err,
                       ap_neighbours *out_neighbours) {
  *out_neighbours = (ap_neighbours){0};
  for (int64_t i = 0; i < count; i++) {
    AP_TRY(ap_terms_check(&all[0].terms, &all[i].terms, i, err));
    bool is_near = all[i].machine == all[rank].machine;
    out_neighbours->on_machine += is_near;
    out_neighbours->on_cores += is_near && all[i].affinity == all[rank].affinity;
  }
  return AP_OK;
}

ap_status ap_terms_check(const ap_terms *first, const ap_terms *other, int64_t rank,
                         ap_error *err) {
  if (first->plan.low != other->plan.low || first->plan.high != other->plan.high)
    return ap_fail(err, AP_INVALID,
                   "rank %" PRId64
                   " has a different plan than rank 0; every process needs the same "
                   "program, under the same name, with the same flags and the same autopar",
                   rank);
  if (first->seed != other->seed)
    return ap_fail(err, AP_INVALID,
                   "rank %" PRId64 " has the seed %" PRId64 " and rank 0 the seed %" PRId64
                   "; every process needs the same",
                   rank, other->seed, first->seed);
  return AP_OK;
}
