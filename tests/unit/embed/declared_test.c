/* Declared ops train as the built-in ops that do the same, under every strategy. They run on the
 * target that AUTOPAR_TEST_TARGET names. */
#include <math.h>
#include <mlir-c/BuiltinAttributes.h>
#include <mlir-c/Dialect/IRDL.h>
#include <stdio.h>
#include <stdlib.h>

#include "autopar/op.h"
#include "tests/unit/embed/host.h"

enum { BATCH = 5, INNER = 6, OUTER = 7, WEIGHTS = INNER * OUTER };

static MlirValue build(ap_builder *b, const char *name, MlirValue x, MlirValue y) {
  return ap_build_op(b, name, y.ptr ? 2 : 1, (MlirValue[]){x, y}, 0, NULL, NULL);
}

static void project_gradient(const ap_gradient *g) {
  MlirValue both[2];
  ap_build_op(g->builder, "fw.project_grad", 3,
              (MlirValue[]){g->operands[0], g->operands[1], g->grad}, 0, NULL, both);
  g->grads[0] = both[0];
  g->grads[1] = both[1];
}

static void running_sum_gradient(const ap_gradient *g) {
  g->grads[0] = build(g->builder, "fw.running_sum_grad", g->grad, (MlirValue){0});
}

/* The gradient for the gate has the batch's shape, and is summed down for us. */
static void gate_gradient(const ap_gradient *g) {
  MlirStringRef name = mlirStringRefCreateFromCString("gain");
  MlirNamedAttribute gain = mlirNamedAttributeGet(mlirIdentifierGet(context, name),
                                                  mlirOperationGetAttributeByName(g->op, name));
  g->grads[0] =
      ap_build_op(g->builder, "fw.gate", 2, (MlirValue[]){g->grad, g->operands[1]}, 1, &gain, NULL);
  g->grads[1] =
      ap_build_op(g->builder, "fw.gate", 2, (MlirValue[]){g->grad, g->operands[0]}, 1, &gain, NULL);
}

/* Of the place of a row's largest element, its exponentials and its sum. */
static void row_gradient(const ap_gradient *g) {
  ck_assert(!g->grad.ptr && !g->result_grads[0].ptr && g->result.ptr == g->results[0].ptr);
  ++*(int *)g->user_data;
  g->grads[0] = ap_build_op(g->builder, "fw.row_grad", 3,
                            (MlirValue[]){g->results[1], g->result_grads[1], g->result_grads[2]}, 0,
                            NULL, NULL);
}

static int row_gradients;

static const ap_op_spec specs[] = {
    {.name = "fw.row",
     .rule = "bi->b:i64,bi,b",
     .whole = "i",
     .gradient = row_gradient,
     .user_data = &row_gradients,
     .kernel = "float sum = 0; ap_i64 best = 0;\n"
               "for (ap_i64 i = 0; i < n_i; i++) {\n"
               "  out1(i, ap_exp(in0(i))); sum += in0(i); best = in0(i) > in0(best) ? i : best;\n"
               "}\n"
               "out0(best); out2(sum);"},
    {.name = "fw.row_grad", .rule = "bi,bi,b->bi", .formula = "$0 * $1 + $2"},
    {.name = "fw.project",
     .rule = "bk, kn -> bn",
     .summed = "k",
     .linear = {1, 2},
     .is_heavy = true,
     .gradient = project_gradient,
     .kernel = "float sum = 0;\n"
               "for (ap_i64 k = 0; k < n_k; k++) sum += in0(k) * in1(k);\n"
               "out0(sum);"},
    {.name = "fw.project_grad",
     .rule = "bk,kn,bn->bk,kn",
     .summed = "bn",
     .is_heavy = true,
     .kernel = "for (ap_i64 b = 0; b < n_b; b++) {\n"
               "  float sum = 0;\n"
               "  for (ap_i64 n = 0; n < n_n; n++) sum += in2(b, n) * in1(n);\n"
               "  out0(b, sum);\n"
               "}\n"
               "for (ap_i64 n = 0; n < n_n; n++) {\n"
               "  float sum = 0;\n"
               "  for (ap_i64 b = 0; b < n_b; b++) sum += in2(b, n) * in0(b);\n"
               "  out1(n, sum);\n"
               "}"},
    {.name = "fw.running_sum",
     .rule = "...i->...i",
     .whole = "i",
     .linear = {1},
     .gradient = running_sum_gradient,
     .kernel = "float sum = 0; for (ap_i64 i = 0; i < n_i; i++) out0(i, sum += in0(i));"},
    {.name = "fw.running_sum_grad",
     .rule = "...i->...i",
     .whole = "i",
     .kernel = "float sum = 0; for (ap_i64 i = n_i - 1; i >= 0; i--) out0(i, sum += in0(i));"},
    {.name = "fw.gate",
     .rule = "...,...->...",
     .attributes = {"gain"},
     .gradient = gate_gradient,
     .formula = "$gain * $0 * $1"},
    {.name = "fw.number",
     .rule = "ij->jik:i64",
     .whole = "k",
     .attributes = {"k"},
     .kernel = "for (ap_i64 k = 0; k < $k; k++) out0(k, 100 * first_j + 10 * first_i + k);"},
    {.name = "fw.sum",
     .rule = "ij->",
     .summed = "ij",
     .kernel = "float b0 = 0, b1 = 1; const ap_i64 extent0 = 0, extent1 = 0;\n"
               "for (ap_i64 i = extent0; i < n_i; i++)\n"
               "  for (ap_i64 j = extent1; j < n_j; j++) b0 += b1 * in0(i, j);\n"
               "out0(b0);"},
    {.name = "fw.is_set", .rule = "...->...:i1", .formula = "$0 // any number but 0"},
    {.name = "fw.opaque", .rule = "bi->bi", .whole = "i"},
};

