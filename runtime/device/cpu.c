/* The CPU as a device. Every call finishes before it returns, so streams and events have nothing to
 * order. The machine's cores are divided among its ranks, whose workers share large calls. */
#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/checked.h"
#include "runtime/device/cpu_convolution.h"
#include "runtime/device/cpu_gemm.h"
#include "runtime/device/cpu_kernels.h"
#include "runtime/device/ragged_product.h"
#include "runtime/host/elements.h"
#include "runtime/host/machine.h"
#include "runtime/host/team.h"
#include "runtime/plan/query.h"

/* Less work than this is not worth waking a worker for. */
enum { ELEMENTS_A_WORKER = 1 << 15, PRODUCTS_A_WORKER = 1 << 20 };
enum { PAGE_BYTES = 4 << 10, HUGE_PAGE_BYTES = 2 << 20 };

typedef struct cpu_backend {
  ap_backend base;
  int64_t cores, workers;
  ap_kernel_shelf shelf;
} cpu_backend;

/* Every device's module is this too. */
typedef struct cpu_binary {
  const ap_plan *plan;
  ap_cpu_kernels kernels;
} cpu_binary;

typedef struct cpu_device {
  ap_device base;
  cpu_backend *backend;
  ap_team *team;
  char *workspaces;
  int64_t worker_bytes;
  ap_control control;
} cpu_device;

static ap_status check_room(ap_device *device, int64_t bytes, ap_error *err) {
  (void)device;
  double available = (double)ap_machine_memory_bytes();
  if ((double)bytes <= available)
    return AP_OK;
  return ap_fail(err, AP_NO_MEMORY,
                 "the rank needs %.2f GB more memory, but only %.2f GB is available",
                 (double)bytes / 1e9, available / 1e9);
}

static void deallocate(ap_device *device, char *memory, int64_t bytes) {
  (void)device;
  if (memory)
    munmap(memory, (size_t)bytes);
}

