/* The parts of the command that need no compiler: flags, input files and --check. */
#include <stdlib.h>

#include "tests/unit/runtime/sketch.h"
#include "tools/autopar/compare.h"

/* `line` is split at spaces. */
static ap_status parse(const char *line, ap_error *err, command *c) {
  static char text[256];
  char *words[32] = {"autopar"}, *rest = text;
  int count = 1;
  snprintf(text, sizeof text, "%s", line);
  while (rest && *rest)
    words[count++] = strsep(&rest, " ");
  ap_options_destroy(c->options);
  return command_parse(count, words, err, c);
}

START_TEST(flags_take_either_form_in_any_order) {
  ap_error err;
  command c = {0};
  ASSERT_OK(parse("--steps=3 run --seed -5 - --mesh=dp=2 --shard x=dp --tf32 --check --input a",
                  &err, &c));
  ck_assert(c.verb == VERB_RUN && c.steps == 3 && c.seed == -5 && c.check && !c.grads);
  ck_assert_str_eq(c.source, "-");
  ck_assert_str_eq(c.inputs[0], "a");
  ck_assert_str_eq(ap_options_get(c.options, "mesh"), "dp=2");
  ck_assert_str_eq(ap_options_get(c.options, "tf32"), "true");
  ASSERT_OK(parse("compile -o p.plan --trace t -- --odd.mlir", &err, &c));
  ck_assert_str_eq(c.plan_path, "p.plan");
  ck_assert_str_eq(c.source, "--odd.mlir");
  ap_options_destroy(c.options);
}
END_TEST

START_TEST(wrong_command_lines_say_why) {
  static const char *const cases[][2] = {
      {"", "expected run, compile, explain, search or probe"},
      {"explian a", "did you mean 'explain'"},
      {"run", "needs a program"},
      {"run a b", "one program"},
      {"compile a", "needs -o"},
      {"run a --stesp 2", "did you mean '--steps'"},
      {"run a --optimiser sgd", "did you mean '--optimizer'"},
      {"run a --steps 0", "1 or more"},
      {"run a --steps 2x", "whole number"},
      {"run a --seed 99999999999999999999", "whole number"},
      {"run a --timeout nan", "above 0"},
      {"run a --output --check", "--output needs a value"},
      {"run a --check=maybe", "true or false"},
      {"run - --input -", "both be standard input"},
      {"run a --lr-schedule linear", "warmup=STEPS"},
      {"run a --lr-schedule warmup=-1", "warmup=STEPS"},
      {"run a --lr-schedule cosine=0", "warmup=STEPS"},
      {"run a --lr-schedule cosine,", "warmup=STEPS"},
      {"run a --lr-schedule cosine,min=2", "(0 to 1)"},
      {"run a --lr-schedule warmup=2,min=0.5", "cosine with min"},
      {"run a --lr-schedule warmup=5,cosine=5", "more steps for cosine"},
      {"run a --mesh dp", "--mesh"},
      {"run a --checkpoint-every 5", "--checkpoint-every needs --checkpoint DIR"},
  };
  ap_error err;
  command c = {0};
  for (int i = 0; i < AP_COUNT(cases); i++) {
    ck_assert_int_eq(parse(cases[i][0], &err, &c), AP_BAD_OPTION);
    ck_assert_msg(strstr(err.message, cases[i][1]), "%s: %s", cases[i][0], err.message);
  }
  ap_options_destroy(c.options);
}
END_TEST

/* y[i] is `formula`, a C expression of the floats x[i] and of y[i] from the step before. */
static ap_plan *elementwise(const char *formula) {
  sketch s = {0};
  ap_type type = sketch_type(sketch_mesh(&s, "x1", NULL), AP_F32, "64");
  int64_t x = sketch_bind(&s, "x", AP_BINDING_INPUT, type);
  int64_t y = sketch_bind(&s, "y", AP_BINDING_RESULT, type);
  s.plan->bindings[x].is_batch = true;
  const char *source = ap_arena_printf(
      &s.plan->arena,
      "void AP_KERNEL(void *const *b, const i64 *cuts, ap_control *c, void *w, i64 m, i64 n) {\n"
      "  float *x = b[0], *y = b[1];\n"
      "  for (int i = 0; i < 64; i++) y[i] = %s;\n"
      "}\n",
      formula);
  sketch_launch(&s, sketch_kernel(&s, source, 64), 1, 2, (int64_t[]){x, y});
  return sketch_finish(&s);
}

