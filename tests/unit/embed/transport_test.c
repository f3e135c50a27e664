/* A framework's own transport, here of mailboxes between threads that stand for its processes. */
#include "autopar/transport.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "tests/unit/embed/model.h"

enum { RANKS = 4, ROWS = 7, STEPS = 3, HIDDEN = 16, SLICE_ROWS = 4 };

typedef struct letter {
  struct letter *next;
  int64_t bytes;
  char data[];
} letter;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER;
static letter *boxes[RANKS][RANKS];

typedef struct process {
  pthread_t thread;
  int64_t rank;
  const ap_plan *plan;
  double losses[STEPS];
  float y[ROWS][MODEL_WIDTH], w0[SLICE_ROWS][HIDDEN];
  int64_t first_row, rows;
  ap_status status;
  ap_error err;
} process;

static ap_status exchange(void *own, int64_t count, const ap_transfer *transfers,
                          double timeout_seconds, ap_error *error) {
  (void)timeout_seconds, (void)error;
  const process *p = own;
  pthread_mutex_lock(&lock);
  for (const ap_transfer *t = transfers; t < transfers + count; t++) {
    if (!t->is_send)
      continue;
    letter **end = &boxes[p->rank][t->peer];
    while (*end)
      end = &(*end)->next;
    *end = calloc(1, sizeof **end + (size_t)t->bytes);
    if (!*end)
      abort();
    (*end)->bytes = t->bytes;
    memcpy((*end)->data, t->data, (size_t)t->bytes);
  }
  pthread_cond_broadcast(&posted);
  for (const ap_transfer *t = transfers; t < transfers + count; t++) {
    if (t->is_send)
      continue;
    while (!boxes[t->peer][p->rank])
      pthread_cond_wait(&posted, &lock);
    letter *first = boxes[t->peer][p->rank];
    if (first->bytes != t->bytes)
      abort();
    memcpy(t->data, first->data, (size_t)t->bytes);
    boxes[t->peer][p->rank] = first->next;
    free(first);
  }
  pthread_mutex_unlock(&lock);
  return AP_OK;
}

static int64_t tensor_named(const ap_plan *plan, const char *name) {
  ap_tensor_info info;
  int64_t tensor = 0;
  while (ap_plan_tensor(plan, tensor, &info) && strcmp(info.name, name) != 0)
    tensor++;
  return tensor;
}

/* The first data rank has one row, and the last the rest, so rows must travel. */
static ap_status train(process *p, ap_session *session) {
  static const char *const names[] = {"w0", "w1", "mean"};
  float x[ROWS][MODEL_WIDTH];
  int64_t index = ap_session_data_rank(session), last = ap_session_data_ranks(session) - 1;
  p->first_row = index > 0;
  p->rows = index == last ? ROWS - p->first_row : index == 0;
  ap_status status = AP_OK;
  for (int i = 0; status == AP_OK && i < 3; i++)
    status = ap_session_feed_seeded(session, tensor_named(p->plan, names[i]), &p->err);
  for (int step = 0; status == AP_OK && step < STEPS; step++) {
    for (int i = 0; i < ROWS * MODEL_WIDTH; i++)
      x[i / MODEL_WIDTH][i % MODEL_WIDTH] = (float)((i * 7 + step) % 11) / 8;
    status = ap_session_feed_rows(session, tensor_named(p->plan, "x"), x[p->first_row], p->rows,
                                  &p->err);
    if (status == AP_OK)
      status = ap_session_step(session, 0.01, &p->err, &p->losses[step]);
  }
  if (status == AP_OK)
    status = ap_session_fetch_slice(session, tensor_named(p->plan, "w0"), 1, SLICE_ROWS,
                                    p->rank ? NULL : p->w0, &p->err);
  return status == AP_OK
             ? ap_session_fetch_rows(session, tensor_named(p->plan, "y"), p->y, p->rows, &p->err)
             : status;
}

