/* autopar's dialects and passes in a caller's context and pass manager. */
#include <mlir-c/BuiltinTypes.h>
#include <mlir-c/Diagnostics.h>
#include <mlir-c/Transforms.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "autopar/builder.h"
#include "autopar/compiler.h"
#include "tests/unit/embed/host.h"

static const char model[] =
    "func.func @main(%x: tensor<6x4xf32> {ap.name = \"x\", ap.batch},\n"
    "    %w: tensor<4x3xf32> {ap.name = \"w\", ap.param}, %idle: tensor<2xf32> {ap.param})\n"
    "    -> tensor<f32> {\n"
    "  %0 = ap.matmul %x, %w : (tensor<6x4xf32>, tensor<4x3xf32>) -> tensor<6x3xf32>\n"
    "  %1 = ap.reduce %0 {kind = \"mean\", dims = [0, 1]} : (tensor<6x3xf32>) -> tensor<f32>\n"
    "  return %1 : tensor<f32>\n"
    "}\n";
static const char strategy[] = "mesh=dp=2 shard=x=dp,_ optimizer=sgd";

static bool is(MlirStringRef text, const char *expected) {
  return mlirStringRefEqual(text, mlirStringRefCreateFromCString(expected));
}

static void run_until(MlirModule module, const ap_options *options, const char *last) {
  MlirPassManager manager = mlirPassManagerCreate(context);
  const char *name = "";
  for (int i = 0; strcmp(name, last) != 0; i++) {
    name = ap_pipeline_pass(options, i);
    ck_assert_ptr_nonnull(name);
    ASSERT_OK(ap_add_pass(mlirPassManagerGetAsOpPassManager(manager), name, options, &err));
  }
  ASSERT_OK(ap_run_passes(manager, module, &err));
  mlirPassManagerDestroy(manager);
}

/* Takes the plan. */
static char *report_of(ap_plan *plan) {
  char *report;
  ASSERT_OK(ap_plan_report(plan, AP_ALL_RANKS, 0, &err, &report));
  ap_plan_destroy(plan);
  return report;
}

static void assert_is_the_models_plan(ap_plan *plan) {
  ap_plan *expected;
  ASSERT_OK(ap_compile(model, strlen(model), "m", host_options(strategy), &err, &expected));
  char *reports[] = {report_of(plan), report_of(expected)};
  /* A plan from passes that ran alone does not know their flags. */
  ck_assert_str_eq(strstr(reports[0], "\"ranks\""), strstr(reports[1], "\"ranks\""));
  ck_assert_ptr_nonnull(strstr(reports[0], "all_reduce"));
  free(reports[0]);
  free(reports[1]);
}

START_TEST(the_list_follows_the_rewrites) {
  static const char *const stages[][2] = {{"ap-autodiff", "ap.reshard"},
                                          {"ap-reshard-op", "ap.all_reduce"}};
  MlirModule module = host_parse(model);
  run_until(module, host_options(strategy), stages[_i][0]);
  ap_param_grad *list;
  int64_t count;
  ASSERT_OK(ap_read_param_grads(module, &err, &list, &count));
  ck_assert_int_eq(count, 2);
  ck_assert(is(list[0].name, "w") && is(list[1].name, "arg2"));
  ck_assert_int_eq(mlirBlockArgumentGetArgNumber(list[0].param), 1);
  ck_assert(is(mlirIdentifierStr(mlirOperationGetName(mlirOpResultGetOwner(list[0].grad))),
               stages[_i][1]));
  ck_assert(mlirValueIsNull(list[1].grad));
  free(list);
}
END_TEST

START_TEST(stock_passes_fit_between_ours) {
  MlirModule module = host_parse(model);
  const ap_options *options = host_options(strategy);
  MlirPassManager manager = mlirPassManagerCreate(context);
  for (int i = 0; ap_pipeline_pass(options, i); i++) {
    mlirPassManagerAddOwnedPass(manager, mlirCreateTransformsCSE());
    mlirPassManagerAddOwnedPass(manager, mlirCreateTransformsCanonicalizer());
    ASSERT_OK(ap_add_pass(mlirPassManagerGetAsOpPassManager(manager), ap_pipeline_pass(options, i),
                          options, &err));
  }
  ASSERT_OK(ap_run_passes(manager, module, &err));
  mlirPassManagerDestroy(manager);
  ap_param_grad *list;
  int64_t count;
  ASSERT_REFUSED(ap_read_param_grads(module, &err, &list, &count), "read it before that pass");
  ap_plan *plan;
  ASSERT_OK(ap_plan_from_module(module, options, &err, &plan));
  assert_is_the_models_plan(plan);
}
END_TEST

static void fail_on_text(MlirStringRef text, void *unused) {
  (void)unused;
  ck_abort_msg("%.*s", (int)text.length, text.data);
}

