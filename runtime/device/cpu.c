/* The CPU as a device. Every call finishes before it returns, so streams and events have nothing to
 * order. The machine's cores are divided among its ranks, whose workers share large calls. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/checked.h"
#include "runtime/device/cpu_blas.h"
#include "runtime/device/cpu_kernels.h"
#include "runtime/host/elements.h"
#include "runtime/host/machine.h"
#include "runtime/host/team.h"
#include "runtime/plan/query.h"

/* Less work than this is not worth waking a worker for. */
enum { ELEMENTS_A_WORKER = 1 << 15, PRODUCTS_A_WORKER = 1 << 20 };
enum { PAGE_BYTES = 4 << 10, HUGE_PAGE_BYTES = 2 << 20, LARGE_ARENA_BYTES = 32 << 20 };

typedef struct cpu_backend {
  ap_backend base;
  const ap_plan *plan;
  int64_t cores, workers, worker_bytes;
  ap_blas blas;
  ap_cpu_kernels kernels;
} cpu_backend;

typedef struct cpu_device {
  ap_device base;
  cpu_backend *backend;
  ap_team *team;
  char *mapping, *workspaces;
  size_t mapped_bytes;
} cpu_device;

static void close_device(ap_device *base) {
  cpu_device *device = (cpu_device *)base;
  ap_team_stop(device->team);
  if (device->mapping)
    munmap(device->mapping, device->mapped_bytes);
  free(device);
}

static ap_status move_bytes(ap_device *device, void *target, const void *source, int64_t bytes,
                            ap_error *err) {
  (void)device, (void)err;
  if (bytes > 0)
    memcpy(target, source, (size_t)bytes);
  return AP_OK;
}

static ap_status zero(ap_device *device, ap_stream stream, void *target, int64_t bytes,
                      ap_error *err) {
  (void)device, (void)stream, (void)err;
  memset(target, 0, (size_t)bytes);
  return AP_OK;
}

static void share_work(cpu_device *device, double shares, ap_team_task *task, void *context) {
  int64_t most = device->backend->workers;
  ap_team_run(device->team, shares < (double)most ? ap_max((int64_t)shares, 1) : most, task,
              context);
}

static void *workspace_of(const cpu_device *device, int64_t worker) {
  return device->workspaces + worker * device->backend->worker_bytes;
}

static void copy_share(void *context, int64_t worker, int64_t workers) {
  ap_copy part = *(const ap_copy *)context;
  if (workers > 1) {
    ap_range rows = ap_cut_range(part.extents[0], workers, worker);
    if (rows.extent == 0)
      return;
    int64_t start = rows.offset * ap_dtype_bytes(part.dtype);
    part.extents[0] = rows.extent;
    part.source = (const char *)part.source + start * part.source_strides[0];
    part.target = (char *)part.target + start * part.target_strides[0];
  }
  ap_host_copy(&part);
}

static ap_status copy(ap_device *device, ap_stream stream, const ap_copy *call, ap_error *err) {
  (void)stream, (void)err;
  double elements = 1;
  for (int dim = 0; dim < call->rank; dim++)
    elements *= (double)call->extents[dim];
  share_work((cpu_device *)device, elements / ELEMENTS_A_WORKER, copy_share, (void *)call);
  return AP_OK;
}

typedef struct gemm_work {
  cpu_device *device;
  const ap_gemm *call;
} gemm_work;

static void gemm_share(void *context, int64_t worker, int64_t workers) {
  const gemm_work *work = context;
  ap_blas_multiply(&work->device->backend->blas, work->call, worker, workers,
                   workspace_of(work->device, worker));
}

static ap_status gemm(ap_device *base, ap_stream stream, const ap_gemm *call, ap_error *err) {
  (void)stream;
  cpu_device *device = (cpu_device *)base;
  if (!device->backend->blas.sgemm)
    return ap_fail(err, AP_INVALID, "the device was opened for a plan that has no matmul");
  if (!ap_blas_accepts(call))
    return ap_fail(err, AP_INVALID, "a side of a matrix is over BLAS's limit of 2^31 - 1");
  double products = (double)call->m * (double)call->n * (double)call->k * (double)call->batch;
  share_work(device, products / PRODUCTS_A_WORKER, gemm_share, &(gemm_work){device, call});
  return AP_OK;
}

typedef struct kernel_work {
  cpu_device *device;
  ap_cpu_kernel *function;
  void *const *buffers;
  const int64_t *cuts;
} kernel_work;

static void kernel_share(void *context, int64_t worker, int64_t workers) {
  const kernel_work *work = context;
  work->function(work->buffers, work->cuts, (ap_control *)work->device->base.arena,
                 workspace_of(work->device, worker), worker, workers);
}

static ap_status launch(ap_device *base, ap_stream stream, int64_t kernel, int num_buffers,
                        void *const *buffers, int num_cuts, const int64_t *cuts, ap_error *err) {
  (void)stream, (void)num_buffers, (void)num_cuts, (void)err;
  cpu_device *device = (cpu_device *)base;
  const cpu_backend *backend = device->backend;
  kernel_work work = {device, backend->kernels.functions[kernel], buffers, cuts};
  share_work(device, (double)backend->plan->kernels[kernel].work / ELEMENTS_A_WORKER, kernel_share,
             &work);
  return AP_OK;
}

static ap_status skip_event(ap_device *device, ap_stream stream, int64_t event, ap_error *err) {
  (void)device, (void)stream, (void)event, (void)err;
  return AP_OK;
}

