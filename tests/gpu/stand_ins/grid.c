/* Blocks run one after another, and a block's threads are fibers.
 *
 * A thread runs as far as it can, so data read without a barrier is usually not there yet; blocks
 * alternate between starting with their first thread and with their last. A fiber whose thread ends
 * takes the next thread, so a kernel that never synchronizes never switches. */
#include "tests/gpu/stand_ins/grid.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

/* The odd part keeps the tops of the stacks out of each other's cache sets. */
enum { WARP = 32, STACK_BYTES = (64 << 10) + 320, COPY_BYTES = 16, MAX_COPIES = 16 };

/* For the compiler's own setjmp, which makes no system call and saves only live registers. */
typedef struct fiber {
  void *place[5];
} fiber;

typedef struct thread {
  fiber *fiber;
  fake_warp_op op;
  unsigned mask;
  int source_lane;
  unsigned long long value, result;
  int num_copies;
} thread;

typedef struct copy {
  void *to;
  char bytes[COPY_BYTES];
} copy;

typedef struct warp {
  unsigned alive, waiting; /* by lane */
  void (*instruction)(void **lanes);
  void *operands[WARP];
} warp;

typedef struct fake_runner {
  struct fake_runner *next_spare;
  const fake_grid *grid;
  CUresult fault;
  fiber host, *running;
  char *stacks;
  int num_fibers, num_idle;
  fiber fibers[FAKE_MAX_THREADS], *idle[FAKE_MAX_THREADS];

  unsigned blocks_begun;
  bool last_thread_first;
  unsigned num_started, num_exited, num_at_barrier, num_ready;
  int barrier_site;
  unsigned ready[FAKE_MAX_THREADS]; /* a stack, so that one warp runs ahead of the others */
  thread threads[FAKE_MAX_THREADS];
  warp warps[FAKE_MAX_THREADS / WARP];
  copy copies[FAKE_MAX_THREADS][MAX_COPIES]; /* that have not arrived */
} runner;

static pthread_mutex_t spares_lock = PTHREAD_MUTEX_INITIALIZER;
static runner *spares;
static _Thread_local runner *starting; /* makecontext() cannot pass a pointer */

__attribute__((noinline, noreturn)) static void jump(fiber *to) { __builtin_longjmp(to->place, 1); }

__attribute__((noreturn)) static void fail(runner *r, CUresult fault, const char *cause) {
  const fake_machine *machine = r->grid->machine;
  r->fault = fake_refuse(fault, "%s, block %u, thread %u: %s", r->grid->name, machine->block.x,
                         machine->thread.x, cause);
  r->num_fibers = r->num_idle = 0;
  jump(&r->host);
}

static void begin_block(runner *r) {
  const fake_grid *grid = r->grid;
  unsigned index = r->blocks_begun++;
  grid->machine->block.x = grid->backwards ? grid->blocks - 1 - index : index;
  r->last_thread_first = (index % 2 == 1) != grid->backwards;
  r->num_started = r->num_exited = r->num_at_barrier = r->num_ready = 0;
  for (unsigned first = 0; first < grid->threads; first += WARP) {
    unsigned lanes = grid->threads - first;
    r->warps[first / WARP].alive = lanes >= WARP ? ~0U : (1U << lanes) - 1;
    r->warps[first / WARP].waiting = 0;
  }
}

/* Completes the operation of the lanes in `mask`, if all that still live are waiting in it. A lane
 * that is not there gives garbage. Each but `runs_on` becomes ready. */
