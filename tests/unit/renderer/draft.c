/* A builder of fused loops, and an interpreter of them that takes one element at a time. */
#include "tests/unit/renderer/draft.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

static double nan_max(double a, double b) { return isnan(a) || a > b ? a : b; }
static double nan_min(double a, double b) { return isnan(a) || a < b ? a : b; }

static double check_index(kernel_case *t, double value, double bound) {
  if (value >= 0 && value < bound)
    return value;
  t->expected_control =
      (ap_control){.faulted = 1, .fault_value = (int64_t)value, .fault_bound = (int64_t)bound};
  return 0;
}

/* Written as in the paper that defines it, with rounds of two 64-bit products. */
double philox_uniform(const ap_control *control, uint64_t id, uint64_t index) {
  uint32_t x[4] = {(uint32_t)index, index >> 32, (uint32_t)id, (uint32_t)control->step};
  for (uint32_t round = 0; round < 10; round++) {
    uint64_t low = UINT64_C(0xD2511F53) * x[0], high = UINT64_C(0xCD9E8D57) * x[2];
    x[0] = (uint32_t)(high >> 32) ^ x[1] ^ ((uint32_t)control->seed + round * 0x9E3779B9);
    x[2] = (uint32_t)(low >> 32) ^ x[3] ^ ((uint32_t)(control->seed >> 32) + round * 0xBB67AE85);
    x[1] = (uint32_t)high;
    x[3] = (uint32_t)low;
  }
  return ldexp(x[0] >> 8, -24);
}

#define FORMULAS(X)                                                                                \
  X(SAME, "$0", a)                                                                                 \
  X(TO_FLOAT, "(float)$0", (float)a)                                                               \
  X(ADD, "$0 + $1", a + b)                                                                         \
  X(SUB, "$0 - $1", a - b)                                                                         \
  X(MUL, "$0 * $1", (a * b))                                                                       \
  X(DIV, "$0 / $1", a / b)                                                                         \
  X(LESS, "$0 < $1", a < b)                                                                        \
  X(EQUAL, "$0 == $1", a == b)                                                                     \
  X(SELECT, "$0 ? $1 : $2", a != 0 ? b : c)                                                        \
  X(EXP, "ap_exp($0)", exp(a))                                                                     \
  X(LOG, "ap_log($0)", log(a))                                                                     \
  X(SQRT, "ap_sqrt($0)", sqrt(a))                                                                  \
  X(TANH, "ap_tanh($0)", tanh(a))                                                                  \
  X(ERF, "ap_erf($0)", erf(a))                                                                     \
  X(SIN, "ap_sin($0)", fabs(a) < 0x1p29 ? sin(a) : NAN)                                            \
  X(COS, "ap_cos($0)", fabs(a) < 0x1p29 ? cos(a) : NAN)                                            \
  X(FLOOR, "ap_floor($0)", floor(a))                                                               \
  X(MAX, "ap_max($0, $1)", nan_max(a, b))                                                          \
  X(MIN, "ap_min($0, $1)", nan_min(a, b))                                                          \
  X(RATE, "control->learning_rate", t->control.learning_rate)                                      \
  X(POWER, "ap_power($0, control->step)", pow(a, (double)t->control.step))                         \
  X(UNIFORM, "ap_uniform(control, $0, $1)", philox_uniform(&t->control, a, b))                     \
  X(CHECK, "ap_check_index(control, $0, $1)", check_index(t, a, b))

#define AS_NAME(name, text, value) name,
#define AS_TEXT(name, text, value) text,
#define AS_CASE(name, text, value)                                                                 \
  case name:                                                                                       \
    return (value);

enum { FORMULAS(AS_NAME) LITERAL };

ap_extent extent_of(kernel_case *t, dim d) {
  if (!d.largest)
    return (ap_extent){d.size, AP_NO_CUT};
  ck_assert_int_lt(t->num_cuts, MAX_CASE_CUTS);
  t->cuts[t->num_cuts] = (ap_range){d.largest, d.size};
  return (ap_extent){d.largest, t->num_cuts++};
}

draft *new_draft(const char *name) {
  draft *d = allocate(1, sizeof *d);
  d->kernel_case = new_case(name);
  d->loops = (ap_loops){.buffers = d->buffers, .nodes = d->nodes, .sinks = d->sinks};
  d->loops.accumulators = d->accumulators;
  d->loops.passes = d->passes;
  return d;
}

void add_row_dim(draft *d, dim size) {
  d->loops.rows[d->loops.num_row_dims++] = extent_of(d->kernel_case, size);
}

static int add_buffer(draft *d, const tensor *x) {
  d->buffers[d->loops.num_buffers] = (ap_kernel_buffer){x->dtype, x->count};
  return d->loops.num_buffers++;
}