static const struct {
  const char *formula, *reference, *refusal;
} comparisons[] = {
    {"x[i] * 1.00005f", "x[i]", NULL},
    {"x[i] * 1.0002f", "x[i]", "'y' differs by 0.0002 of its norm"},
    {"x[i] * 2e-20f", "x[i] * 1e-20f", "differs by 1 of its norm"},
    {"i == 7 ? 0 / (x[i] - x[i]) : x[i]", "i == 7 ? 0 / (x[i] - x[i]) : x[i]", NULL},
    {"i == 7 ? 0 / (x[i] - x[i]) : x[i]", "x[i]", "first in element 7"},
    {"1 / (x[i] - x[i])", "-1 / (x[i] - x[i])", "differs in 64 elements"},
    /* Both are 0 but for rounding. */
    {"x[i] * 0.7f + x[i] * 0.3f - x[i]", "x[i] * 0.9f + x[i] * 0.1f - x[i]", NULL},
    {"x[i] * 0.7f + x[i] * 0.3f - x[i]", "0", NULL},
    {"x[i] * 1e-5f", "x[i] * 0.9f + x[i] * 0.1f - x[i]", "differs by"},
    {"x[i] * 1e-4f", "0", "differs by"},
};

START_TEST(the_check_tells_rounding_from_mistakes) {
  ap_error err;
  command c = {.steps = 1};
  inputs seeded = {0};
  ap_plan *plan = elementwise(comparisons[_i].formula);
  ap_plan *reference = elementwise(comparisons[_i].reference);
  runner run = {.plan = plan};
  ASSERT_OK(runner_run(&run, &c, &seeded, &err));
  if (comparisons[_i].refusal)
    ASSERT_REFUSED(compare_with_reference(&run, reference, &c, &seeded, &err),
                   comparisons[_i].refusal);
  else
    ASSERT_OK(compare_with_reference(&run, reference, &c, &seeded, &err));
  ap_session_close(run.session);
  ap_plan_destroy(plan);
  ap_plan_destroy(reference);
}
END_TEST

#define ROUNDED "((int)(x[i] * 256) / 256.0f + 0.3f)"

/* Both are 0 but for rounding, and neither sees the last bits of an f32. */
START_TEST(under_bf16_the_check_nudges_the_bits_of_bf16) {
  ap_error err;
  command c = {.steps = 1};
  inputs seeded = {0};
  ap_plan *plan = elementwise(ROUNDED " * 0.7f + " ROUNDED " * 0.3f - " ROUNDED);
  ap_plan *reference = elementwise(ROUNDED " * 0.9f + " ROUNDED " * 0.1f - " ROUNDED);
  runner run = {.plan = plan};
  ASSERT_OK(runner_run(&run, &c, &seeded, &err));
  ASSERT_REFUSED(compare_with_reference(&run, reference, &c, &seeded, &err), "differs by");
  plan->types[plan->num_types++] = sketch_type(plan->meshes, AP_BF16, "1");
  ASSERT_OK(compare_with_reference(&run, reference, &c, &seeded, &err));
  ap_session_close(run.session);
  ap_plan_destroy(plan);
  ap_plan_destroy(reference);
}
END_TEST

static void write_batches(const char *path, int rank, const int64_t *shape) {
  ap_error err;
  ap_text bytes;
  ASSERT_OK(ap_tensor_file_header(&(ap_tensor_entry){"x", AP_I64, rank, shape}, 1, &err, &bytes));
  for (int64_t i = 0; i < shape[0] * (rank > 1 ? shape[1] : 1); i++)
    ap_text_append(&bytes, &i, sizeof i);
  ASSERT_OK(ap_file_write(path, bytes.data, bytes.length, &err));
  ap_text_release(&bytes);
}

START_TEST(each_step_gets_its_own_batch) {
  ap_error err;
  command c = {.steps = 3, .inputs = {test_path("in.safetensors")}, .num_inputs = 1};
  ap_plan *plan = elementwise("y[i] * 1000 + x[i]");
  inputs in = {0};
  runner run = {.plan = plan};
  float y[64];
  write_batches(c.inputs[0], 2, (int64_t[]){3, 64});
  ASSERT_OK(inputs_open(&c, plan, &err, &in));
  ASSERT_OK(runner_run(&run, &c, &in, &err));
  ASSERT_OK(ap_session_fetch(run.session, 1, y, sizeof y, &err));
  ck_assert(y[1] == 1065129);
  ap_session_close(run.session);
  inputs_close(&in);

  c.steps = 4;
  ASSERT_REFUSED(inputs_open(&c, plan, &err, &in), "each of 3 steps, too few for --steps 4");
  inputs_close(&in);
  write_batches(c.inputs[0], 1, (int64_t[]){63});
  ASSERT_REFUSED(inputs_open(&c, plan, &err, &in),
                 "'x' has the shape [63], but the program needs [64]");
  inputs_close(&in);
  ap_plan_destroy(plan);
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("command");
  TCase *tests = tcase_create("command");
  tcase_set_timeout(tests, 120);
  tcase_add_test(tests, flags_take_either_form_in_any_order);
  tcase_add_test(tests, wrong_command_lines_say_why);
  tcase_add_loop_test(tests, the_check_tells_rounding_from_mistakes, 0, AP_COUNT(comparisons));
  tcase_add_test(tests, under_bf16_the_check_nudges_the_bits_of_bf16);
  tcase_add_test(tests, each_step_gets_its_own_batch);
  suite_add_tcase(suite, tests);
  return suite;
}