static void declare_all(void) {
  for (int i = 0; i < AP_COUNT(specs); i++)
    ASSERT_OK(ap_declare_op(context, &specs[i], &err));
}

static MlirModule model_with(const char *body) {
  char source[2048];
  snprintf(
      source, sizeof source,
      "!X = tensor<5x6xf32>\n!W = tensor<6x7xf32>\n!G = tensor<7xf32>\n!Y = tensor<5x7xf32>\n"
      "func.func @main(%%x: !X {ap.name = \"x\", ap.batch}, %%w: !W {ap.name = \"w\", ap.param},\n"
      "    %%g: !G {ap.name = \"g\", ap.param}) -> tensor<f32> {\n%s\n"
      "  %%t = ap.tanh %%y : (!Y) -> !Y\n"
      "  %%l = ap.reduce %%t {kind = \"mean\", dims = [0, 1]} : (!Y) -> tensor<f32>\n"
      "  return %%l : tensor<f32>\n}\n",
      body);
  return host_parse(source);
}

static const char declared_body[] =
    "%0 = fw.project %x, %w {ap.scope = \"a.0\"} : (!X, !W) -> !Y\n"
    "%1 = fw.running_sum %0 {ap.scope = \"a.0\"} : (!Y) -> !Y\n"
    "%y = fw.gate %1, %g {gain = 0.25, ap.scope = \"a.1\"} : (!Y, !G) -> !Y";
static const char builtin_body[] = "%0 = ap.matmul %x, %w : (!X, !W) -> !Y\n"
                                   "%r = ap.iota {dim = 0} : () -> tensor<7x7xi64>\n"
                                   "%c = ap.iota {dim = 1} : () -> tensor<7x7xi64>\n"
                                   "%b = ap.compare %r, %c {kind = \"le\"} : (tensor<7x7xi64>, "
                                   "tensor<7x7xi64>) -> tensor<7x7xi1>\n"
                                   "%u = ap.cast %b : (tensor<7x7xi1>) -> tensor<7x7xf32>\n"
                                   "%1 = ap.matmul %0, %u : (!Y, tensor<7x7xf32>) -> !Y\n"
                                   "%2 = ap.mul %1, %g : (!Y, !G) -> !Y\n"
                                   "%y = ap.scale %2 {factor = 0.25} : (!Y) -> !Y";

static ap_plan *compile(MlirModule module, const char *strategy) {
  const char *target = getenv("AUTOPAR_TEST_TARGET");
  char settings[256];
  snprintf(settings, sizeof settings, "target=%s %s", target ? target : "cpu", strategy);
  ap_plan *plan;
  ASSERT_OK(ap_compile_module(module, host_options(settings), &err, &plan));
  return plan;
}