int input(draft *d, ap_dtype dtype, int64_t count, double low, double high) {
  d->loops.num_read++;
  return add_buffer(d, add_tensor(d->kernel_case, dtype, count, low, high));
}

int output(draft *d, ap_dtype dtype, int64_t count, double absolute) {
  tensor *x = add_tensor(d->kernel_case, dtype, count, 77, 77);
  x->relative = dtype == AP_F32 ? 0x1p-23 : dtype == AP_BF16 ? 0x1p-7 : 0;
  x->absolute = absolute;
  return add_buffer(d, x);
}

void plant(draft *d, int buffer, int64_t index, double value) {
  tensor *x = &d->kernel_case->buffers[buffer];
  x->before[index] = x->expected[index] = value;
}

ap_kernel_pass *begin_once(draft *d) {
  ck_assert_int_lt(d->loops.num_passes, MAX_PASSES);
  ap_kernel_pass *pass = &d->passes[d->loops.num_passes++];
  *pass = (ap_kernel_pass){.first_node = d->loops.num_nodes, .first_sink = d->num_sinks};
  pass->end.cut = AP_NO_CUT;
  return pass;
}

ap_kernel_pass *begin_loop(draft *d, int64_t begin, ap_extent end) {
  ap_kernel_pass *pass = begin_once(d);
  pass->is_loop = true;
  pass->begin = begin;
  pass->end = end;
  return pass;
}

static int add_node(draft *d, ap_node node) {
  ck_assert_int_lt(d->loops.num_nodes, MAX_NODES);
  d->passes[d->loops.num_passes - 1].num_nodes++;
  d->nodes[d->loops.num_nodes] = node;
  return d->loops.num_nodes++;
}

static void add_sink(draft *d, ap_sink sink) {
  ck_assert_int_lt(d->num_sinks, MAX_SINKS);
  d->passes[d->loops.num_passes - 1].num_sinks++;
  d->sinks[d->num_sinks++] = sink;
}

int leaf(draft *d, ap_node_kind kind, int number) {
  ap_dtype dtype = kind == AP_NODE_ACCUMULATOR ? d->accumulators[number].dtype : AP_I64;
  return add_node(d, (ap_node){kind, dtype, kind == AP_NODE_COLUMN, .number = number});
}

/* A formula's `number`, which renderers ignore, is its place in FORMULAS. */
int formula_of(draft *d, ap_dtype dtype, const char *text, const int *args) {
  static const char *const known[] = {FORMULAS(AS_TEXT)};
  ap_node node = {AP_NODE_FORMULA, dtype, .formula = text};
  while (node.number < LITERAL && strcmp(known[node.number], text) != 0)
    node.number++;
  for (; *args >= 0; args++) {
    node.args[node.num_args++] = *args;
    node.varying |= d->nodes[*args].varying;
  }
  return add_node(d, node);
}

int integer(draft *d, int64_t value) {
  const char *text = ap_arena_printf(&test_arena, "%" PRId64, value);
  ck_assert_ptr_nonnull(text);
  return FORMULA(d, AP_I64, text, -1);
}

ap_access row_of(draft *d, int buffer, int row, ap_extent width) {
  bool is_cut = width.cut != AP_NO_CUT;
  int size = is_cut ? leaf(d, AP_NODE_CUT_EXTENT, width.cut) : integer(d, width.largest);
  return (ap_access){buffer, FORMULA(d, AP_I64, "$0 * $1", row, size), 1,
                     is_cut ? 1 : width.largest};
}

ap_access element_of(int buffer, int index) { return (ap_access){buffer, index, 0, 1}; }

int load(draft *d, ap_access access) {
  bool varying = access.stride != 0 || d->nodes[access.base].varying;
  return add_node(
      d, (ap_node){AP_NODE_LOAD, d->buffers[access.buffer].dtype, varying, .access = access});
}

void store(draft *d, ap_access access, int node) { add_sink(d, (ap_sink){node, -1, access}); }

void add_to(draft *d, int accumulator, int node) {
  add_sink(d, (ap_sink){.node = node, .accumulator = accumulator});
}

int accumulate(draft *d, ap_reduction reduction, int node) {
  ap_dtype dtype = d->nodes[node].dtype;
  ck_assert_int_lt(d->loops.num_accumulators, MAX_ACCUMULATORS);
  d->accumulators[d->loops.num_accumulators] =
      (ap_accumulator){dtype == AP_BF16 ? AP_F32 : dtype, reduction};
  add_to(d, d->loops.num_accumulators, node);
  return d->loops.num_accumulators++;
}

typedef struct machine {
  const draft *d;
  int64_t rows[AP_MAX_DIMS], column;
  double values[MAX_NODES];
  double *accumulators;
} machine;

static int64_t size_of(const draft *d, ap_extent extent) {
  return extent.cut == AP_NO_CUT ? extent.largest : d->kernel_case->cuts[extent.cut].extent;
}

