/* Times each collective on two ranks, for collectives.py. Alone, it times the thread transport.
 * Under mpirun, it times Open MPI's own blocking calls, and then the MPI transport.
 *
 * Each rank prints a line for each side, collective and size: those three, and its median seconds.
 * Every side gets a core a rank, the same kind of memory, a source that its rank has just written,
 * and a check of its result. */
#include <inttypes.h>
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/checked.h"
#include "runtime/host/machine.h"
#include "runtime/host/team.h"
#include "runtime/transport/transport.h"

enum { RANKS = 2, HUGE_PAGE_BYTES = 2 << 20, LARGEST_BYTES = 64 << 20, MOST_REPEATS = 41 };
/* Of the larger of a rank's two buffers. */
static const int64_t sizes[] = {1 << 20, 4 << 20, 16 << 20, LARGEST_BYTES};

typedef struct rank_state {
  int rank;
  ap_endpoint *endpoint; /* NULL for Open MPI's own calls */
  float *source, *target;
  ap_error err;
} rank_state;

static void insist(ap_status status, const ap_error *err) {
  if (status == AP_OK)
    return;
  fprintf(stderr, "collectives: %s\n", err->message);
  exit(EXIT_FAILURE);
}

static bool has_shares(ap_step_kind kind) {
  return kind == AP_STEP_ALL_GATHER || kind == AP_STEP_REDUCE_SCATTER || kind == AP_STEP_ALL_TO_ALL;
}

/* MPI_Bcast is in place, so unlike a transport it does not fill a second buffer on the root. */
static void call_open_mpi(const rank_state *r, ap_step_kind kind, int count) {
  MPI_Comm world = MPI_COMM_WORLD;
  int peer = 1 - r->rank;
  if (kind == AP_STEP_ALL_REDUCE)
    MPI_Allreduce(r->source, r->target, count, MPI_FLOAT, MPI_SUM, world);
  else if (kind == AP_STEP_ALL_GATHER)
    MPI_Allgather(r->source, count, MPI_FLOAT, r->target, count, MPI_FLOAT, world);
  else if (kind == AP_STEP_REDUCE_SCATTER)
    MPI_Reduce_scatter(r->source, r->target, (int[RANKS]){count, count}, MPI_FLOAT, MPI_SUM, world);
  else if (kind == AP_STEP_ALL_TO_ALL)
    MPI_Alltoall(r->source, count, MPI_FLOAT, r->target, count, MPI_FLOAT, world);
  else if (kind == AP_STEP_BROADCAST)
    MPI_Bcast(r->rank == 0 ? r->source : r->target, count, MPI_FLOAT, 0, world);
  else
    MPI_Sendrecv(r->source, count, MPI_FLOAT, peer, 0, r->target, count, MPI_FLOAT, peer, 0, world,
                 MPI_STATUS_IGNORE);
}

static void call(rank_state *r, ap_step_kind kind, int64_t count) {
  if (!r->endpoint) {
    call_open_mpi(r, kind, (int)count);
    return;
  }
  const ap_endpoint_table *table = r->endpoint->table;
  int64_t bytes = count * (int64_t)sizeof(float);
  ap_message messages[] = {{1 - r->rank, true, r->source, bytes},
                           {1 - r->rank, false, r->target, bytes}};
  ap_collective collective = {.kind = kind,
                              .count = count,
                              .source = kind == AP_STEP_BROADCAST && r->rank ? NULL : r->source,
                              .target = r->target};
  insist(kind == AP_STEP_EXCHANGE
             ? table->exchange(r->endpoint, AP_STREAM_COMMUNICATION, 2, messages, &r->err)
             : table->collective(r->endpoint, AP_STREAM_COMMUNICATION, 1, &collective, &r->err),
         &r->err);
}

static float value_of(int rank, int repeat) { return (float)(1 + rank + RANKS * repeat); }

static void check_result(rank_state *r, ap_step_kind kind, int64_t count, int repeat) {
  bool sums = kind == AP_STEP_ALL_REDUCE || kind == AP_STEP_REDUCE_SCATTER;
  int peer = 1 - r->rank;
  float want = value_of(peer, repeat) + (sums ? value_of(r->rank, repeat) : 0);
  const float *got = r->target + (has_shares(kind) && !sums ? peer * count : 0);
  for (int64_t i = 0; i < count && !(kind == AP_STEP_BROADCAST && r->rank == 0); i++)
    if (got[i] != want)
      insist(ap_fail(&r->err, AP_FAILED, "%s gave a wrong result", ap_step_name(kind)), &r->err);
}

