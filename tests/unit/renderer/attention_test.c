/* Attention and its gradients, against the definition. */
#include <math.h>

#include "tests/unit/renderer/draft.h"

typedef struct example {
  const char *name;
  dim batch, heads, kv_heads, queries;
  int64_t keys, depth, group;
  int64_t first_head, first_kv_head, first_query;
  const char *mask; /* for each dim of the scores, 'x' if the mask spans it */
  double hidden;    /* fills the mask's second row and its first 70 columns in the third */
  ap_dtype dtype;
  bool causal;
  bool is_permuted; /* each tensor has its dims in another order */
  double p;         /* of dropout */
} example;

static const example examples[] = {
    {"causal groups", {2}, {4}, {2}, {130}, 130, 64, 2, .causal = true},
    /* Several workers share its backward pass, by blocks of the keys. */
    {"one long row", {1}, {2}, {1}, {50}, 1100, 8, 2, .first_query = 1000, .causal = true},
    {"odd sizes", {1}, {2}, {2}, {7}, 67, 5, 1},
    {"one of each", {1}, {1}, {1}, {1}, 1, 1, 1, .causal = true},
    {"deep", {1}, {1}, {1}, {20}, 9, 300, 1},
    {"bf16", {1}, {2}, {1}, {70}, 70, 40, 2, .mask = "..xx", .dtype = AP_BF16, .causal = true},
    {"later queries",
     {1},
     {1},
     {1},
     {67, 70},
     200,
     16,
     1,
     .first_query = 70,
     .mask = "...x",
     .causal = true},
    {"later heads",
     {1, 2},
     {3},
     {3},
     {5},
     6,
     8,
     4,
     .first_head = 7,
     .first_kv_head = 1,
     .mask = "xx.x"},
    {"hidden rows", {2}, {2}, {1}, {6}, 80, 8, 2, .mask = "x.xx", .hidden = -INFINITY},
    {"rows under a finite mask", {1}, {1}, {1}, {6}, 80, 8, 1, .mask = "xxxx", .hidden = -1e30},
    {"a mask of rows", {1}, {2}, {2}, {66}, 3, 24, 1, .mask = ".xx."},
    {"no queries", {1}, {2}, {1}, {0, 4}, 4, 8, 2, .causal = true},
    {"no heads", {1}, {0, 2}, {1}, {4}, 4, 8, 2, .first_head = 2},
    {"permuted", {2}, {4}, {2}, {37}, 70, 16, 2, .causal = true, .is_permuted = true},
    {"permuted and uneven",
     {2, 3},
     {3, 4},
     {3, 4},
     {5, 9},
     7,
     6,
     1,
     .mask = "x.xx",
     .is_permuted = true},
    {"permuted bf16", {2, 3}, {4}, {2}, {33, 40}, 50, 24, 2, .dtype = AP_BF16, .is_permuted = true},
};

/* On a GPU these take tensor cores, in each of the ways in which the work is cut. */
static const example bf16_examples[] = {
    {"causal groups", {1}, {4}, {2}, {150}, 150, 64, 2, .causal = true},
    {"whole tiles", {1}, {1}, {1}, {128}, 192, 32, 1, .mask = "..xx"},
    {"odd sizes", {1}, {2}, {2}, {7}, 67, 5, 1, .mask = ".xxx"},
    {"one of each", {1}, {1}, {1}, {1}, 1, 1, 1, .causal = true},
    {"depth 128", {1}, {2}, {1}, {135}, 135, 128, 2, .causal = true, .is_permuted = true},
    {"depth 72", {1}, {1}, {1}, {40}, 33, 72, 1},
    {"depth 136", {1}, {1}, {1}, {20}, 40, 136, 1, .mask = "...x", .causal = true},
    {"depth 256", {1}, {1}, {1}, {20}, 19, 256, 1},
    {"too deep", {1}, {1}, {1}, {5}, 9, 264, 1},
    {"many planes", {5}, {2}, {2}, {130}, 9, 8, 1},
    {"later queries",
     {1},
     {1},
     {1},
     {67, 70},
     280,
     16,
     1,
     .first_query = 70,
     .mask = "...x",
     .causal = true},
    {"later heads",
     {1, 2},
     {3},
     {3},
     {5},
     6,
     8,
     4,
     .first_head = 7,
     .first_kv_head = 1,
     .mask = "xx.x"},
    {"hidden rows", {2}, {2}, {1}, {6}, 80, 8, 2, .mask = "x.xx", .hidden = -INFINITY},
    {"rows under a finite mask",
     {1},
     {1},
     {1},
     {6},
     80,
     8,
     1,
     .mask = "xxxx",
     .hidden = -0x1.fep127},
    {"no queries", {1}, {2}, {1}, {0, 4}, 4, 8, 2, .causal = true},
    {"no heads", {1}, {0, 2}, {1}, {4}, 4, 8, 2, .first_head = 2},
};

