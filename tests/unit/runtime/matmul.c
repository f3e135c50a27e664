/* Matmul instructions against a naive product, and how many gemm calls they become. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>

#include "runtime/device/cpu_gemm.h"
#include "runtime/device/product.h"
#include "runtime/host/elements.h"
#include "runtime/session/session.h"
#include "tests/unit/runtime/sketch.h"

enum { A, B, RESULT, LETTERS = 26, MOST_ELEMENTS = 4096 };

typedef struct product {
  const char *spec;
  int64_t sizes[LETTERS];
  char split; /* the letter that three ranks share, or 0 */
  ap_dtype dtype;
} product;

static const char *letters_of(const product *p, int tensor) {
  return tensor == A ? p->spec : tensor == B ? strchr(p->spec, ',') + 1 : strchr(p->spec, '>') + 1;
}

static bool is_letter(char c) { return c >= 'a' && c <= 'z'; }

static ap_type type_of(const product *p, int tensor, const ap_mesh *mesh) {
  ap_type type = {.dtype = p->dtype, .layout.mesh = mesh};
  for (const char *c = letters_of(p, tensor); is_letter(*c); c++) {
    type.layout.dims[type.rank] = *c == p->split ? ap_axes_one(0) : 0;
    type.shape[type.rank++] = p->sizes[*c - 'a'];
  }
  if (tensor == RESULT && p->split && !ap_layout_split_axes(&type.layout))
    type.layout.pending = 1;
  return type;
}

static int64_t index_in(const product *p, int tensor, const int64_t at[LETTERS]) {
  int64_t index = 0;
  for (const char *c = letters_of(p, tensor); is_letter(*c); c++)
    index = index * p->sizes[*c - 'a'] + at[*c - 'a'];
  return index;
}

/* Returns the number of products. */
static int64_t multiply_naively(const product *p, float data[][MOST_ELEMENTS], double *want) {
  int64_t total = 1;
  for (int letter = 0; letter < LETTERS; letter++)
    total *= strchr(p->spec, 'a' + letter) ? p->sizes[letter] : 1;
  for (int64_t i = 0; i < total; i++) {
    int64_t at[LETTERS] = {0}, rest = i;
    for (int letter = 0; letter < LETTERS; letter++)
      if (strchr(p->spec, 'a' + letter)) {
        at[letter] = rest % p->sizes[letter];
        rest /= p->sizes[letter];
      }
    want[index_in(p, RESULT, at)] += ap_element_get(p->dtype, data[A], index_in(p, A, at)) *
                                     ap_element_get(p->dtype, data[B], index_in(p, B, at));
  }
  return total;
}

static ap_status spoil_result(ap_session *session, ap_executor *e, void *garbage, ap_error *err) {
  (void)session;
  ap_region block = ap_bound_region(e, RESULT);
  int64_t bytes = ap_box_elements(&block.box) * ap_dtype_bytes(e->plan->types[RESULT].dtype);
  return e->device->table->write(e->device, block.data, garbage, bytes, err);
}

static int64_t count_gemms(const ap_plan *plan) {
  ap_error err;
  ap_library_call call;
  ap_product split;
  ASSERT_OK(ap_read_call(plan, plan->programs, plan->programs->instructions, 0, &err, &call));
  ASSERT_OK(ap_product_of(&call, &err, &split));
  int64_t gemms = 1;
  for (int i = 0; i < split.num_loops; i++)
    gemms *= split.loops[i].extent;
  return gemms;
}

