#include "runtime/transport/mpi/world.h"

#include <errno.h>
#include <math.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "runtime/host/machine.h"

/* A wait first yields between polls, and then sleeps, each time for a small part of what it has
 * waited. A rank that shares its core starts to sleep much sooner. */
static const double polling_seconds[] = {[false] = 50e-6, [true] = 20e-3};
static const double sleep_part = 1.0 / 32, longest_sleep_seconds = 2e-3;
/* mpirun kills the survivors of a dead rank within a second or two, so they must notice sooner. */
static const double head_count_seconds = 0.05;
/* For a word to a rank that may be gone. */
static const double courtesy_seconds = 0.5;

static void pause_between_polls(bool has_own_core, double waited_seconds) {
  if (waited_seconds < polling_seconds[has_own_core]) {
    sched_yield();
    return;
  }
  double seconds = fmin(waited_seconds * sleep_part, longest_sleep_seconds);
  nanosleep(&(struct timespec){.tv_nsec = (long)(seconds * 1e9)}, NULL);
}

static ap_status fail_world(ap_mpi_world *world, ap_status status) {
  world->has_failed = world->is_stranded = true;
  return status;
}

static ap_status lose_rank(ap_mpi_world *world, ap_status status) {
  ap_mpi_note_silent_rank();
  return fail_world(world, status);
}

ap_status ap_mpi_world_check(ap_mpi_world *world, int result, ap_error *err) {
  if (ap_mpi_check(&world->mpi, result, err) == AP_OK)
    return AP_OK;
  ap_error_prefix(err, "in %s", ap_wait_phrase(&world->place).text);
  return lose_rank(world, AP_FAILED);
}

static bool hears_notice(ap_mpi_world *world) {
  int arrived = 0;
  if (!world->listener ||
      world->mpi.MPI_Test(&world->listener, &arrived, world->mpi.mpi_status_ignore) !=
          MPI_SUCCESS ||
      !arrived)
    return false;
  world->listener = NULL;
  world->all_were_told = true;
  return true;
}

/* -1 if all are there. A process that ends well outlasts every wait, as it then waits in MPI. */
static int find_dead_neighbour(const ap_mpi_world *world) {
  for (int64_t i = 0; i < world->neighbours.count; i++)
    if (kill(world->neighbours.items[i].process, 0) != 0 && errno == ESRCH)
      return world->neighbours.items[i].rank;
  return -1;
}

ap_status ap_mpi_world_wait(ap_mpi_world *world, MPI_Request *request, ap_error *err) {
  double next_count = head_count_seconds;
  for (ap_patience patience = ap_patience_start();;) {
    /* Before the polls, which then see whatever the dead rank sent. */
    int dead = -1, done = 0;
    if (patience.spent > next_count) {
      dead = find_dead_neighbour(world);
      next_count = patience.spent + head_count_seconds;
    }
    AP_TRY(ap_mpi_world_check(
        world, world->mpi.MPI_Test(request, &done, world->mpi.mpi_status_ignore), err));
    if (done)
      return AP_OK;
    if (hears_notice(world))
      return fail_world(world, ap_fail(err, AP_FAILED, "stopped in %s, because of %s",
                                       ap_wait_phrase(&world->place).text, world->heard.message));
    if (dead >= 0)
      return lose_rank(world, ap_fail(err, AP_FAILED,
                                      "stopped in %s, because the process of rank %d has ended",
                                      ap_wait_phrase(&world->place).text, dead));
    double waited = ap_patience_spent(&patience);
    if (waited > world->timeout_seconds)
      return lose_rank(world, ap_fail_as_late(&world->place, world->timeout_seconds, err));
    pause_between_polls(world->has_own_core, waited);
  }
}

ap_status ap_mpi_world_enter(ap_mpi_world *world, ap_wait_place place, ap_error *err) {
  world->place = place;
  if (world->board)
    ap_wait_board_post(world->board, &place);
  if (!world->has_failed)
    return AP_OK;
  return ap_fail(err, AP_FAILED, "cannot start %s after an earlier failure",
                 ap_wait_phrase(&place).text);
}

void ap_mpi_world_leave(ap_mpi_world *world) {
  if (world->board)
    ap_wait_board_post(world->board, &(ap_wait_place){0});
}

/* Polls until `deadline`, and then leaves the request to MPI. */
static bool completes_by(const ap_mpi *mpi, MPI_Request *request, double deadline) {
  int done = 0;
  while (mpi->MPI_Test(request, &done, mpi->mpi_status_ignore) == MPI_SUCCESS && !done) {
    if (ap_seconds_now() > deadline) {
      mpi->MPI_Request_free(request);
      return false;
    }
    pause_between_polls(false, 0.01);
  }
  return done;
}

/* The bytes must stay until the process ends, unless this returns true. */
static bool tell_all(const ap_mpi *mpi, MPI_Comm comm, const void *bytes, int count, int tag) {
  int rank = 0, size = 0, num_sent = 0;
  mpi->MPI_Comm_rank(comm, &rank);
  mpi->MPI_Comm_size(comm, &size);
  MPI_Request *sends = calloc((size_t)size, sizeof(MPI_Request));
  for (int peer = 0; sends && peer < size; peer++)
    num_sent += peer != rank && mpi->MPI_Isend(bytes, count, mpi->mpi_byte, peer, tag, comm,
                                               &sends[num_sent]) == MPI_SUCCESS;
  double deadline = ap_seconds_now() + courtesy_seconds;
  bool all_left = true;
  for (int i = 0; i < num_sent; i++)
    all_left &= completes_by(mpi, &sends[i], deadline);
  free(sends);
  return all_left;
}