static const example dropout_examples[] = {
    {"f32", {2}, {2}, {1}, {35}, 70, 8, 2, .causal = true, .p = 0.25},
    {"bf16", {1}, {2}, {1}, {131}, 140, 64, 2, .mask = "...x", .dtype = AP_BF16, .p = 0.1},
    {"deep bf16", {1}, {1}, {1}, {33, 40}, 50, 96, 1, .dtype = AP_BF16, .causal = true, .p = 0.25},
};

enum { DROPOUT_ID = 5 };
static const ap_control dropout_control = {.step = 3, .seed = 11};

enum { Q, K, V, MASK, ROWS, OUT, LSE, DOUT, DQ, DK, DV, DSCORES, NUM_ROLES };

static int64_t mask_index(const example *e, const int64_t at[4], bool of_largest) {
  const dim dims[] = {e->batch, e->heads, e->queries, {e->keys}};
  int64_t index = 0;
  for (int i = 0; i < 4; i++)
    if (e->mask[i] == 'x')
      index = of_largest ? (index + 1) * room_of(dims[i]) - 1 : index * dims[i].size + at[i];
  return index;
}

static double dot(const double *a, const double *b, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; i++)
    sum += a[i] * b[i];
  return sum;
}

/* Returns the log-sum-exp. */
static double weigh(const example *e, double **x, int64_t at[4], const double *q, const double *k,
                    double *weights) {
  double top = -INFINITY, total = 0;
  for (at[3] = 0; at[3] < e->keys; at[3]++) {
    double score = dot(q, k + at[3] * e->depth, e->depth) / sqrt((double)e->depth);
    score += e->mask ? x[MASK][mask_index(e, at, false)] : 0;
    weights[at[3]] = e->causal && at[3] > e->first_query + at[2] ? -INFINITY : score;
    top = fmax(top, weights[at[3]]);
  }
  for (int64_t j = 0; j < e->keys; j++)
    total += weights[j] = top == -INFINITY ? 0 : exp(weights[j] - top);
  for (int64_t j = 0; j < e->keys && total > 0; j++)
    weights[j] /= total;
  return top + log(total);
}

static double dropout_factor(const example *e, double **x, int64_t row, int64_t key) {
  if (e->p == 0)
    return 1;
  int64_t draw = (int64_t)x[ROWS][row] * e->keys + key;
  return philox_uniform(&dropout_control, DROPOUT_ID, (uint64_t)draw) >= (float)e->p
             ? 1 / (1 - e->p)
             : 0;
}

