/* Attention through cuDNN against a reference in double, and each reason for the fallback. */
#include <math.h>
#include <stdlib.h>

#include "runtime/cuda/calls/attention_graph.h"
#include "runtime/host/elements.h"
#include "tests/gpu/calls/attention_cases.h"
#include "tests/gpu/calls/attention_reference.h"
#include "tests/gpu/calls/caller.h"

/* Of a tensor's largest element. The weights and the results are each rounded to bf16. */
#define TOLERANCE 0.015
#define LOWEST_BF16 (-0x1.fep127)

enum { PLAIN, GROUPED, PADDED, LAST_QUERIES = 5, HALF_A_GROUP = 7 };

static ap_error err;
static caller gpu;

typedef struct trial {
  const attention_case *source;
  ap_library_call calls[2]; /* forward and backward */
  attention_values wanted;
  void *memory[NUM_ROLES], *ids[2];
} trial;

/* What padding adds to a score. The last stands for several values in one row. */
static const double hiding_values[] = {-INFINITY, -9984, -0x1p30, LOWEST_BF16, 0x1p30, NAN};

/* Hides a leading part of each row of the mask, as left padding does: all of the first row, none
 * of the second, and some of the others. A mask without keys is hidden in every third row. */
static void fill_mask(const ap_strided *mask, double hidden, double *values) {
  static const double mixed[] = {-INFINITY, -0x1p40, LOWEST_BF16, -0x1p40, -0x1p41};
  int64_t keys = ap_dim_named(mask, 'k').extent;
  for (int64_t i = 0; i < ap_strided_elements(mask); i++) {
    int64_t row = i / keys, padding = row % 3 == 0 ? keys : row % 3 == 1 ? 0 : keys * 2 / 3;
    if (i % keys < padding)
      values[i] = isnan(hidden) ? mixed[i % AP_COUNT(mixed)] : hidden;
  }
}

/* The first row has documents on either side of the shortest that cuDNN gets, and then padding. In
 * the second an id comes back, and in the third a query has no key. The fourth is one document. */
static double id_at(int64_t row, int64_t token, bool of_query) {
  int64_t id = 1 + (token >= 3) + (token >= 67) + (token >= 130) + (token >= 131);
  if (row == 0)
    return token < 225 ? (double)id : 0;
  return row == 1                              ? (double)(id % 3)
         : row == 2 && of_query && token == 40 ? 9
         : row == 2                            ? (double)id
                                               : 7;
}

static void give_ids(trial *t, const ap_strided *tensors) {
  for (int side = 0; side < 2; side++) {
    double *ids = t->wanted.ids[side] = caller_values(&gpu, &tensors[side]);
    for (int64_t i = 0; i < ap_strided_elements(&tensors[side]); i++)
      ids[i] = id_at(i / t->source->keys, i % t->source->keys, side == 0);
    t->ids[side] = caller_upload(&gpu, &tensors[side], ids);
  }
}

static void start(trial *t, const attention_case *source, double hidden) {
  *t = (trial){.source = source,
               .calls = {attention_call(source, false), attention_call(source, true)}};
  t->wanted.causal = source->causal;
  uint64_t state = 1;
  for (int role = 0, buffer = 0; role < NUM_ROLES; role++) {
    if (role == MASK && !source->mask)
      continue;
    if (role == OUT && source->has_documents) {
      give_ids(t, &t->calls[true].tensors[buffer]);
      buffer += 2;
    }
    const ap_strided *tensor = &t->calls[true].tensors[buffer++];
    double *values = t->wanted.values[role] = caller_values(&gpu, tensor);
    bool is_given = role <= MASK || role == DOUT;
    t->wanted.tensors[role] = *tensor;
    for (int64_t i = 0; is_given && i < ap_strided_elements(tensor); i++)
      values[i] = caller_random(&state) * (role <= K ? 2 : 1);
    if (role == MASK)
      fill_mask(tensor, hidden, values);
    /* Padding often has no gradient. */
    for (int64_t i = 0; role == DOUT && i < ap_strided_elements(tensor); i++)
      values[i] *= i / source->depth % 5 != 2;
    t->memory[role] = caller_upload(&gpu, tensor, is_given ? values : NULL);
  }
  attention_reference(&t->wanted);
}