static void *run(void *argument) {
  process *p = argument;
  ap_transport transport = {"the test", p->rank, RANKS, p->rank, RANKS, p, .exchange = exchange};
  ap_session *session;
  p->status = ap_session_open_on(p->plan, NULL, &transport, &p->err, &session);
  if (p->status == AP_OK)
    p->status = train(p, session);
  ap_session_close(session);
  return NULL;
}

static const char *const strategies[] = {
    "mesh=dp=4 zero=3",
    "mesh=dp=2,tp=2 shard=x=dp,_ shard=w0=_,tp shard=w1=tp,_ clip-norm=0.1",
    "mesh=dp=2,pp=2 shard=x=dp,_ pipeline-axis=pp micro-batches=2",
    "mesh=node=2,gpu=2 shard=x=node+gpu,_ zero=2 zero-axis=gpu",
};

START_TEST(processes_with_their_own_rows_get_the_bits_of_threads) {
  process all[RANKS], threads = {.plan = model_training(ROWS, strategies[_i])};
  ap_session *session = host_open(threads.plan);
  ck_assert_int_eq(train(&threads, session), AP_OK);
  float w0[MODEL_WIDTH][HIDDEN];
  int64_t weight = tensor_named(threads.plan, "w0");
  ck_assert_int_eq(ap_session_fetch(session, weight, w0, sizeof w0, &threads.err), AP_OK);
  ck_assert_int_eq(memcmp((char *)threads.w0, (char *)w0[1], sizeof threads.w0), 0);
  ASSERT_REFUSED(ap_session_fetch_slice(session, weight, 1, MODEL_WIDTH, w0, &err), "from row 1");
  ap_session_close(session);
  for (int i = 0; i < RANKS; i++) {
    all[i] = (process){.rank = i, .plan = threads.plan};
    ck_assert_int_eq(pthread_create(&all[i].thread, NULL, run, &all[i]), 0);
  }
  for (process *p = all; p < all + RANKS; p++)
    pthread_join(p->thread, NULL);
  for (process *p = all; p < all + RANKS; p++) {
    ck_assert_msg(p->status == AP_OK, "%s", p->err.message);
    ck_assert_mem_eq(p->losses, threads.losses, sizeof p->losses);
    ck_assert_int_eq(
        memcmp((char *)p->y, (char *)threads.y[p->first_row], (size_t)p->rows * sizeof *p->y), 0);
  }
  ck_assert_int_eq(memcmp((char *)all[0].w0, (char *)w0[1], sizeof threads.w0), 0);
}

static ap_status unplugged(void *own, int64_t count, const ap_transfer *transfers,
                           double timeout_seconds, ap_error *error) {
  (void)own, (void)count, (void)transfers, (void)timeout_seconds;
  strcpy(error->message, "no cable");
  return AP_FAILED;
}

START_TEST(a_wrong_or_failing_transport_is_named) {
  const ap_plan *plan = model_training(ROWS, "mesh=dp=2");
  ap_transport transport = {"the test", 0, 2, 0, 2, .exchange = NULL};
  ap_session *session;
  ASSERT_REFUSED(ap_session_open_on(plan, NULL, &transport, &err, &session), "lacks exchange()");
  transport.exchange = unplugged;
  ASSERT_REFUSED(ap_session_open_on(plan, NULL, &transport, &err, &session), "processes: no cable");
  transport.world_size = 3;
  ASSERT_REFUSED(ap_session_open_on(plan, NULL, &transport, &err, &session), "the test started 3");
  transport.rank = 3;
  ASSERT_REFUSED(ap_session_open_on(plan, NULL, &transport, &err, &session), "rank 3 of 3");
}

Suite *test_suite(void) {
  Suite *suite = suite_create("transport");
  TCase *tests = model_case(suite);
  tcase_add_loop_test(tests, processes_with_their_own_rows_get_the_bits_of_threads, 0,
                      AP_COUNT(strategies));
  tcase_add_test(tests, a_wrong_or_failing_transport_is_named);
  return suite;
}