static void attend_row(const example *e, double **x, int64_t row, double *weights) {
  int64_t plane = row / e->queries.size, depth = e->depth;
  int64_t at[4] = {plane / e->heads.size, plane % e->heads.size, row % e->queries.size};
  int64_t kv_head = (e->first_head + at[1]) / e->group - e->first_kv_head;
  int64_t first = (at[0] * e->kv_heads.size + kv_head) * e->keys * depth, own = row * depth;
  x[LSE][row] = weigh(e, x, at, x[Q] + own, x[K] + first, weights);
  for (int64_t c = 0; c < depth; c++)
    x[OUT][own + c] = x[DQ][own + c] = 0;
  for (int64_t j = 0; j < e->keys; j++) {
    double kept = weights[j] * dropout_factor(e, x, row, j);
    for (int64_t c = 0; c < depth; c++)
      x[OUT][own + c] += kept * x[V][first + j * depth + c];
  }
  /* The gradients see `out` only after it is rounded. */
  double delta = 0, scale = 1 / sqrt((double)depth);
  for (int64_t c = 0; c < depth; c++)
    delta += round_to(e->dtype, x[OUT][own + c]) * x[DOUT][own + c];
  for (int64_t j = 0, key = first; j < e->keys; j++, key += depth) {
    double factor = dropout_factor(e, x, row, j);
    double dscore = weights[j] * (factor * dot(x[DOUT] + own, x[V] + key, depth) - delta);
    x[DSCORES][row * e->keys + j] = dscore;
    for (int64_t c = 0; c < depth; c++) {
      x[DQ][own + c] += dscore * scale * x[K][key + c];
      x[DK][key + c] += dscore * scale * x[Q][own + c];
      x[DV][key + c] += weights[j] * factor * x[DOUT][own + c];
    }
  }
}

static int offset_cut(kernel_case *t, ap_extent extent, int64_t size, int64_t offset) {
  int cut = extent.cut != AP_NO_CUT || offset == 0 ? extent.cut : t->num_cuts++;
  if (cut != AP_NO_CUT)
    t->cuts[cut] = (ap_range){offset, size};
  return cut;
}

static void permute(const int64_t sizes[3], int64_t depth, ap_dim_order order, double *values) {
  int64_t rows = sizes[0] * sizes[1] * sizes[2];
  double *dense = allocate(rows * depth, sizeof *dense);
  memcpy(dense, values, (size_t)(rows * depth) * sizeof *dense);
  for (int64_t row = 0; row < rows; row++) {
    int64_t at[] = {row / sizes[2] / sizes[1], row / sizes[2] % sizes[1], row % sizes[2]}, to = 0;
    for (int i = 0; i < 3; i++)
      to = to * sizes[order.dims[i]] + at[order.dims[i]];
    memcpy(values + to * depth, dense + row * depth, (size_t)depth * sizeof *dense);
  }
}

static ap_dim_order store_permuted(const example *e, int role, tensor *x) {
  static const ap_dim_order orders[NUM_ROLES] = {
      [Q] = {{0, 2, 1}},    [K] = {{2, 0, 1}},  [V] = {{1, 0, 2}},  [OUT] = {{2, 1, 0}},
      [DOUT] = {{1, 2, 0}}, [DQ] = {{2, 0, 1}}, [DK] = {{0, 2, 1}}, [DV] = {{2, 1, 0}}};
  if (!e->is_permuted || orders[role].dims[0] == orders[role].dims[1])
    return (ap_dim_order){{0}};
  bool of_keys = role == K || role == V || role == DK || role == DV;
  const int64_t sizes[] = {e->batch.size, (of_keys ? e->kv_heads : e->heads).size,
                           of_keys ? e->keys : e->queries.size};
  permute(sizes, e->depth, orders[role], x->before);
  permute(sizes, e->depth, orders[role], x->expected);
  return orders[role];
}

static void render(kernel_case *t, const example *e, bool backward, tensor *const *tensors) {
  ap_attention a = {e->dtype, backward, e->causal, e->mask != NULL, backward && e->mask};
  for (int buffer = 0, role = 0; buffer < t->num_buffers; role++)
    if (tensors[role] == &t->buffers[buffer])
      a.orders[buffer++] = store_permuted(e, role, tensors[role]);
  for (int i = 0; e->mask && i < 4; i++)
    a.mask_spans[i] = e->mask[i] == 'x';
  a.batch = extent_of(t, e->batch), a.heads = extent_of(t, e->heads);
  a.kv_heads = extent_of(t, e->kv_heads), a.queries = extent_of(t, e->queries);
  a.keys = e->keys, a.depth = a.value_depth = e->depth, a.group = e->group;
  a.all_keys = e->keys;
  a.head_cut = offset_cut(t, a.heads, e->heads.size, e->first_head);
  a.kv_head_cut = offset_cut(t, a.kv_heads, e->kv_heads.size, e->first_kv_head);
  a.query_cut = offset_cut(t, a.queries, e->queries.size, e->first_query);
  a.num_cuts = t->num_cuts;
  a.has_dropout = e->p > 0, a.p = e->p, a.id = DROPOUT_ID;
  t->control = dropout_control;
  ap_error err;
  ASSERT_OK(tested_renderer()->attention(&a, &test_arena, &err, &t->launches));
}