/* The gradients of w and g, and then the loss. */
static void train(MlirModule module, const char *strategy, float *out_values) {
  char settings[200];
  snprintf(settings, sizeof settings, "optimizer=sgd %s", strategy);
  ap_plan *plan = compile(module, settings);
  ap_session *session = host_open(plan);
  float data[WEIGHTS];
  for (int i = 0; i < WEIGHTS; i++)
    data[i] = sinf(1.7F * (float)(i * i));
  static const int64_t item = sizeof(float);
  ASSERT_OK(ap_session_feed(session, host_tensor(plan, "x", AP_BINDING_INPUT), data + 3,
                            item * BATCH * INNER, &err));
  ASSERT_OK(ap_session_feed(session, host_tensor(plan, "w", AP_BINDING_PARAM), data, item * WEIGHTS,
                            &err));
  ASSERT_OK(ap_session_feed(session, host_tensor(plan, "g", AP_BINDING_PARAM), data + 9,
                            item * OUTER, &err));
  double loss;
  ASSERT_OK(ap_session_step(session, 0.1, &err, &loss));
  ASSERT_OK(ap_session_fetch(session, host_tensor(plan, "w", AP_BINDING_GRADIENT), out_values,
                             item * WEIGHTS, &err));
  ASSERT_OK(ap_session_fetch(session, host_tensor(plan, "g", AP_BINDING_GRADIENT),
                             out_values + WEIGHTS, item * OUTER, &err));
  out_values[WEIGHTS + OUTER] = (float)loss;
  ap_session_close(session);
  ap_plan_destroy(plan);
}

static const char *const strategies[] = {
    "",
    "mesh=dp=4 shard=x=dp,_ zero=3",
    "mesh=tp=4 shard=w=tp,_ shard=x=_,tp",
    "mesh=dp=2,tp=2 shard=x=dp,_ shard=w=_,tp micro-batches=2 recompute=a.*",
    "mesh=pp=2 pipeline-axis=pp micro-batches=3",
    "mesh=dp=2 shard=x=dp,_ amp=bf16",
};

static void assert_trains_alike(const char *builtin, const char *declared, const char *strategy) {
  float expected[WEIGHTS + OUTER + 1], actual[AP_COUNT(expected)];
  declare_all();
  train(model_with(builtin), "", expected);
  train(model_with(declared), strategy, actual);
  double norm = 0, gap = 0;
  for (int i = 0; i < AP_COUNT(expected); i++) {
    norm = hypot(norm, expected[i]);
    gap = hypot(gap, actual[i] - expected[i]);
  }
  ck_assert_double_gt(norm, 0.1);
  ck_assert_double_lt(gap, 1e-5 * norm);
}

START_TEST(declared_ops_train_as_built_in_ones) {
  assert_trains_alike(builtin_body, declared_body, strategies[_i]);
}
END_TEST

/* The loss needs both float results, or only one of them. */
START_TEST(each_result_of_an_op_has_its_gradient) {
  static const char *const uses[] = {"%u = ap.add %e, %c : (!Y, tensor<5x1xf32>) -> !Y",
                                     "%u = ap.neg %e : (!Y) -> !Y",
                                     "%u = ap.broadcast %c : (tensor<5x1xf32>) -> !Y"};
  static const char *const makers[] = {
      "%e = ap.exp %0 : (!Y) -> !Y\n"
      "%s = ap.reduce %0 {kind = \"sum\", dims = [1]} : (!Y) -> tensor<5xf32>",
      "%i, %e, %s = fw.row %0 {ap.scope = \"a.0\"} : (!Y) -> (tensor<5xi64>, !Y, tensor<5xf32>)"};
  char bodies[2][768];
  for (int i = 0; i < 2; i++)
    snprintf(bodies[i], sizeof bodies[i],
             "%%0 = fw.project %%x, %%w {ap.scope = \"a.0\"} : (!X, !W) -> !Y\n%s\n"
             "%%c = ap.reshape %%s : (tensor<5xf32>) -> tensor<5x1xf32>\n%s\n"
             "%%y = ap.mul %%u, %%g : (!Y, !G) -> !Y",
             makers[i], uses[_i % AP_COUNT(uses)]);
  row_gradients = 0;
  assert_trains_alike(bodies[0], bodies[1], strategies[_i / AP_COUNT(uses)]);
  ck_assert_int_eq(row_gradients, 1);
}
END_TEST