static ap_status prepare(const ap_library_call *call, bool backward, prepared_call *out_call) {
  return caller_prepare(&gpu, backward ? AP_ATTENTION_BACKWARD : AP_ATTENTION, call, &err,
                        out_call);
}

static void list_data(const trial *t, bool backward, void **out_data) {
  for (int role = 0; role < (backward ? NUM_ROLES : DOUT); role++) {
    for (int side = 0; role == OUT && side < 2 && t->ids[side]; side++)
      *out_data++ = t->ids[side];
    if (t->memory[role])
      *out_data++ = t->memory[role];
  }
  *out_data = caller_allocate(&gpu, t->calls[backward].workspace_bytes);
}

static void run(const trial *t, bool backward) {
  prepared_call call;
  void *data[AP_MAX_CALL_TENSORS + 1];
  ASSERT_OK(prepare(&t->calls[backward], backward, &call));
  list_data(t, backward, data);
  ASSERT_OK(caller_run(&gpu, call, data, 0, &err));
}

/* The largest error of an element; infinite for a NaN. */
static double error_of(const trial *t, int role) {
  const ap_strided *tensor = &t->wanted.tensors[role];
  const double *wanted = t->wanted.values[role];
  const double *found = caller_download(&gpu, tensor, t->memory[role]);
  double largest = 0, worst = 0;
  for (int64_t i = 0; i < ap_strided_elements(tensor); i++) {
    /* lse is an f32, of any magnitude. */
    double unit = role == LSE ? 0.01 + fabs(wanted[i]) * 1e-4 : 1;
    double error = found[i] == wanted[i] ? 0 : fabs(found[i] - wanted[i]) / unit;
    worst = isnan(error) ? INFINITY : fmax(worst, error);
    largest = role == LSE ? 1 : fmax(largest, fabs(wanted[i]));
  }
  return worst == 0 ? 0 : worst / largest;
}

static void expect_right(const trial *t, int first, int last) {
  for (int role = first; role <= last; role++) {
    double error = error_of(t, role);
    ck_assert_msg(error <= TOLERANCE, "%s: tensor %d is off by %g", t->source->name, role, error);
  }
}

/* As if the generated kernel had made the forward pass. */
static void give_forward_results(trial *t) {
  for (int role = OUT; role <= LSE; role++)
    t->memory[role] = caller_upload(&gpu, &t->wanted.tensors[role], t->wanted.values[role]);
}

START_TEST(both_passes_are_right) {
  setenv("FAKE_GPU_CAPABILITY", "90", 1);
  for (int i = 0; i < (attention_cases[_i].mask ? AP_COUNT(hiding_values) : 1); i++) {
    trial t;
    caller_open(&gpu);
    start(&t, &attention_cases[_i], hiding_values[i]);
    int capability = ((ap_cuda_device *)gpu.device)->gpu->capability;
    if (has_engine(t.source, false, capability)) {
      run(&t, false);
      expect_right(&t, OUT, LSE);
    }
    if (has_engine(t.source, true, capability)) {
      run(&t, true);
      expect_right(&t, DQ, DV);
      give_forward_results(&t);
      run(&t, true);
      expect_right(&t, DQ, DV);
    }
    caller_close(&gpu);
  }
}

START_TEST(a_captured_call_replays) {
  trial t, warm_up;
  prepared_call calls[2];
  void *data[2][NUM_ROLES + 1];
  caller_open(&gpu);
  start(&t, &attention_cases[HALF_A_GROUP], -0x1p30);
  start(&warm_up, t.source, 0);
  for (int backward = 0; backward < 2; backward++) {
    ASSERT_OK(prepare(&t.calls[backward], backward, &calls[backward]));
    list_data(&warm_up, backward, data[backward]);
    ASSERT_OK(caller_run(&gpu, calls[backward], data[backward], 0, &err));
    list_data(&t, backward, data[backward]);
  }
  const ap_gpu_table *table = gpu.device->table->gpu;
  ap_step_graph *graph;
  ASSERT_OK(table->begin_capture(gpu.device, &err));
  for (int backward = 0; backward < 2; backward++)
    ASSERT_OK(caller_run(&gpu, calls[backward], data[backward], 0, &err));
  ASSERT_OK(table->end_capture(gpu.device, &err, &graph));
  ck_assert(isinf(error_of(&t, OUT)));
  for (int replay = 0; replay < 2; replay++) {
    ASSERT_OK(table->replay(gpu.device, graph, &err));
    expect_right(&t, OUT, LSE);
    expect_right(&t, DQ, DV);
  }
  table->drop_graph(gpu.device, graph);
  caller_close(&gpu);
}