static ap_status poll_streams(ap_device *device, ap_error *err, bool *out_drained) {
  (void)device, (void)err;
  *out_drained = true;
  return AP_OK;
}

static const ap_device_table device_table = {.close = close_device,
                                             .write = move_bytes,
                                             .read = move_bytes,
                                             .zero = zero,
                                             .copy = copy,
                                             .gemm = gemm,
                                             .launch = launch,
                                             .record = skip_event,
                                             .wait = skip_event,
                                             .poll = poll_streams};

/* The arena starts on a huge page, and the workers' workspaces follow it. Touching the arena here
 * puts it near the rank's thread, and leaves no step to wait for the system's pages. */
static ap_status map_memory(cpu_device *device, int64_t arena_bytes, ap_error *err) {
  const cpu_backend *backend = device->backend;
  arena_bytes = ap_round_up(arena_bytes, PAGE_BYTES);
  device->mapped_bytes =
      (size_t)(HUGE_PAGE_BYTES + arena_bytes + backend->workers * backend->worker_bytes);
  char *mapping =
      mmap(NULL, device->mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED)
    return ap_fail(err, AP_NO_MEMORY, "cannot get %" PRId64 " bytes of memory for a rank: %s",
                   arena_bytes, strerror(errno));
  device->mapping = mapping;
  device->base.arena = mapping + (-(uintptr_t)mapping & (HUGE_PAGE_BYTES - 1));
  device->workspaces = device->base.arena + arena_bytes;
  if (arena_bytes >= HUGE_PAGE_BYTES)
    madvise(device->base.arena, (size_t)arena_bytes, MADV_HUGEPAGE);
  for (int64_t at = 0; at < arena_bytes; at += PAGE_BYTES)
    device->base.arena[at] = 0;
  return AP_OK;
}

static ap_status open_device(ap_backend *base, int64_t local_index, const ap_plan_program *program,
                             ap_error *err, ap_device **out_device) {
  (void)local_index;
  *out_device = NULL;
  cpu_device *device = calloc(1, sizeof *device);
  if (!device)
    return ap_out_of_memory(err);
  device->base.table = &device_table;
  device->backend = (cpu_backend *)base;
  ap_status status = map_memory(device, program->arena_bytes, err);
  if (status == AP_OK)
    status = ap_team_start(device->backend->workers, true, err, &device->team);
  if (status == AP_OK)
    *out_device = &device->base;
  else
    close_device(&device->base);
  return status;
}

static void close_backend(ap_backend *base) {
  cpu_backend *backend = (cpu_backend *)base;
  ap_cpu_kernels_release(&backend->kernels);
  ap_blas_close(&backend->blas);
  free(backend);
}

static const ap_backend_table backend_table = {.close = close_backend, .open_device = open_device};

/* Where this machine has only some of the ranks, they may be the largest. */
static ap_status check_memory(const ap_plan *plan, int64_t local_ranks, ap_error *err) {
  double total = 0, largest = 0, available = (double)ap_machine_memory_bytes();
  for (int64_t rank = 0; rank < plan->world_size; rank++) {
    const ap_plan_program *program = ap_plan_program_of(plan, rank);
    double bytes = program ? (double)program->arena_bytes : 0;
    total += bytes;
    largest = bytes > largest ? bytes : largest;
  }
  double needed = local_ranks == plan->world_size ? total : largest * (double)local_ranks;
  if (needed > available)
    return ap_fail(err, AP_NO_MEMORY,
                   "the plan needs %.2f GB of memory for its %" PRId64
                   " rank%s on this machine, but only %.2f GB is available",
                   needed / 1e9, local_ranks, local_ranks == 1 ? "" : "s", available / 1e9);
  return AP_OK;
}

static bool has_matmul(const ap_plan *plan) {
  for (int64_t i = 0; i < plan->num_programs; i++)
    for (int64_t j = 0; j < plan->programs[i].num_instructions; j++)
      if (plan->programs[i].instructions[j].opcode == AP_OP_MATMUL)
        return true;
  return false;
}

void ap_cpu_backend_share_cores(ap_backend *base, int64_t ranks) {
  cpu_backend *backend = (cpu_backend *)base;
  backend->workers = ap_max(backend->cores / ranks, 1);
}

ap_status ap_cpu_backend_open(const ap_plan *plan, int64_t local_ranks, ap_error *err,
                              ap_backend **out_backend) {
  *out_backend = NULL;
  AP_TRY(check_memory(plan, local_ranks, err));
  cpu_backend *backend = calloc(1, sizeof *backend);
  if (!backend)
    return ap_out_of_memory(err);
  backend->base.table = &backend_table;
  backend->plan = plan;
  backend->cores = ap_machine_cores();
  ap_cpu_backend_share_cores(&backend->base, local_ranks);
  backend->worker_bytes = AP_BLAS_WORKSPACE_BYTES;
  for (int64_t i = 0; i < plan->num_kernels; i++)
    backend->worker_bytes =
        ap_max(backend->worker_bytes, ap_round_up(plan->kernels[i].worker_bytes, PAGE_BYTES));

  bool is_large = false;
  for (int64_t i = 0; i < plan->num_programs; i++)
    is_large |= plan->programs[i].arena_bytes >= LARGE_ARENA_BYTES;
  ap_status status =
      has_matmul(plan) ? ap_blas_open(&backend->blas, backend->cores, is_large, err) : AP_OK;
  if (status == AP_OK)
    status = ap_cpu_kernels_load(&backend->kernels, plan, backend->cores, err);
  if (status == AP_OK)
    *out_backend = &backend->base;
  else
    close_backend(&backend->base);
  return status;
}