START_TEST(a_kernel_knows_where_its_slice_lies) {
  declare_all();
  ap_plan *plan =
      compile(host_parse("func.func @main(%x: tensor<5x3xbf16>) -> tensor<3x5x2xi64> {\n"
                         "  %0 = fw.number %x {k = 2} : (tensor<5x3xbf16>) -> tensor<3x5x2xi64>\n"
                         "  return %0 : tensor<3x5x2xi64>\n}"),
              "mesh=a=2,b=2 shard=arg0=a,b");
  ap_session *session = host_open(plan);
  int64_t numbers[3 * 5 * 2];
  double loss;
  ASSERT_OK(ap_session_feed_seeded(session, host_tensor(plan, "arg0", AP_BINDING_INPUT), &err));
  ASSERT_OK(ap_session_step(session, 0, &err, &loss));
  ASSERT_OK(ap_session_fetch(session, host_tensor(plan, "out0", AP_BINDING_RESULT), numbers,
                             sizeof numbers, &err));
  for (int i = 0; i < AP_COUNT(numbers); i++)
    ck_assert_int_eq(numbers[i], i / 10 * 100 + i / 2 % 5 * 10 + i % 2);
  ap_session_close(session);
  ap_plan_destroy(plan);
}
END_TEST

/* Past 256, bf16 has no odd numbers. */
START_TEST(a_kernel_reads_and_rounds_bf16) {
  declare_all();
  ap_plan *plan =
      compile(host_parse("func.func @main() -> tensor<3xf32> {\n"
                         "  %0 = ap.constant {value = dense<[256.0, 1.0, 2.0]> : tensor<3xbf16>} : "
                         "() -> tensor<3xbf16>\n"
                         "  %1 = fw.running_sum %0 : (tensor<3xbf16>) -> tensor<3xbf16>\n"
                         "  %2 = ap.cast %1 : (tensor<3xbf16>) -> tensor<3xf32>\n"
                         "  return %2 : tensor<3xf32>\n}"),
              "");
  ap_session *session = host_open(plan);
  float sums[3];
  double loss;
  ASSERT_OK(ap_session_step(session, 0, &err, &loss));
  ASSERT_OK(ap_session_fetch(session, host_tensor(plan, "out0", AP_BINDING_RESULT), sums,
                             sizeof sums, &err));
  ck_assert(sums[0] == 256 && sums[1] == 256 && sums[2] == 260);
  ap_session_close(session);
  ap_plan_destroy(plan);
}
END_TEST

static double loss_of(const char *source, const char *strategy, const float *x, int64_t bytes) {
  declare_all();
  ap_plan *plan = compile(host_parse(source), strategy);
  ap_session *session;
  double loss;
  ASSERT_OK(ap_session_open(plan, NULL, &err, &session));
  ASSERT_OK(ap_session_feed(session, host_tensor(plan, "arg0", AP_BINDING_INPUT), x, bytes, &err));
  ASSERT_OK(ap_session_step(session, 0, &err, &loss));
  ap_session_close(session);
  ap_plan_destroy(plan);
  return loss;
}

#define OF_SQUARE(op)                                                                              \
  "!X = tensor<3x3xf32>\n!B = tensor<3x3xi1>\nfunc.func @main(%x: !X) -> tensor<f32> {\n" op       \
  "\n%l = fw.sum %y : (!X) -> tensor<f32>\nreturn %l : tensor<f32>\n}"

START_TEST(a_kernels_own_names_hide_none_of_ours) {
  static const float x[] = {1, 2, 4, 8, 16, 32, 64, 128, 256};
  ck_assert_double_eq(
      loss_of(OF_SQUARE("%y = ap.neg %x : (!X) -> !X"), "mesh=a=2,b=2 shard=arg0=a,b", x, sizeof x),
      -511);
}
END_TEST

START_TEST(a_formula_may_end_in_a_comment_and_give_any_number_for_true) {
  static const float x[9] = {0.5F, 2, 256};
  ck_assert_double_eq(loss_of(OF_SQUARE("%b = fw.is_set %x : (!X) -> !B\n"
                                        "%y = ap.cast %b : (!B) -> !X"),
                              "", x, sizeof x),
                      3);
}
END_TEST