/* Returns the number of rank 0's gemms. */
static int64_t check_product(const product *p, uint64_t *state) {
  static const char *const names[] = {"a", "b", "result"};
  static float data[RESULT + 1][MOST_ELEMENTS];
  sketch s = {0};
  const ap_mesh *mesh = sketch_mesh(&s, p->split ? "x3" : "x1", NULL);
  for (int tensor = A; tensor <= RESULT; tensor++)
    sketch_bind(&s, names[tensor], tensor == RESULT ? AP_BINDING_RESULT : AP_BINDING_INPUT,
                type_of(p, tensor, mesh));
  sketch_matmul(&s, p->spec, A, B, RESULT);
  ap_plan *plan = sketch_finish(&s);
  ap_session *session = sketch_open(plan, 0);
  ap_error err;
  int64_t count = 0, item = ap_dtype_bytes(p->dtype);
  for (int tensor = A; tensor <= RESULT; tensor++) {
    count = ap_type_elements(&plan->types[tensor]);
    ck_assert_int_le(count, MOST_ELEMENTS);
    for (int64_t i = 0; i < count; i++)
      ap_element_set(p->dtype, data[tensor], i, (double)test_random(state, 3) - 1);
    ASSERT_OK(tensor == RESULT
                  ? ap_session_each_rank(session, spoil_result, data[tensor], &err)
                  : ap_session_feed(session, tensor, data[tensor], count * item, &err));
  }
  double loss, want[MOST_ELEMENTS] = {0};
  ASSERT_OK(ap_session_step(session, 0, &err, &loss));
  ASSERT_OK(ap_session_fetch(session, RESULT, data[RESULT], count * item, &err));
  int64_t flops = 2 * multiply_naively(p, data, want), wrong = 0;
  for (int64_t i = 0; i < count; i++)
    wrong += ap_element_get(p->dtype, data[RESULT], i) != want[i];
  ck_assert_msg(wrong == 0, "%s is wrong in %d elements", p->spec, (int)wrong);

  ap_forecast forecast = {.plan = plan};
  for (int64_t rank = 0; rank < plan->world_size; rank++) {
    ap_figures predicted;
    ASSERT_OK(ap_forecast_rank(&forecast, rank, &err, &predicted));
    ck_assert_int_eq(session->ranks[rank].counted.matmul_flops, predicted.matmul_flops);
    flops -= predicted.matmul_flops;
  }
  ck_assert_int_eq(flops, 0);
  int64_t calls = count_gemms(plan);
  ap_arena_release(&forecast.arena);
  ap_session_close(session);
  ap_plan_destroy(plan);
  return calls;
}

static const struct {
  const char *spec;
  int64_t calls; /* when b=2, h=3, s=m=4, k=5, n=6, and o and p have size 1 */
} forms[] = {
    {"mk,kn->mn", 1},   {"km,nk->mn", 1},      {"bsk,nk->bsn", 1},     {"bsn,bsk->nk", 1},
    {"bsn,nk->bsk", 1}, {"bsk,bsn->kn", 1},    {"mk,kn->nm", 1},       {"bhmk,bhnk->bhmn", 1},
    {"mk,bkn->bmn", 1}, {"bkm,kn->bmn", 1},    {"bomk,phkn->bhmn", 2}, {"bhmk,hkn->bhmn", 2},
    {"bmk,bkn->mn", 2}, {"bhmk,bhmn->hkn", 2}, {"bhmk,bhkn->bomn", 3}, {"bmk,bnk->opmn", 2},
    {"mkb,kbn->mn", 1}, {"mbk,nbk->nbm", 2},
};

static product make_product(const char *spec) {
  product p = {.spec = spec};
  for (const char *size = "b2h3s4m4k5n6o1p1"; *size; size += 2)
    p.sizes[size[0] - 'a'] = size[1] - '0';
  return p;
}

START_TEST(each_form_takes_few_calls) {
  uint64_t state = 1;
  for (int i = 0; i < AP_COUNT(forms); i++) {
    product p = make_product(forms[i].spec);
    int64_t calls = check_product(&p, &state);
    ck_assert_msg(calls <= forms[i].calls, "%s takes %d calls", p.spec, (int)calls);
  }
}
END_TEST