static void swap_heads_and_rows(ap_strided *tensor) {
  ap_strided_dim *dims = tensor->dims;
  dims[1].stride = dims[3].extent;
  dims[2].stride = dims[1].extent * dims[3].extent;
}

/* Each makes a graph that is valid, and not the one that the tensors need. */
START_TEST(a_wrong_graph_gives_a_wrong_number) {
  static const struct {
    int source, role;
  } faults[] = {{PLAIN, OUT}, {PLAIN, DK}, {GROUPED, OUT}, {LAST_QUERIES, DQ}, {HALF_A_GROUP, DV}};
  trial t;
  caller_open(&gpu);
  start(&t, &attention_cases[faults[_i].source], -INFINITY);
  bool backward = faults[_i].role > DOUT;
  ap_library_call *call = &t.calls[backward];
  if (_i == 0)
    swap_heads_and_rows(&call->tensors[K]);
  else if (_i == 1)
    swap_heads_and_rows(&call->tensors[DK - 1]);
  else if (_i == 2)
    call->numbers[AP_ATTENTION_CAUSAL] = 0;
  else if (_i == 3)
    call->tensors[Q].dims[2].offset--;
  else
    call->tensors[Q].dims[1].offset = 0;
  if (backward)
    give_forward_results(&t);
  run(&t, backward);
  ck_assert_double_gt(error_of(&t, faults[_i].role), 3 * TOLERANCE);
  caller_close(&gpu);
}

/* The graph alone, on the true mask and lse, shows what the kernels around it are for. */
START_TEST(hidden_rows_are_wrong_without_the_mask_kernels) {
  bool backward = _i;
  trial t;
  caller_open(&gpu);
  start(&t, &attention_cases[PADDED], backward ? -0x1p30 : -INFINITY);
  if (backward)
    give_forward_results(&t);
  ap_cudnn cudnn;
  ap_attention_pieces pieces;
  ap_cudnn_graph graph = {.target = {.cudnn = &cudnn, .capability = 80}};
  ASSERT_OK(ap_cudnn_load(&err, &cudnn));
  ASSERT_OK(AP_CUDNN_CALL(&cudnn, &err, cudnnCreate, &graph.target.handle));
  ASSERT_OK(ap_attention_read(&t.calls[backward], backward, &err, &pieces));
  ASSERT_OK(ap_attention_compile(&pieces.at[0], &graph, &err));
  void *slots[AP_NUM_SLOTS] = {[AP_SLOT_SAFE_MASK] = t.memory[MASK],
                               [AP_SLOT_SAFE_LSE] = t.memory[LSE]};
  memcpy((void *)slots, (void *)t.memory, sizeof t.memory);
  for (int slot = AP_SLOT_ROW_SUMS; slot < AP_NUM_SLOTS; slot++)
    slots[slot] = caller_allocate(&gpu, t.calls[backward].workspace_bytes);
  CUstream stream = ((ap_cuda_device *)gpu.device)->streams[AP_STREAM_COMPUTE].handle;
  ASSERT_OK(ap_cudnn_run(&graph, stream, slots, slots[AP_SLOT_ENGINE], &err));
  ck_assert_double_gt(error_of(&t, backward ? DV : OUT), 1);

  /* The stand-in also minds what a GPU would only answer with a fault or a race. */
  ASSERT_REFUSED(ap_cudnn_run(&graph, stream, slots, slots[AP_SLOT_Q], &err), "BAD_PARAM");
  void *const wrong[] = {NULL, (char *)slots[AP_SLOT_DOUT] + 2, (char *)slots[AP_SLOT_DOUT] + 256,
                         slots[backward ? AP_SLOT_DQ : AP_SLOT_OUT]};
  for (int i = 0; i < AP_COUNT(wrong); i++) {
    slots[AP_SLOT_Q] = wrong[i];
    ASSERT_REFUSED(ap_cudnn_run(&graph, stream, slots, slots[AP_SLOT_ENGINE], &err), "BAD_PARAM");
  }
  ap_cudnn_release(&graph);
  cudnn.cudnnDestroy(graph.target.handle);
  caller_close(&gpu);
}