void ap_mpi_world_abort(ap_mpi_world *world, const ap_error *reason) {
  ap_mpi mpi;
  world->has_failed = true;
  if (world->all_were_told || !ap_mpi_find_running(&mpi))
    return;
  world->all_were_told = true;
  world->told = *reason;
  world->is_stranded |= !tell_all(&mpi, world->comm, world->told.message,
                                  (int)strlen(world->told.message) + 1, AP_MPI_NOTICE_TAG);
}

static ap_status copy_world(ap_mpi_world *world, ap_error *err) {
  const ap_mpi *mpi = &world->mpi;
  MPI_Request request;
  world->place = (ap_wait_place){.call = "the start-up"};
  AP_TRY(ap_mpi_world_check(world, mpi->MPI_Comm_idup(mpi->mpi_comm_world, &world->comm, &request),
                            err));
  AP_TRY(ap_mpi_world_wait(world, &request, err));
  mpi->MPI_Comm_set_errhandler(world->comm, mpi->mpi_errors_return);
  mpi->MPI_Comm_rank(world->comm, &world->rank);
  mpi->MPI_Comm_size(world->comm, &world->size);
  return ap_mpi_world_check(world,
                            mpi->MPI_Irecv(world->heard.message, sizeof world->heard.message,
                                           mpi->mpi_byte, mpi->mpi_any_source, AP_MPI_NOTICE_TAG,
                                           world->comm, &world->listener),
                            err);
}

ap_status ap_mpi_world_open(double timeout_seconds, ap_error *err, ap_mpi_world **out_world) {
  *out_world = NULL;
  ap_mpi_world *world = calloc(1, sizeof *world);
  if (!world)
    return ap_out_of_memory(err);
  world->timeout_seconds = timeout_seconds;
  ap_status status = ap_mpi_start(timeout_seconds, err, &world->mpi);
  if (status == AP_OK)
    status = copy_world(world, err);
  if (status == AP_OK)
    *out_world = world;
  else
    ap_mpi_world_close(world);
  return status;
}

/* A world that has failed keeps its communicator, so that no later one gets its number, and with
 * that its late messages. */
void ap_mpi_world_close(ap_mpi_world *world) {
  ap_mpi mpi;
  bool runs = ap_mpi_find_running(&mpi);
  if (runs && world->listener) {
    mpi.MPI_Cancel(&world->listener);
    mpi.MPI_Wait(&world->listener, mpi.mpi_status_ignore);
  }
  if (runs && world->comm && !world->has_failed)
    mpi.MPI_Comm_free(&world->comm);
  if (world->is_stranded)
    return;
  ap_arena_release(&world->arena);
  free(world);
}

ap_status ap_mpi_share(void *bytes, int size, double timeout_seconds, ap_error *err) {
  ap_mpi_world *world;
  AP_TRY(ap_mpi_world_open(timeout_seconds, err, &world));
  MPI_Request request;
  void *copy = ap_arena_copy(&world->arena, bytes, size, 1);
  ap_status status = copy ? AP_OK : ap_out_of_memory(err);
  if (status == AP_OK)
    status = ap_mpi_world_check(
        world, world->mpi.MPI_Ibcast(copy, size, world->mpi.mpi_byte, 0, world->comm, &request),
        err);
  if (status == AP_OK)
    status = ap_mpi_world_wait(world, &request, err);
  if (status == AP_OK)
    memcpy(bytes, copy, (size_t)size);
  ap_mpi_world_close(world);
  return status;
}

void ap_mpi_withdraw(const ap_error *reason, double timeout_seconds) {
  ap_mpi_world *world;
  ap_error ignored;
  if (ap_mpi_world_open(timeout_seconds, &ignored, &world) != AP_OK)
    return;
  ap_mpi_world_abort(world, reason);
  ap_mpi_world_close(world);
}

bool ap_mpi_is_running(void) {
  ap_mpi mpi;
  return ap_mpi_find_running(&mpi);
}

/* On MPI's own world, as no session is left. */
bool ap_mpi_compare_last_words(const ap_error *words) {
  ap_mpi mpi;
  int rank = 0;
  if (!ap_mpi_find_running(&mpi) || mpi.MPI_Comm_rank(mpi.mpi_comm_world, &rank) != MPI_SUCCESS)
    return false;
  mpi.MPI_Comm_set_errhandler(mpi.mpi_comm_world, mpi.mpi_errors_return);
  ap_error *first = calloc(1, sizeof *first);
  if (!first)
    return false;
  MPI_Request request;
  bool is_settled;
  if (rank == 0) {
    *first = *words;
    is_settled = tell_all(&mpi, mpi.mpi_comm_world, first->message, (int)strlen(first->message) + 1,
                          AP_MPI_NOTICE_TAG);
  } else {
    is_settled = mpi.MPI_Irecv(first->message, sizeof first->message, mpi.mpi_byte, 0,
                               AP_MPI_NOTICE_TAG, mpi.mpi_comm_world, &request) == MPI_SUCCESS &&
                 completes_by(&mpi, &request, ap_seconds_now() + courtesy_seconds);
  }
  if (!is_settled)
    return false; /* NOLINT(clang-analyzer-unix.Malloc): MPI may still use the buffer */
  bool repeats = rank > 0 && strcmp(first->message, words->message) == 0;
  free(first);
  return repeats;
}