/* Three ranks cut these sizes into blocks that are often short or empty. */
START_TEST(random_sizes_and_splits_are_right) {
  static const char varied[] = "bhsmkn";
  uint64_t state = 2;
  for (int round = 0; round < 15 * AP_COUNT(forms); round++) {
    product p = make_product(forms[round % AP_COUNT(forms)].spec);
    for (const char *c = varied; *c; c++)
      p.sizes[*c - 'a'] = test_random(&state, 20) == 0 ? 0 : 1 + test_random(&state, 5);
    p.split = varied[test_random(&state, (int64_t)strlen(varied))];
    if (!strchr(p.spec, p.split))
      p.split = 0;
    p.dtype = test_random(&state, 3) == 0 ? AP_BF16 : AP_F32;
    check_product(&p, &state);
  }
}
END_TEST

/* More workers than this machine may have take their turns here. An element that two of them, or
 * none, computed would not have grown by exactly one product. */
START_TEST(any_number_of_workers_covers_the_result_once) {
  enum { M = 70, N = 45, MOST_BATCH = 50 };
  static float a[MOST_BATCH * M], b[N], result[MOST_BATCH * M * N];
  ap_error err;
  for (int i = 0; i < AP_COUNT(a); i++)
    a[i] = b[i % N] = 1;
  for (int64_t batch = 1; batch <= MOST_BATCH; batch += batch < 6 ? 1 : 22)
    for (int64_t workers = 1; workers <= 12; workers++) {
      ap_gemm g = {.accumulate = true,
                   .m = M,
                   .n = N,
                   .k = 1,
                   .batch = batch,
                   .a = a,
                   .b = b,
                   .result = result,
                   .a_row_stride = 1,
                   .b_row_stride = N,
                   .result_row_stride = N,
                   .a_batch_stride = M,
                   .result_batch_stride = (int64_t)M * N};
      ASSERT_OK(ap_cpu_gemm_prepare(&g, &err));
      memset(result, 0, sizeof result);
      for (int64_t worker = 0; worker < workers; worker++)
        ck_assert(ap_cpu_gemm_run(&g, worker, workers, NULL));
      int64_t wrong = 0;
      for (int i = 0; i < AP_COUNT(result); i++)
        wrong += result[i] != (float)(i < batch * M * N);
      ck_assert_int_eq(wrong, 0);
    }
}
END_TEST

static volatile sig_atomic_t signals_handled, has_left_the_stack;
static uintptr_t stack_top;

static void note_stack(int number) {
  (void)number;
  signals_handled++;
  if (stack_top - (uintptr_t)__builtin_frame_address(0) > 1 << 20)
    has_left_the_stack = 1;
}

/* At these sizes, oneDNN moves the stack pointer into the heap. */
START_TEST(signal_handlers_run_on_the_stack_during_products) {
  enum { M = 32, N = 512, K = 512, SIGNALS = 200 };
  static float a[M * K], b[K * N], result[M * N];
  ap_gemm g = {.m = M,
               .n = N,
               .k = K,
               .batch = 1,
               .a = a,
               .b = b,
               .result = result,
               .a_row_stride = K,
               .b_row_stride = N,
               .result_row_stride = N};
  ap_error err;
  ASSERT_OK(ap_cpu_gemm_prepare(&g, &err));
  stack_top = (uintptr_t)__builtin_frame_address(0);
  ck_assert_int_eq(sigaction(SIGPROF, &(struct sigaction){.sa_handler = note_stack}, NULL), 0);
  struct timeval period = {.tv_usec = 1000};
  ck_assert_int_eq(setitimer(ITIMER_PROF, &(struct itimerval){period, period}, NULL), 0);
  bool ran = true;
  while (ran && signals_handled < SIGNALS)
    ran = ap_cpu_gemm_run(&g, 0, 1, NULL);
  setitimer(ITIMER_PROF, &(struct itimerval){0}, NULL);
  ck_assert(ran);
  ck_assert(!has_left_the_stack);
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("matmul");
  TCase *tests = tcase_create("matmul");
  tcase_set_timeout(tests, 240);
  tcase_add_test(tests, each_form_takes_few_calls);
  tcase_add_test(tests, random_sizes_and_splits_are_right);
  tcase_add_test(tests, any_number_of_workers_covers_the_result_once);
  tcase_add_test(tests, signal_handlers_run_on_the_stack_during_products);
  suite_add_tcase(suite, tests);
  return suite;
}