static const struct {
  const char *variable, *value;
  bool backward;
  attention_case source;
  const char *note; /* NULL if cuDNN takes it */
} machines[] = {
#define SMALL(keys, depth, ...) {.name = "", 1, 2, 2, 8, keys, depth, __VA_ARGS__}
    {.variable = "AUTOPAR_CUDNN",
     "/no/libcudnn.so.9",
     false,
     SMALL(8, 8),
     "found no cuDNN at AUTOPAR_CUDNN"},
    {.variable = "FAKE_CUDNN_LACKS_PARTS", "1", false, SMALL(8, 8), "SUBLIBRARY_LOADING_FAILED"},
    {.variable = "FAKE_CUDNN_VERSION", "8907", false, SMALL(8, 8), "found cuDNN 8.9.7 in "},
    {.variable = "FAKE_CUDNN_VERSION",
     "91001",
     false,
     SMALL(8, 8),
     "; cuDNN 9.10.2 or later is needed"},
    {.variable = "FAKE_CUDNN_VERSION", "91002", false, SMALL(8, 8)},
    {.variable = "FAKE_CUDNN_VERSION", "91500", true, SMALL(8, 8), "cuDNN 9.15.0 can give NaN"},
    {.variable = "FAKE_CUDNN_VERSION", "91500", true, SMALL(128, 8)},
    {.variable = "FAKE_GPU_CAPABILITY",
     "75",
     false,
     SMALL(8, 8),
     "needs sm_80 or later, and this is sm_75"},
    {.variable = "FAKE_GPU_CAPABILITY", "80", true, SMALL(8, 256), "a depth up to 128 on sm_80"},
    {.variable = "FAKE_GPU_CAPABILITY", "90", true, SMALL(8, 256)},
    {.variable = "FAKE_GPU_CAPABILITY",
     "80",
     false,
     {.name = "", 1, 2, 2, 70, 70, 16, .has_documents = true},
     "takes documents on sm_90"},
    {.variable = "FAKE_CUDNN_ENGINES", "0", false, SMALL(8, 8), "has no engine for it on sm_80"},
    {.variable = "FAKE_CUDNN_ENGINES",
     "1",
     true,
     SMALL(8, 8),
     "bytes of workspace for it, and the plan"},
    {.variable = "FAKE_CUDNN_ENGINES", "2", false, SMALL(8, 8)},
    {.variable = "FAKE_CUDNN_ENGINES",
     "2",
     false,
     SMALL(8, 8, .deterministic = true),
     "repeats bit for bit"},
    {.variable = "FAKE_CUDNN_ENGINES", "3", false, SMALL(8, 8, .deterministic = true)},
};

START_TEST(a_machine_that_cannot_asks_for_the_fallback) {
  setenv(machines[_i].variable, machines[_i].value, 1);
  caller_open(&gpu);
  ap_library_call call = attention_call(&machines[_i].source, machines[_i].backward);
  prepared_call prepared;
  ap_status status = prepare(&call, machines[_i].backward, &prepared);
  if (machines[_i].note) {
    ASSERT_REFUSED(status, machines[_i].note);
    ck_assert_int_eq(status, AP_UNAVAILABLE);
  } else {
    ASSERT_OK(status);
  }
  caller_close(&gpu);
}