START_TEST(amp_does_not_round_a_declared_loss) {
  static const float x[9] = {[0] = 16, [4] = 1};
  ck_assert_double_eq(
      loss_of(OF_SQUARE("%y = ap.matmul %x, %x : (!X, !X) -> !X"), "amp=bf16", x, sizeof x), 257);
}
END_TEST

static void run_pass(MlirModule module, const char *name, const ap_options *options) {
  MlirPassManager manager = mlirPassManagerCreate(context);
  ASSERT_OK(ap_add_pass(mlirPassManagerGetAsOpPassManager(manager), name, options, &err));
  ASSERT_OK(ap_run_passes(manager, module, &err));
  mlirPassManagerDestroy(manager);
}

START_TEST(a_rule_alone_is_enough_for_layouts) {
  declare_all();
  MlirModule module = model_with("%0 = fw.project %x, %w : (!X, !W) -> !Y\n"
                                 "%y = fw.opaque %0 : (!Y) -> !Y");
  ap_plan *plan;
  ASSERT_REFUSED(ap_compile_module(module, NULL, &err, &plan),
                 "model.mlir:8:6: 'fw.opaque' cannot run");
  ASSERT_REFUSED(ap_compile_module(module, host_options("optimizer=sgd"), &err, &plan),
                 "'fw.opaque' has no gradient");
  run_pass(module, "ap-annotate", host_options("mesh=dp=2,tp=2 shard=x=dp,tp shard=w=tp,_"));
  run_pass(module, "ap-partition", NULL);
  char *text = host_print(module);
  ck_assert_msg(strstr(text, "_dp_all_sum_tp>\n") && strstr(text, "= fw.opaque %1"), "%s", text);
  host_parse(text);
  free(text);
}
END_TEST

/* MLIR's verifier knows nothing of the rule in either case. */
START_TEST(an_op_that_mlir_knows_otherwise_takes_part) {
  if (_i == 0) {
    mlirContextSetAllowUnregisteredDialects(context, true);
  } else {
    mlirDialectHandleLoadDialect(mlirGetDialectHandle__irdl__(), context);
    ck_assert(mlirLogicalResultIsSuccess(mlirLoadIRDLDialects(host_parse(
        "irdl.dialect @fw { irdl.operation @opaque {\n"
        "  %0 = irdl.any\n  %1 = irdl.any\n  irdl.operands(x: %0)\n  irdl.results(y: %1) } }"))));
  }
  declare_all();
  MlirModule module = model_with("%0 = \"fw.project\"(%x, %w) : (!X, !W) -> !Y\n"
                                 "%y = \"fw.opaque\"(%0) : (!Y) -> !Y");
  run_pass(module, "ap-annotate", host_options("mesh=dp=2 shard=x=dp,_"));
  run_pass(module, "ap-partition", NULL);
  ap_plan *plan;
  ASSERT_REFUSED(
      ap_compile_module(model_with("%y = \"fw.opaque\"(%x) : (!X) -> !Y"), NULL, &err, &plan),
      "'fw.opaque' gives 5x6xf32, but");
}
END_TEST

START_TEST(a_wrong_use_is_refused_by_the_parser) {
  static const char *const uses[][2] = {
      {"fw.project %x, %x : (!X, !X) -> !X", "has the sizes 6 and 5 for 'k'"},
      {"fw.gate %x, %x : (!X, !X) -> !X", "needs the attribute 'gain', a number"},
      {"fw.gate %x, %x {gain = \"1; boom()\"} : (!X, !X) -> !X", "'gain', a number"},
      {"fw.gate %x, %x {gian = 1.0} : (!X, !X) -> !X", "did you mean 'gain'"},
      {"fw.number %x : (!X) -> !X", "needs the attribute 'k', a size"},
      {"fw.opaque %x, %x : (!X, !X) -> !X", "takes 1 operands"},
  };
  declare_all();
  for (int i = 0; i < AP_COUNT(uses); i++) {
    char source[256];
    int size =
        snprintf(source, sizeof source,
                 "!X = tensor<5x6xf32>\nfunc.func @f(%%x: !X) { %%0 = %s\nreturn }", uses[i][0]);
    MlirModule module;
    ASSERT_REFUSED(ap_parse(context, source, (size_t)size, "m", &err, &module), uses[i][1]);
  }
}
END_TEST