START_TEST(a_textual_pipeline_names_our_passes) {
  ap_register_passes();
  ap_register_passes();
  MlirModule module = host_parse(model);
  MlirPassManager manager = mlirPassManagerCreate(context);
  MlirStringRef text = mlirStringRefCreateFromCString(
      "builtin.module(ap-pipeline{mesh=dp=2 shard=x=dp,_ optimizer=sgd})");
  ck_assert(mlirLogicalResultIsSuccess(
      mlirParsePassPipeline(mlirPassManagerGetAsOpPassManager(manager), text, fail_on_text, NULL)));
  ASSERT_OK(ap_run_passes(manager, module, &err));
  mlirPassManagerDestroy(manager);
  ap_plan *plan;
  ASSERT_OK(ap_plan_from_module(module, NULL, &err, &plan));
  assert_is_the_models_plan(plan);
}
END_TEST

START_TEST(a_built_module_compiles_and_stays_as_it_was) {
  ap_builder *b;
  ASSERT_OK(ap_builder_create_in(context, &err, &b));
  MlirValue x = ap_build_argument(b, "x", AP_ARGUMENT_BATCH, AP_F32, AP_DIMS(6, 4));
  MlirValue w = ap_build_argument(b, "w", AP_ARGUMENT_PARAM, AP_F32, AP_DIMS(4, 3));
  ap_build_argument(b, "arg2", AP_ARGUMENT_PARAM, AP_F32, AP_DIMS(2));
  MlirValue y = ap_build_matmul(b, x, w, false, false);
  ap_build_result(b, "out0", ap_build_reduce(b, y, AP_REDUCE_MEAN, AP_DIMS(0, 1), false));
  MlirModule module;
  ASSERT_OK(ap_builder_finish_module(b, &err, &module));
  ap_builder_destroy(b);
  char *before = host_print(module);
  ap_plan *plan;
  ASSERT_OK(ap_compile_module(module, host_options(strategy), &err, &plan));
  char *after = host_print(module);
  ck_assert_str_eq(before, after);
  mlirModuleDestroy(module);
  assert_is_the_models_plan(plan);
  free(before);
  free(after);
}
END_TEST

START_TEST(a_builders_error_has_the_callers_place) {
  ap_builder *b;
  MlirModule module;
  ASSERT_OK(ap_builder_create(&err, &b));
  ASSERT_REFUSED(ap_builder_finish_module(b, &err, &module), "ap_builder_create_in");
  MlirValue x = ap_build_argument(b, "x", AP_ARGUMENT_BATCH, AP_F32, AP_DIMS(6, 4));
  ap_builder_set_location(b, "net.py", 12, 5);
  ap_build_matmul(b, x, x, false, false);
  ASSERT_REFUSED(ap_builder_finish_module(b, &err, &module), "net.py:12:5: ap.matmul: cannot");
  ap_builder_destroy(b);
}
END_TEST

static MlirLogicalResult count_diagnostic(MlirDiagnostic diagnostic, void *count) {
  (void)diagnostic;
  ++*(int *)count;
  return mlirLogicalResultSuccess();
}

START_TEST(a_builder_refuses_a_missing_name) {
  ap_builder *b;
  MlirModule module;
  ASSERT_OK(ap_builder_create_in(context, &err, &b));
  ap_build_result(b, _i ? NULL : "y",
                  ap_build_argument(b, _i ? "x" : NULL, AP_ARGUMENT_PLAIN, AP_F32, AP_NO_DIMS));
  ASSERT_REFUSED(ap_builder_finish_module(b, &err, &module), "needs a name");
  ap_builder_destroy(b);
}
END_TEST

START_TEST(the_reference_needs_no_options) {
  static const char source[] = "func.func @f(%x: tensor<f32>) -> tensor<f32> {\n"
                               "  return %x : tensor<f32>\n}";
  ap_plan *plan;
  ASSERT_OK(ap_compile_reference(source, sizeof source - 1, "f.mlir", NULL, &err, &plan));
  ap_plan_destroy(plan);
}
END_TEST

START_TEST(errors_are_returned_and_reach_no_handler) {
  int heard = 0;
  mlirContextAttachDiagnosticHandler(context, count_diagnostic, &heard, NULL);
  MlirModule module;
  ASSERT_REFUSED(ap_parse(context, "\nap.mush", 8, "bad.mlir", &err, &module), "bad.mlir:2:1");
  module = host_parse(model);
  ap_plan *plan;
  ASSERT_REFUSED(ap_plan_from_module(module, NULL, &err, &plan), "run --ap-lower-to-plan first");
  MlirPassManager manager = mlirPassManagerCreate(context);
  MlirOpPassManager top = mlirPassManagerGetAsOpPassManager(manager);
  ASSERT_REFUSED(ap_add_pass(top, "ap-fold-reshards", NULL, &err), "mean 'ap-fold-reshard'");
  ASSERT_REFUSED(ap_add_pipeline(mlirPassManagerGetNestedUnder(
                                     manager, mlirStringRefCreateFromCString("func.func")),
                                 NULL, &err),
                 "builtin.module");
  ASSERT_OK(ap_add_pipeline(top, host_options("mesh=dp=2 shard=x=pp,_"), &err));
  ASSERT_REFUSED(ap_run_passes(manager, module, &err), "no axis 'pp'");
  ck_assert_int_eq(heard, 0);

  /* Run by the caller, a pass reports as any other does. */
  ck_assert(
      mlirLogicalResultIsFailure(mlirPassManagerRunOnOp(manager, mlirModuleGetOperation(module))));
  ck_assert_int_eq(heard, 1);
  mlirPassManagerDestroy(manager);
}
END_TEST