/* A plan comes from a file, so its calls need not be ones that the compiler makes. */
START_TEST(a_call_that_does_not_fit_is_refused) {
  const ap_library_call good = attention_call(&attention_cases[HALF_A_GROUP], true);
  ap_library_call call;
  ap_attention_pieces read;
#define EXPECT(change, status, words)                                                              \
  call = good;                                                                                     \
  change;                                                                                          \
  ASSERT_REFUSED(ap_attention_read(&call, true, &err, &read), words);                              \
  ck_assert_int_eq(ap_attention_read(&call, true, &err, &read), status)
  EXPECT(call.num_read--, AP_INVALID, "cannot read 6 tensors and write 4");
  EXPECT(call.tensors[DV].dims[2].extent--, AP_INVALID, "tensor 9 of an attention");
  EXPECT(call.tensors[V].letters[2] = 'x', AP_INVALID, "tensor 2 of an attention");
  EXPECT(call.tensors[MASK].letters[3] = 'K', AP_INVALID, "tensor 3 of an attention");
  EXPECT(call.tensors[LSE].dtype = AP_BF16, AP_INVALID, "tensor 5 of an attention");
  EXPECT(call.tensors[K].dims[2].offset = 2, AP_INVALID, "lacks the key/value heads");
  EXPECT(call.tensors[Q].dims[1].offset = 3, AP_UNAVAILABLE, "share their key/value heads");
  EXPECT(call.tensors[OUT].dims[3].stride = 2, AP_UNAVAILABLE, "in the order");
  EXPECT(call.workspace_bytes = 256, AP_UNAVAILABLE, "the plan leaves 256");
  EXPECT(call.tensors[Q].dims[2].offset = INT32_MAX, AP_UNAVAILABLE, "fewer than 2^31 tokens");
}

START_TEST(the_compiler_says_why_it_makes_no_call) {
  static const struct {
    attention_case source;
    bool takes_forward;
  } refused[] = {
      {.source = {.name = "takes bf16", 1, 2, 2, 8, 8, 8, .is_f32 = true}},
      {.source = {.name = "dropout", 1, 2, 2, 8, 8, 8, .has_dropout = true}},
      {.source = {.name = "64 tokens or more", 1, 2, 2, 63, 63, 16, .has_documents = true}},
      {.source = {.name = "multiple of 16", 1, 2, 2, 64, 64, 24, .has_documents = true}},
      {.source =
           {.name = "without a mask", 1, 2, 2, 64, 64, 16, .mask = "k", .has_documents = true}},
      {.source = {.name = "a query for each key",
                  1,
                  2,
                  2,
                  128,
                  128,
                  16,
                  .split = "q",
                  .parts = 2,
                  .has_documents = true}},
      {.source = {.name = "multiple of 8", 1, 2, 2, 8, 8, 20}},
      {.source = {.name = "up to 256", 1, 2, 2, 8, 8, 264}},
      {.source = {.name = "single query", 1, 2, 2, 1, 8, 8}},
      {.source = {.name = "single query or key", 1, 2, 2, 8, 1, 8}},
      {.source =
           {.name = "share their key/value heads", 1, 6, 2, 8, 8, 8, .split = "h", .parts = 3}},
      {.source = {.name = "fit no GPU", 4, 1, 1, 1 << 30, 1 << 30, 8, .mask = "q"}},
      {.source =
           {.name = "mask needs a gradient", 1, 2, 2, 8, 8, 8, .mask = "k", .wants_dmask = true},
       true},
      {.source = {.name = "--deterministic", 1, 2, 2, 8, 8, 8, .deterministic = true}, true},
  };
  for (int i = 0; i < AP_COUNT(refused); i++)
    for (int backward = 0; backward < 2; backward++) {
      const attention_case *source = &refused[i].source;
      ap_call_request request = attention_request(source, backward, true);
      if (refused[i].takes_forward && !backward)
        ck_assert_msg(request.name && !request.refusal, "%s", source->name);
      else
        ck_assert_msg(!request.name && strstr(request.refusal, source->name), "%s", source->name);
      request = attention_request(source, backward, false);
      ck_assert(!request.name && !request.refusal);
    }
}

Suite *test_suite(void) {
  Suite *suite = suite_create("attention");
  TCase *tests = caller_case(suite);
  tcase_add_loop_test(tests, both_passes_are_right, 0, num_attention_cases);
  tcase_add_test(tests, a_captured_call_replays);
  tcase_add_loop_test(tests, a_wrong_graph_gives_a_wrong_number, 0, 5);
  tcase_add_test(tests, a_call_that_does_not_fit_is_refused);
  tcase_add_test(tests, the_compiler_says_why_it_makes_no_call);
  if (is_on_stand_ins()) {
    tcase_add_loop_test(tests, hidden_rows_are_wrong_without_the_mask_kernels, 0, 2);
    tcase_add_loop_test(tests, a_machine_that_cannot_asks_for_the_fallback, 0, AP_COUNT(machines));
  }
  return suite;
}