static bool release_lanes(runner *r, unsigned first, unsigned mask, unsigned runs_on) {
  warp *group = &r->warps[first / WARP];
  thread *lanes = &r->threads[first];
  unsigned present = mask & group->alive, votes = 0;
  if ((group->waiting & present) != present)
    return false;
  fake_warp_op op = lanes[__builtin_ctz(present)].op;
  for (unsigned rest = present; rest; rest &= rest - 1) {
    int lane = __builtin_ctz(rest);
    if (lanes[lane].mask != mask || lanes[lane].op != op)
      return false;
    votes |= (unsigned)(lanes[lane].value & 1) << lane;
  }
  if (op == FAKE_MATRIX && present != ~0U)
    fail(r, CUDA_ERROR_ILLEGAL_INSTRUCTION, "a matrix instruction lacks some of its warp's lanes");
  if (op == FAKE_MATRIX)
    group->instruction(group->operands);
  for (unsigned rest = present; rest; rest &= rest - 1) {
    unsigned lane = (unsigned)__builtin_ctz(rest);
    int source = lanes[lane].source_lane;
    lanes[lane].result = op == FAKE_BALLOT       ? votes
                         : present >> source & 1 ? lanes[source].value
                                                 : ~0ULL;
    if (first + lane != runs_on)
      r->ready[r->num_ready++] = first + lane;
  }
  group->waiting &= ~present;
  return true;
}

static void exit_thread(runner *r) {
  unsigned index = r->grid->machine->thread.x, first = index - index % WARP;
  warp *group = &r->warps[index / WARP];
  r->num_exited++;
  group->alive &= ~(1U << index % WARP);
  for (unsigned rest = group->waiting; rest; rest &= (rest - 1) & group->waiting)
    release_lanes(r, first, r->threads[first + (unsigned)__builtin_ctz(rest)].mask, index);
}

static bool has_unstarted_thread(runner *r) {
  if (r->num_exited == r->grid->threads && r->blocks_begun < r->grid->blocks)
    begin_block(r);
  return r->num_started < r->grid->threads;
}

static void run_threads(void);

/* The one system call in a fiber's life. */
__attribute__((noinline, noreturn)) static void start_fiber(runner *r) {
  static _Thread_local ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = r->stacks + (size_t)r->num_fibers * STACK_BYTES;
  context.uc_stack.ss_size = STACK_BYTES;
  r->running = &r->fibers[r->num_fibers++];
  starting = r;
  makecontext(&context, run_threads, 0);
  setcontext(&context);
  abort();
}

/* Leaves the running fiber for a thread that is ready, else for a new thread, else for the host. */
__attribute__((noinline)) static void yield(runner *r) {
  if (__builtin_setjmp(r->running->place))
    return;
  if (r->num_ready > 0) {
    unsigned index = r->grid->machine->thread.x = r->ready[--r->num_ready];
    r->running = r->threads[index].fiber;
  } else if (has_unstarted_thread(r)) {
    if (r->num_idle == 0)
      start_fiber(r);
    r->running = r->idle[--r->num_idle];
  } else if (r->num_exited == r->grid->threads) {
    r->running = &r->host;
  } else {
    fail(r, CUDA_ERROR_ILLEGAL_INSTRUCTION,
         "some threads wait at a barrier or warp operation that others never reach");
  }
  jump(r->running);
}

static void run_threads(void) {
  runner *r = starting;
  for (;;) {
    const fake_grid *grid = r->grid;
    while (r->num_ready == 0 && has_unstarted_thread(r)) {
      unsigned order = r->num_started++;
      unsigned index = r->last_thread_first ? grid->threads - 1 - order : order;
      grid->machine->thread.x = index;
      r->threads[index].fiber = r->running;
      r->threads[index].num_copies = 0;
      grid->kernel->call(grid->parameters);
      exit_thread(r);
    }
    r->idle[r->num_idle++] = r->running;
    yield(r);
  }
}

static void barrier(runner *r, int site) {
  if (r->num_at_barrier > 0 && site != r->barrier_site)
    fail(r, CUDA_ERROR_ILLEGAL_INSTRUCTION, "threads wait at different barriers");
  r->barrier_site = site;
  unsigned threads = r->grid->threads;
  if (++r->num_at_barrier == threads) {
    r->num_at_barrier = 0;
    for (unsigned i = 0; i < threads; i++)
      r->ready[r->num_ready++] = r->last_thread_first ? i : threads - 1 - i;
  }
  yield(r);
}