static int compare_seconds(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double time_call(rank_state *r, ap_step_kind kind, int64_t bytes) {
  int64_t elements = bytes / (int64_t)sizeof(float);
  int64_t count = has_shares(kind) ? elements / RANKS : elements;
  int repeats = (int)ap_min(MOST_REPEATS, 3 + 2 * (LARGEST_BYTES / bytes));
  double seconds[MOST_REPEATS];
  for (int repeat = 0; repeat < repeats; repeat++) {
    for (int64_t i = 0; i < (kind == AP_STEP_ALL_GATHER ? count : elements); i++)
      r->source[i] = value_of(r->rank, repeat);
    /* Twice, since a rank that slept in the first barrier leaves it late. */
    call(r, AP_STEP_ALL_REDUCE, 1);
    call(r, AP_STEP_ALL_REDUCE, 1);
    double start = ap_seconds_now();
    call(r, kind, count);
    seconds[repeat] = ap_seconds_now() - start;
  }
  check_result(r, kind, count, repeats - 1);
  qsort(seconds, (size_t)repeats, sizeof *seconds, compare_seconds);
  return seconds[repeats / 2];
}

/* On huge pages, as a rank's arena is. */
static float *new_buffer(ap_error *err) {
  float *buffer = aligned_alloc(HUGE_PAGE_BYTES, LARGEST_BYTES);
  insist(buffer ? AP_OK : ap_out_of_memory(err), err);
  madvise(buffer, LARGEST_BYTES, MADV_HUGEPAGE);
  return buffer;
}

/* Rank i takes core i of those that it may use. */
static void pin(int rank) {
  cpu_set_t allowed, own;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 || CPU_COUNT(&allowed) < RANKS)
    return;
  CPU_ZERO(&own);
  for (int core = 0, seen = 0; core < CPU_SETSIZE; core++)
    if (CPU_ISSET(core, &allowed) && seen++ == rank)
      CPU_SET(core, &own);
  sched_setaffinity(0, sizeof own, &own);
}

/* `fabric` is NULL for Open MPI's own calls. */
static void time_side(const char *side, ap_fabric *fabric, int rank) {
  rank_state r = {.rank = rank};
  pin(rank);
  r.source = new_buffer(&r.err);
  r.target = new_buffer(&r.err);
  if (fabric)
    insist(fabric->table->connect(fabric, rank, NULL, &r.err, &r.endpoint), &r.err);
  for (ap_step_kind kind = 0; kind <= AP_STEP_EXCHANGE; kind++)
    for (int i = 0; i < AP_COUNT(sizes); i++)
      printf("%s %s %" PRId64 " %.9f\n", side, ap_step_name(kind), sizes[i],
             time_call(&r, kind, sizes[i]));
  if (fabric)
    r.endpoint->table->close(r.endpoint);
  free(r.source);
  free(r.target);
}

static void time_thread(void *fabric, int64_t member, int64_t members) {
  (void)members;
  time_side("threads", fabric, (int)member);
}

static void time_threads(const ap_fabric_config *config, ap_error *err) {
  ap_fabric *fabric;
  ap_team *team;
  insist(ap_thread_fabric_open(config, err, &fabric), err);
  insist(ap_team_start(RANKS, false, err, &team), err);
  ap_team_run(team, RANKS, time_thread, fabric);
  ap_team_stop(team);
  fabric->table->close(fabric);
}

static void time_processes(const ap_fabric_config *config, ap_error *err) {
  if (config->launcher->world_size != RANKS)
    insist(ap_fail(err, AP_INVALID, "expected %d processes", RANKS), err);
  MPI_Init(NULL, NULL);
  time_side("open-mpi", NULL, (int)config->launcher->rank);
  ap_fabric *fabric;
  insist(ap_mpi_fabric_open(config, err, &(ap_neighbours){0}, &fabric), err);
  time_side("processes", fabric, (int)config->launcher->rank);
  fabric->table->close(fabric);
  MPI_Finalize();
}

int main(void) {
  ap_error err;
  ap_arena arena = {0};
  ap_launcher launcher;
  ap_mesh mesh = {.name = "m", .num_axes = 1, .axis_names = {"all"}, .shape = {RANKS}};
  setvbuf(stdout, NULL, _IOLBF, 0);
  insist(ap_launcher_detect(&err, &launcher), &err);
  insist(ap_mesh_finish(&mesh, 0, &arena, &err), &err);
  ap_fabric_config config = {.world_size = RANKS,
                             .num_groupings = 1,
                             .groupings = &(ap_grouping){&mesh, ap_axes_one(0)},
                             .timeout_seconds = 60,
                             .launcher = launcher.name ? &launcher : NULL};
  (launcher.name ? time_processes : time_threads)(&config, &err);
  ap_arena_release(&arena);
  return EXIT_SUCCESS;
}
