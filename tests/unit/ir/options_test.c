/* Options: canonical spellings, and refusals that change nothing. */
#include "passes/options.h"
#include "tests/unit/unit.h"

static ap_options *options;
static ap_error err;

static void prepare(void) { ASSERT_OK(ap_options_create(&err, &options)); }
static void release(void) { ap_options_destroy(options); }

typedef struct example {
  const char *name, *given, *expected;
} example;

static const example accepted[] = {
    {"mesh", " dp = 2 , tp=04 ", "dp=2,tp=4"},
    {"shard", "*.weight = dp + tp , _", "*.weight=dp+tp,_"},
    {"shard", "a=b=tp", "a=b=tp"},
    {"shard", "scalar=", "scalar="},
    {"optimizer", "adamw", "adamw"},
    {"lr", "1e-3", "0.001"},
    {"lr", "0.12345678901", "0.12345678901"},
    {"betas", ".9, 0.950", "0.9,0.95"},
    {"arch", "sm_80, sm_90a", "sm_80,sm_90a"},
    {"tf32", "", "true"},
};

START_TEST(values_have_one_spelling) {
  const example *e = &accepted[_i];
  ck_assert_ptr_null(ap_options_get(options, e->name));
  ASSERT_OK(ap_options_set(options, e->name, e->given, &err));
  ck_assert_str_eq(ap_options_get(options, e->name), e->expected);
}

static const example refused[] = {
    {"optimiser", "sgd", "did you mean 'optimizer'?"},
    {"optimizer", "adam", "--optimizer 'adam': expected none, sgd, adamw or own"},
    {"mesh", "dp", "as in dp=2,tp=2"},
    {"mesh", "dp=2x", "as in dp=2,tp=2"},
    {"mesh", "dp=2,", "as in dp=2,tp=2"},
    {"mesh", "dp=0", "needs at least 1"},
    {"mesh", "dp=2,dp=2", "twice"},
    {"mesh", "dp=99999999999999999999", "over the limit"},
    {"mesh", "a=1,b=1,c=1,d=1,e=1,f=1,g=1,h=1,i=1", "limit of 8 axes"},
    {"shard", "w", "expected a glob and a layout"},
    {"shard", "w=tp,", "dim 1 lacks an axis"},
    {"shard", "w=a+b+c+d+e+f+g+h+i", "limit of 8 axes"},
    {"shard", "w=_,_,_,_,_,_,_,_,_,_,_,_,_", "limit of 12 dims"},
    {"lr", "-1", "0 or more"},
    {"lr", "nan", "finite"},
    {"lr", "0,1", "finite"},
    {"betas", "0.5", "two numbers"},
    {"betas", "0.5,1", "below 1"},
    {"clip-norm", "0", "above 0"},
    {"arch", "90", "as in sm_80,sm_90"},
    {"tf32", "yes", "false or true"},
};

START_TEST(a_refusal_changes_nothing) {
  const example *e = &refused[_i];
  ap_option_values before = options->values;
  ck_assert_int_eq(ap_options_set(options, e->name, e->given, &err), AP_BAD_OPTION);
  ck_assert_msg(strstr(err.message, e->expected), "'%s' lacks '%s'", err.message, e->expected);
  ck_assert_ptr_null(ap_options_get(options, e->name));
  const ap_option_values *after = &options->values;
  ck_assert(!after->mesh && after->shards.count == 0 && options->given.count == 0);
  ck_assert(after->learning_rate == before.learning_rate && after->betas[0] == before.betas[0]);
}

START_TEST(shard_adds_and_the_others_replace) {
  static const ap_setting settings[] = {
      {"shard", "x=dp+tp,_"}, {"lr", "1"}, {"shard", "w=tp"}, {"lr", "2"}};
  for (int i = 0; i < AP_COUNT(settings); i++)
    ASSERT_OK(ap_options_set(options, settings[i].name, settings[i].value, &err));
  ck_assert_double_eq(options->values.learning_rate, 2);
  ck_assert_str_eq(ap_options_get(options, "shard"), "x=dp+tp,_ w=tp");
  const ap_shard_rule *rule = options->values.shards.items;
  ck_assert(rule->num_dims == 2 && rule->num_axes[0] == 2 && rule->num_axes[1] == 0);
  ck_assert_str_eq(rule->axes[0][1], "tp");
}

/* The reference of --check drops the first kind, and must keep the second. */
START_TEST(only_placement_options_spread_work) {
  ck_assert(ap_option_spreads_work("mesh") && ap_option_spreads_work("shard"));
  ck_assert(!ap_option_spreads_work("optimizer") && !ap_option_spreads_work("clip-norm"));
}

Suite *test_suite(void) {
  Suite *suite = suite_create("options");
  TCase *tests = tcase_create("all");
  tcase_set_timeout(tests, 120);
  tcase_add_checked_fixture(tests, prepare, release);
  tcase_add_loop_test(tests, values_have_one_spelling, 0, AP_COUNT(accepted));
  tcase_add_loop_test(tests, a_refusal_changes_nothing, 0, AP_COUNT(refused));
  tcase_add_test(tests, shard_adds_and_the_others_replace);
  tcase_add_test(tests, only_placement_options_spread_work);
  suite_add_tcase(suite, tests);
  return suite;
}