START_TEST(what_a_caller_has_broken_is_refused) {
  MlirModule module = host_parse(model);
  MlirOperation function = mlirBlockGetFirstOperation(mlirModuleGetBody(module));
  MlirOperation product =
      mlirBlockGetFirstOperation(mlirRegionGetFirstBlock(mlirOperationGetRegion(function, 0)));
  mlirOperationSetOperand(product, 1, mlirOperationGetOperand(product, 0));
  ap_plan *plan;
  ASSERT_REFUSED(ap_compile_module(module, NULL, &err, &plan), "model.mlir:4:8: 'ap.matmul'");

  MlirContext other = mlirContextCreateWithThreading(false);
  MlirPassManager manager = mlirPassManagerCreate(other);
  ASSERT_REFUSED(ap_run_passes(manager, host_parse(model), &err), "not of the module's context");
  mlirPassManagerDestroy(manager);
  mlirContextDestroy(other);
}
END_TEST

START_TEST(a_damaged_plan_module_is_refused) {
  static const char *const cases[][2] = {
      {"%0 = plan.buffer at 0 bytes 4 binds 7", "binds a tensor that the plan lacks"},
      {"plan.job \"F\" micro_batch 0 chunk 0 repeats 3 {}", "repeats a job"},
      {"plan.job \"\" micro_batch 0 chunk 0 {}", "a kind of one letter"},
      {"plan.header \"cpu\"", "cannot be in a program"},
      {"plan.job \"F\" micro_batch 0 chunk 0 { plan.header \"cpu\" }", "cannot be in a job"},
  };
  char source[512];
  snprintf(source, sizeof source,
           "ap.mesh @m axes = [] shape = []\nplan.header \"cpu\"\n"
           "plan.program [@m] arena 4 { %s }",
           cases[_i][0]);
  ap_plan *plan;
  ASSERT_REFUSED(ap_plan_from_module(host_parse(source), NULL, &err, &plan), cases[_i][1]);
}
END_TEST

static void *compile_alone(void *options) {
  ap_error own;
  ap_plan *plan;
  return ap_compile(model, strlen(model), "m", options, &own, &plan) == AP_OK ? plan : NULL;
}

START_TEST(threads_compile_side_by_side) {
  pthread_t threads[4];
  const ap_options *options = host_options(strategy);
  for (int i = 0; i < AP_COUNT(threads); i++)
    ck_assert_int_eq(pthread_create(&threads[i], NULL, compile_alone, (void *)options), 0);
  for (int i = 0; i < AP_COUNT(threads); i++) {
    void *plan;
    ck_assert_int_eq(pthread_join(threads[i], &plan), 0);
    ck_assert_ptr_nonnull(plan);
    assert_is_the_models_plan(plan);
  }
}
END_TEST

START_TEST(a_plan_explains_itself) {
  ap_plan *plan;
  char *text;
  ASSERT_OK(ap_compile_module(host_parse(model), host_options(strategy), &err, &plan));
  ASSERT_REFUSED(ap_plan_explain(plan, "net", 2, &err, &text), "ranks 0 to 1");
  ASSERT_OK(ap_plan_explain(plan, "net", AP_ALL_RANKS, &err, &text));
  ck_assert_ptr_nonnull(strstr(text, "the gradient of w"));
  ck_assert_ptr_null(ap_plan_warning(plan, 0));
  free(text);
  ap_plan_destroy(plan);
  ASSERT_OK(ap_compile_module(host_parse(model), host_options("mesh=tp=2"), &err, &plan));
  ck_assert_ptr_nonnull(ap_plan_warning(plan, 0));
  ap_plan_destroy(plan);
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("passes in a caller's context");
  TCase *tests = host_case(suite);
  tcase_add_loop_test(tests, the_list_follows_the_rewrites, 0, 2);
  tcase_add_test(tests, stock_passes_fit_between_ours);
  tcase_add_test(tests, a_textual_pipeline_names_our_passes);
  tcase_add_test(tests, a_built_module_compiles_and_stays_as_it_was);
  tcase_add_test(tests, a_builders_error_has_the_callers_place);
  tcase_add_loop_test(tests, a_builder_refuses_a_missing_name, 0, 2);
  tcase_add_test(tests, the_reference_needs_no_options);
  tcase_add_test(tests, errors_are_returned_and_reach_no_handler);
  tcase_add_test(tests, what_a_caller_has_broken_is_refused);
  tcase_add_loop_test(tests, a_damaged_plan_module_is_refused, 0, 5);
  tcase_add_test(tests, threads_compile_side_by_side);
  tcase_add_test(tests, a_plan_explains_itself);
  return suite;
}