/* Starts on a huge page. Pages that are never touched cost nothing. */
static ap_status map_memory(int64_t bytes, ap_error *err, char **out_memory) {
  bytes = ap_round_up(bytes, PAGE_BYTES);
  char *mapping = mmap(NULL, (size_t)(bytes + HUGE_PAGE_BYTES), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  *out_memory = NULL;
  if (mapping == MAP_FAILED)
    return ap_fail(err, AP_NO_MEMORY, "cannot get %" PRId64 " bytes of memory for a rank: %s",
                   bytes, strerror(errno));
  size_t skipped = -(uintptr_t)mapping & (HUGE_PAGE_BYTES - 1);
  if (skipped > 0)
    munmap(mapping, skipped);
  munmap(mapping + skipped + bytes, HUGE_PAGE_BYTES - skipped);
  *out_memory = mapping + skipped;
  return AP_OK;
}

/* Touching the memory here puts it near the rank's thread, and leaves no step to wait for the
 * system's pages. */
static ap_status allocate(ap_device *device, int64_t bytes, ap_error *err, char **out_memory) {
  (void)device;
  AP_TRY(map_memory(bytes, err, out_memory));
  if (bytes >= HUGE_PAGE_BYTES)
    madvise(*out_memory, (size_t)bytes, MADV_HUGEPAGE);
  for (int64_t at = 0; at < bytes; at += PAGE_BYTES)
    (*out_memory)[at] = 0;
  return AP_OK;
}

static ap_status grow_workspaces(cpu_device *device, int64_t worker_bytes, ap_error *err) {
  int64_t workers = device->backend->workers;
  worker_bytes = ap_round_up(worker_bytes, PAGE_BYTES);
  if (worker_bytes <= device->worker_bytes)
    return AP_OK;
  char *larger;
  AP_TRY(map_memory(workers * worker_bytes, err, &larger));
  deallocate(&device->base, device->workspaces, workers * device->worker_bytes);
  device->workspaces = larger;
  device->worker_bytes = worker_bytes;
  return AP_OK;
}

static ap_status load(ap_device *base, const ap_binary *binary, int64_t num_events, ap_error *err,
                      ap_module **out_module) {
  (void)num_events;
  const ap_plan *plan = ((const cpu_binary *)binary)->plan;
  int64_t worker_bytes = AP_GEMM_WORKSPACE_BYTES;
  *out_module = NULL;
  for (int64_t i = 0; i < plan->num_kernels; i++)
    worker_bytes = ap_max(worker_bytes, plan->kernels[i].worker_bytes);
  AP_TRY(grow_workspaces((cpu_device *)base, worker_bytes, err));
  *out_module = (ap_module *)binary;
  return AP_OK;
}

static void unload(ap_device *device, ap_module *module) { (void)device, (void)module; }

static void close_device(ap_device *base) {
  cpu_device *device = (cpu_device *)base;
  ap_team_stop(device->team);
  deallocate(base, device->workspaces, device->backend->workers * device->worker_bytes);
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
  return device->workspaces + worker * device->worker_bytes;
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
  atomic_bool failed;
} gemm_work;

static void gemm_share(void *context, int64_t worker, int64_t workers) {
  gemm_work *work = context;
  if (!ap_cpu_gemm_run(work->call, worker, workers, workspace_of(work->device, worker)))
    work->failed = true;
}

static ap_status gemm(ap_device *base, ap_stream stream, void *context, const ap_gemm *call,
                      ap_error *err) {
  (void)stream, (void)context;
  gemm_work work = {(cpu_device *)base, call, false};
  double products = (double)call->m * (double)call->n * (double)call->k * (double)call->batch;
  share_work(work.device, products / PRODUCTS_A_WORKER, gemm_share, &work);
  return work.failed ? ap_fail(err, AP_FAILED, "oneDNN failed to run a product") : AP_OK;
}

static ap_status prepare_matmul(ap_device *base, const ap_library_call *call, ap_arena *arena,
                                ap_error *err, void **out_prepared) {
  (void)base;
  ap_product *product;
  AP_TRY_NEW(arena, product, 1, err);
  AP_TRY(ap_product_of(call, err, product));
  if (product->has_bias && product->gemm.result_dtype != AP_BF16)
    return ap_fail(err, AP_UNAVAILABLE, "BLAS adds no bias to a product in f32");
  *out_prepared = product;
  return ap_cpu_gemm_prepare(&product->gemm, err);
}

static ap_status run_matmul(ap_device *device, ap_stream stream, void *prepared, void *const *data,
                            int64_t micro_batch, ap_error *err) {
  return ap_run_product(device, stream, prepared, data, micro_batch, gemm, NULL, err);
}

static ap_status prepare_ragged(ap_device *base, const ap_library_call *call, ap_arena *arena,
                                ap_error *err, void **out_prepared) {
  (void)base;
  ap_ragged_product product = ap_ragged_product_of(call);
  *out_prepared = ap_arena_copy(arena, &product, 1, sizeof product);
  return *out_prepared ? ap_cpu_gemm_prepare(&product.gemm, err) : ap_out_of_memory(err);
}

static ap_status run_ragged(ap_device *device, ap_stream stream, void *prepared, void *const *data,
                            const ap_ragged_work *work, ap_error *err) {
  return ap_run_ragged_product(device, stream, prepared, data, work->rows, gemm, NULL, err);
}

typedef struct prepared_convolution {
  ap_convolution_call call;
  ap_cpu_convolution shares;
} prepared_convolution;

static void release_convolution(ap_device *device, void *prepared) {
  (void)device;
  ap_cpu_convolution_release(&((prepared_convolution *)prepared)->shares);
}

static ap_status prepare_convolution(ap_device *base, const ap_library_call *call, ap_arena *arena,
                                     ap_error *err, void **out_prepared) {
  cpu_device *device = (cpu_device *)base;
  prepared_convolution *p;
  AP_TRY_NEW(arena, p, 1, err);
  AP_TRY(ap_convolution_read(call, err, &p->call));
  ap_status status =
      p->call.sums_nothing
          ? AP_OK
          : ap_cpu_convolution_prepare(&p->call, device->backend->workers, arena, err, &p->shares);
  if (status == AP_OK)
    status = grow_workspaces(device, p->shares.worker_bytes, err);
  if (status == AP_OK)
    *out_prepared = p;
  else
    release_convolution(base, p);
  return status;
}

typedef struct convolution_work {
  cpu_device *device;
  const ap_cpu_convolution *shares;
  void *const *data;
  atomic_bool failed;
} convolution_work;

static void convolution_share(void *context, int64_t worker, int64_t workers) {
  convolution_work *work = context;
  for (int64_t share = worker; share < work->shares->num_shares; share += workers)
    if (!ap_cpu_convolution_run(work->shares, share, work->data,
                                workspace_of(work->device, worker)))
      work->failed = true;
}

static ap_status run_convolution(ap_device *device, ap_stream stream, void *prepared,
                                 void *const *data, int64_t micro_batch, ap_error *err) {
  (void)micro_batch;
  const prepared_convolution *p = prepared;
  if (p->call.sums_nothing)
    return zero(device, stream, data[2], p->call.result_bytes, err);
  convolution_work work = {(cpu_device *)device, &p->shares, data, false};
  share_work(work.device, (double)p->shares.num_shares, convolution_share, &work);
  return work.failed ? ap_fail(err, AP_FAILED, "oneDNN failed to run a convolution") : AP_OK;
}

static const ap_library convolution = {.name = AP_CONVOLUTION,
                                       .prepare = prepare_convolution,
                                       .run = run_convolution,
                                       .release = release_convolution};
static const ap_library matmul = {.name = AP_MATMUL, .prepare = prepare_matmul, .run = run_matmul};
static const ap_library ragged = {
    .name = AP_RAGGED_MATMUL, .prepare = prepare_ragged, .run_ragged = run_ragged};
static const ap_library *const libraries[] = {&matmul, &ragged, &convolution, NULL};

typedef struct kernel_work {
  cpu_device *device;
  ap_cpu_kernel *function;
  void *const *buffers;
  const int64_t *cuts;
} kernel_work;

static void kernel_share(void *context, int64_t worker, int64_t workers) {
  const kernel_work *work = context;
  work->function(work->buffers, work->cuts, &work->device->control,
                 workspace_of(work->device, worker), worker, workers);
}

static ap_status launch(ap_device *base, ap_stream stream, const ap_module *module, int64_t kernel,
                        int num_buffers, void *const *buffers, int num_cuts, const int64_t *cuts,
                        ap_error *err) {
  (void)stream, (void)num_buffers, (void)err;
  cpu_device *device = (cpu_device *)base;
  const cpu_binary *binary = (const cpu_binary *)module;
  int64_t room[AP_FIRST_ARGUMENT + AP_MAX_KERNEL_ARGUMENTS];
  ap_cpu_kernel *function =
      ap_cpu_kernel_for(&binary->kernels.loaded[kernel], num_cuts, &cuts, room);
  kernel_work work = {device, function, buffers, cuts};
  share_work(device, (double)binary->plan->kernels[kernel].work / ELEMENTS_A_WORKER, kernel_share,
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
                                             .check_room = check_room,
                                             .allocate = allocate,
                                             .deallocate = deallocate,
                                             .load = load,
                                             .unload = unload,
                                             .write = move_bytes,
                                             .read = move_bytes,
                                             .zero = zero,
                                             .copy = copy,
                                             .launch = launch,
                                             .record = skip_event,
                                             .wait = skip_event,
                                             .poll = poll_streams,
                                             .libraries = libraries};

static ap_status open_device(ap_backend *base, int64_t local_index, ap_error *err,
                             ap_device **out_device) {
  (void)local_index;
  *out_device = NULL;
  cpu_device *device = calloc(1, sizeof *device);
  if (!device)
    return ap_out_of_memory(err);
  device->base = (ap_device){.table = &device_table, .control = &device->control};
  device->backend = (cpu_backend *)base;
  ap_status status = ap_team_start(device->backend->workers, true, err, &device->team);
  if (status == AP_OK)
    *out_device = &device->base;
  else
    close_device(&device->base);
  return status;
}

/* Where this machine has only some of the ranks, they may be the largest. */
ap_status ap_cpu_check_memory(const ap_plan *plan, int64_t local_ranks, ap_error *err) {
  double total = 0, largest = 0, available = (double)ap_machine_memory_bytes();
  const ap_plan_program *known = NULL;
  double bytes = 0;
  for (int64_t rank = 0; rank < plan->world_size; rank++) {
    const ap_plan_program *program = ap_plan_program_of(plan, rank);
    if (program != known)
      bytes = program ? (double)ap_peak_bytes(plan, program) : 0;
    known = program;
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

static void discard(ap_backend *backend, ap_binary *binary) {
  (void)backend;
  ap_cpu_kernels_release(&((cpu_binary *)binary)->kernels);
  free(binary);
}

static ap_status build(ap_backend *base, const ap_plan *plan, ap_error *err,
                       ap_binary **out_binary) {
  cpu_backend *backend = (cpu_backend *)base;
  *out_binary = NULL;
  cpu_binary *binary = calloc(1, sizeof *binary);
  if (!binary)
    return ap_out_of_memory(err);
  binary->plan = plan;
  ap_status status =
      ap_cpu_kernels_load(&binary->kernels, &backend->shelf, plan, backend->cores, err);
  if (status == AP_OK)
    *out_binary = (ap_binary *)binary;
  else
    discard(base, (ap_binary *)binary);
  return status;
}

static void keep_context(ap_backend *backend, void (*function)(void *argument), void *argument) {
  (void)backend;
  function(argument);
}

static void close_backend(ap_backend *base) { free(base); }

void ap_cpu_backend_share_cores(ap_backend *base, int64_t ranks) {
  cpu_backend *backend = (cpu_backend *)base;
  backend->workers = ap_max(backend->cores / ranks, 1);
}

ap_status ap_cpu_backend_open(int64_t local_ranks, ap_error *err, ap_backend **out_backend) {
  static const ap_backend_table table = {.close = close_backend,
                                         .build = build,
                                         .discard = discard,
                                         .open_device = open_device,
                                         .keep_context = keep_context};
  cpu_backend *backend = calloc(1, sizeof *backend);
  *out_backend = (ap_backend *)backend;
  if (!backend)
    return ap_out_of_memory(err);
  backend->base.table = &table;
  backend->cores = ap_machine_cores();
  ap_cpu_backend_share_cores(&backend->base, local_ranks);
  return AP_OK;
}