static double *place_of(const machine *m, ap_access access) {
  tensor *x = &m->d->kernel_case->buffers[access.buffer];
  int64_t index = (int64_t)m->values[access.base] + m->column * access.stride;
  if (index < 0 || index >= x->count)
    ck_abort_msg("%s: the draft leaves buffer %d", m->d->kernel_case->name, access.buffer);
  return &x->expected[index];
}

static double evaluate(const machine *m, const ap_node *node) {
  kernel_case *t = m->d->kernel_case;
  switch (node->kind) {
  case AP_NODE_ROW:
    return (double)m->rows[node->number];
  case AP_NODE_COLUMN:
    return (double)m->column;
  case AP_NODE_CUT_OFFSET:
    return (double)t->cuts[node->number].offset;
  case AP_NODE_CUT_EXTENT:
    return (double)t->cuts[node->number].extent;
  case AP_NODE_LOAD:
    return *place_of(m, node->access);
  case AP_NODE_ACCUMULATOR:
    return m->accumulators[node->number];
  case AP_NODE_FORMULA:
    break;
  }
  double a = m->values[node->args[0]], b = m->values[node->args[1]], c = m->values[node->args[2]];
  switch (node->number) {
    FORMULAS(AS_CASE)
  default:
    return strtod(node->formula, NULL);
  }
}

static double identity_of(ap_accumulator a) {
  if (a.reduction == AP_SUM || a.dtype == AP_I1)
    return a.reduction == AP_MIN;
  double far = a.dtype == AP_I64 ? 0x1p63 : INFINITY;
  return a.reduction == AP_MAX ? -far : far;
}

static void run_nodes(machine *m, const ap_kernel_pass *pass, bool varying) {
  for (int i = pass->first_node; i < pass->first_node + pass->num_nodes; i++) {
    const ap_node *node = &m->d->nodes[i];
    if (node->varying != varying)
      continue;
    double value = evaluate(m, node);
    m->values[i] = node->dtype == AP_BF16 ? round_to(AP_BF16, value) : value;
  }
}

static void run_sinks(machine *m, const ap_kernel_pass *pass) {
  for (int i = 0; i < pass->num_sinks; i++) {
    const ap_sink *sink = &m->d->sinks[pass->first_sink + i];
    double value = m->values[sink->node];
    if (sink->accumulator < 0) {
      *place_of(m, sink->access) = value;
      continue;
    }
    double *state = &m->accumulators[m->d->loops.reduced_rows ? m->column : sink->accumulator];
    ap_reduction how = m->d->accumulators[sink->accumulator].reduction;
    *state = how == AP_SUM ? *state + value : (how == AP_MAX ? nan_max : nan_min)(*state, value);
  }
}

static void run_row(machine *m) {
  const draft *d = m->d;
  for (const ap_kernel_pass *pass = d->passes; pass < d->passes + d->loops.num_passes; pass++) {
    int64_t end = pass->is_loop ? size_of(d, pass->end) : 1;
    run_nodes(m, pass, false);
    for (m->column = pass->begin; m->column < end; m->column++) {
      run_nodes(m, pass, true);
      run_sinks(m, pass);
    }
  }
}

static void interpret(const draft *d) {
  const ap_loops *loops = &d->loops;
  double of_row[MAX_ACCUMULATORS],
      *result = d->kernel_case->buffers[loops->num_buffers - 1].expected;
  int64_t rows = 1, columns = size_of(d, d->passes->end), results = columns;
  for (int i = 0; i < loops->num_row_dims; i++) {
    rows *= size_of(d, loops->rows[i]);
    results *= loops->reduced_rows >> i & 1 ? 1 : size_of(d, loops->rows[i]);
  }
  for (int64_t i = 0; loops->reduced_rows && i < results; i++)
    result[i] = identity_of(d->accumulators[0]);
  machine m = {.d = d};
  for (int64_t row = 0; row < rows; row++) {
    int64_t rest = row, first_result = 0, stride = columns;
    for (int i = AP_MAX_DIMS - 1; i >= 0; i--) {
      int64_t size = i < loops->num_row_dims ? size_of(d, loops->rows[i]) : 1;
      m.rows[i] = rest % size;
      rest /= size;
      if (!(loops->reduced_rows >> i & 1)) {
        first_result += m.rows[i] * stride;
        stride *= size;
      }
    }
    for (int a = 0; a < loops->num_accumulators; a++)
      of_row[a] = identity_of(d->accumulators[a]);
    m.accumulators = loops->reduced_rows ? result + first_result : of_row;
    run_row(&m);
  }
}

void finish(draft *d) {
  ap_error err;
  d->loops.num_cuts = d->kernel_case->num_cuts;
  ASSERT_OK(tested_renderer()->loops(&d->loops, &test_arena, &err, &d->kernel_case->launches));
  interpret(d);
}