static void add_kernel_case(const example *e, bool backward) {
  kernel_case *t = new_case(e->name), spare = {0};
  int64_t rows = room_of(e->batch) * room_of(e->heads) * room_of(e->queries);
  int64_t q = rows * e->depth, k = room_of(e->batch) * room_of(e->kv_heads) * e->keys * e->depth;
  int64_t mask = e->mask ? mask_index(e, (int64_t[4]){0}, true) + 1 : 0;
  const int64_t counts[NUM_ROLES] = {q, k, k, mask, rows, q, rows, q, q, k, k, rows * e->keys};
  tensor *tensors[NUM_ROLES];
  double *x[NUM_ROLES];
  for (int role = 0; role < NUM_ROLES; role++) {
    bool is_used = (backward || role <= LSE) && (e->mask || (role != MASK && role != DSCORES)) &&
                   (e->p > 0 || role != ROWS);
    kernel_case *owner = is_used ? t : &spare;
    tensors[role] = role == ROWS
                        ? add_tensor(owner, AP_I64, rows, 0, 1e10)
                        : add_tensor(owner, role == LSE ? AP_F32 : e->dtype, counts[role], -2, 2);
    x[role] = tensors[role]->expected;
  }
  for (int64_t i = e->keys; e->hidden != 0 && i < 2 * e->keys + 70; i++)
    tensors[MASK]->before[i] = x[MASK][i] = round_to(e->dtype, e->hidden);

  for (int64_t i = 0; i < e->batch.size * e->kv_heads.size * e->keys * e->depth; i++)
    x[DK][i] = x[DV][i] = 0;
  double *weights = allocate(e->keys, sizeof *weights);
  for (int64_t row = 0; row < e->batch.size * e->heads.size * e->queries.size; row++)
    attend_row(e, x, row, weights);

  /* Tensor cores take the weights and their gradients in bf16. */
  for (int role = backward ? DQ : OUT; role < NUM_ROLES; role++) {
    bool is_bf16 = tensors[role]->dtype == AP_BF16;
    tensors[role]->relative = is_bf16 ? 0x1p-8 : 2e-6;
    tensors[role]->absolute = is_bf16 && backward ? 0.02 : 1e-5;
  }
  for (int role = OUT; backward && role <= LSE; role++)
    for (int64_t i = 0; i < counts[role]; i++)
      tensors[role]->before[i] = x[role][i] = round_to(tensors[role]->dtype, x[role][i]);
  render(t, e, backward, tensors);
}

START_TEST(forward_and_backward) {
  for (int i = 0; i < 2 * AP_COUNT(examples); i++)
    add_kernel_case(&examples[i / 2], i % 2);
  run_cases();
}

START_TEST(bf16) {
  for (int i = 0; i < 2 * AP_COUNT(bf16_examples); i++) {
    example e = bf16_examples[i / 2];
    e.dtype = AP_BF16;
    add_kernel_case(&e, i % 2);
  }
  run_cases();
}

START_TEST(dropout) {
  for (int i = 0; i < 2 * AP_COUNT(dropout_examples); i++)
    add_kernel_case(&dropout_examples[i / 2], i % 2);
  run_cases();
}

Suite *test_suite(void) {
  Suite *suite = suite_create("attention");
  TCase *tests = add_test_case(suite);
  tcase_add_test(tests, forward_and_backward);
  tcase_add_test(tests, bf16);
  tcase_add_test(tests, dropout);
  return suite;
}