static unsigned long long warp_operation(runner *r, fake_warp_op op, unsigned mask,
                                         unsigned long long value, int source_lane) {
  unsigned index = r->grid->machine->thread.x, lane = index % WARP;
  if (!(mask >> lane & 1))
    fail(r, CUDA_ERROR_ILLEGAL_INSTRUCTION, "the mask of a warp operation lacks the thread's lane");
  thread *self = &r->threads[index];
  self->op = op;
  self->mask = mask;
  self->value = value;
  self->source_lane = source_lane;
  r->warps[index / WARP].waiting |= 1U << lane;
  if (!release_lanes(r, index - lane, mask, index))
    yield(r);
  return self->result;
}

static void matrix(runner *r, void (*instruction)(void **lanes), void *operands) {
  unsigned index = r->grid->machine->thread.x;
  warp *group = &r->warps[index / WARP];
  if (group->waiting && group->instruction != instruction)
    fail(r, CUDA_ERROR_ILLEGAL_INSTRUCTION, "a warp's lanes are at different instructions");
  group->instruction = instruction;
  group->operands[index % WARP] = operands;
  warp_operation(r, FAKE_MATRIX, ~0U, 0, 0);
}

/* The target is NaN meanwhile, for those who read it too early and for those who still read it. */
static void start_copy(runner *r, void *to, const void *from, unsigned bytes) {
  unsigned index = r->grid->machine->thread.x;
  if (r->threads[index].num_copies == MAX_COPIES)
    fail(r, CUDA_ERROR_NOT_SUPPORTED, "more copies are in flight than are modelled");
  copy *started = &r->copies[index][r->threads[index].num_copies++];
  *started = (copy){.to = to};
  memcpy(started->bytes, from, bytes);
  memset(to, 0xff, COPY_BYTES);
}

static void wait_for_copies(runner *r) {
  unsigned index = r->grid->machine->thread.x;
  for (int i = 0; i < r->threads[index].num_copies; i++)
    memcpy(r->copies[index][i].to, r->copies[index][i].bytes, COPY_BYTES);
  r->threads[index].num_copies = 0;
}

static void misaligned(runner *r) {
  fail(r, CUDA_ERROR_MISALIGNED_ADDRESS, "an access is not aligned to its type");
}

static runner *borrow_runner(void) {
  pthread_mutex_lock(&spares_lock);
  runner *r = spares;
  if (r)
    spares = r->next_spare;
  pthread_mutex_unlock(&spares_lock);
  if (!r) {
    r = fake_allocate(sizeof *r);
    r->stacks = fake_allocate((size_t)FAKE_MAX_THREADS * STACK_BYTES);
  }
  return r;
}

CUresult fake_run_grid(const fake_grid *grid) {
  runner *r = borrow_runner();
  fake_machine *machine = grid->machine;
  machine->block_size = (fake_index){grid->threads, 1, 1};
  machine->grid_size = (fake_index){grid->blocks, 1, 1};
  machine->runner = r;
  machine->barrier = barrier;
  machine->warp = warp_operation;
  machine->misaligned = misaligned;
  machine->matrix = matrix;
  machine->start_copy = start_copy;
  machine->wait_for_copies = wait_for_copies;
  memset(machine->shared_begin, 0xff, (size_t)(machine->shared_end - machine->shared_begin));

  r->grid = grid;
  r->fault = CUDA_SUCCESS;
  r->running = &r->host;
  r->blocks_begun = 0;
  begin_block(r);
  yield(r);

  CUresult fault = r->fault;
  pthread_mutex_lock(&spares_lock);
  r->next_spare = spares;
  spares = r;
  pthread_mutex_unlock(&spares_lock);
  return fault;
}