START_TEST(a_wrong_declaration_is_refused) {
  static const struct {
    ap_op_spec spec;
    const char *cause;
  } cases[] = {
      {{.name = "op", .rule = "i->i"}, "dialect.op"},
      {{.name = "fw.", .rule = "i->i"}, "dialect.op"},
      {{.name = "ap.mine", .rule = "i->i"}, "autopar's or MLIR's own"},
      {{.name = "scf.mine", .rule = "i->i"}, "takes no new ones"},
      {{.name = "fw.gate", .rule = "i->i"}, "declared already"},
      {{.name = "fw.new"}, "needs a rule"},
      {{.name = "fw.new", .rule = "iJ->i"}, "or '->' at 'J->i'"},
      {{.name = "fw.new", .rule = "i:f64->i"}, "expected f32"},
      {{.name = "fw.new", .rule = "ij->i"}, "lacks 'j', so it must be whole or summed"},
      {{.name = "fw.new", .rule = "ii->i"}, "'i' twice"},
      {{.name = "fw.new", .rule = "i->ik"}, "no operand has 'k'"},
      {{.name = "fw.new", .rule = "...i->i"}, "results have '...'"},
      {{.name = "fw.new", .rule = "i->i,i,i,i,i"}, "4 results"},
      {{.name = "fw.new", .rule = "i->i", .whole = "j"}, "lacks the 'j' that `whole` lists"},
      {{.name = "fw.new", .rule = "i->i", .linear = {2}}, "an operand that it lacks"},
      {{.name = "fw.new", .rule = "i->i", .formula = "$1"}, "'$1' in its formula"},
      {{.name = "fw.new", .rule = "i->", .summed = "i", .formula = "$0"}, "write a kernel"},
  };
  declare_all();
  for (int i = 0; i < AP_COUNT(cases); i++)
    ASSERT_REFUSED(ap_declare_op(context, &cases[i].spec, &err), cases[i].cause);
  ASSERT_OK(ap_declare_op(context, &(ap_op_spec){.name = "fw.new", .rule = "i->i"}, &err));

  MlirContext other = mlirContextCreateWithThreading(false);
  ASSERT_OK(ap_declare_op(other, &specs[0], &err));
  mlirContextDestroy(other);
}
END_TEST

static void wrong_gradient(const ap_gradient *g) {
  g->grads[0] = g->user_data
                    ? ap_build_argument(g->builder, "z", AP_ARGUMENT_PLAIN, AP_F32, AP_NO_DIMS)
                    : ap_build_transpose(g->builder, g->grad, AP_DIMS(1, 0));
}

START_TEST(a_wrong_gradient_is_refused) {
  ap_op_spec spec = {.name = "fw.same", .rule = "...->...", .gradient = wrong_gradient};
  spec.user_data = _i ? &spec : NULL;
  ASSERT_OK(ap_declare_op(context, &spec, &err));
  MlirModule module = model_with("%0 = ap.matmul %x, %w : (!X, !W) -> !Y\n"
                                 "%y = fw.same %0 : (!Y) -> !Y");
  ap_plan *plan;
  ASSERT_REFUSED(ap_compile_module(module, host_options("optimizer=sgd"), &err, &plan),
                 _i ? "cannot add arguments" : "gradient of 'fw.same': it gives 7x5xf32");
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("declared ops");
  TCase *tests = host_case(suite);
  tcase_add_loop_test(tests, declared_ops_train_as_built_in_ones, 0, AP_COUNT(strategies));
  tcase_add_loop_test(tests, each_result_of_an_op_has_its_gradient, 0, 3 * AP_COUNT(strategies));
  tcase_add_test(tests, a_kernel_knows_where_its_slice_lies);
  tcase_add_test(tests, a_kernel_reads_and_rounds_bf16);
  tcase_add_test(tests, a_kernels_own_names_hide_none_of_ours);
  tcase_add_test(tests, a_formula_may_end_in_a_comment_and_give_any_number_for_true);
  tcase_add_test(tests, amp_does_not_round_a_declared_loss);
  tcase_add_test(tests, a_rule_alone_is_enough_for_layouts);
  tcase_add_loop_test(tests, an_op_that_mlir_knows_otherwise_takes_part, 0, 2);
  tcase_add_test(tests, a_wrong_use_is_refused_by_the_parser);
  tcase_add_test(tests, a_wrong_declaration_is_refused);
  tcase_add_loop_test(tests, a_wrong_gradient_is_refused, 0, 2);
  return suite;
}
