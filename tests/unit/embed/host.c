#include "tests/unit/embed/host.h"

#include <stdlib.h>

#include "base/text.h"

enum { MOST_KEPT = 64 };

MlirContext context;
ap_error err;
static ap_options *options[MOST_KEPT];
static MlirModule modules[MOST_KEPT];
static int num_options, num_modules;

static void set_up(void) { context = mlirContextCreateWithThreading(true); }

static void tear_down(void) {
  while (num_options > 0)
    ap_options_destroy(options[--num_options]);
  while (num_modules > 0)
    mlirModuleDestroy(modules[--num_modules]);
  mlirContextDestroy(context);
}

TCase *host_case(Suite *suite) {
  TCase *tests = tcase_create("all");
  tcase_add_checked_fixture(tests, set_up, tear_down);
  tcase_set_timeout(tests, 120);
  suite_add_tcase(suite, tests);
  return tests;
}

const ap_options *host_options(const char *settings) {
  ck_assert_int_lt(num_options, MOST_KEPT);
  ASSERT_OK(ap_options_create(&err, &options[num_options]));
  char *words = strdup(settings), *rest = NULL;
  for (char *word = strtok_r(words, " ", &rest); word; word = strtok_r(NULL, " ", &rest)) {
    char *value = word + strcspn(word, "=");
    *value++ = '\0';
    ASSERT_OK(ap_options_set(options[num_options], word, value, &err));
  }
  free(words);
  return options[num_options++];
}

MlirModule host_parse(const char *source) {
  ck_assert_int_lt(num_modules, MOST_KEPT);
  ASSERT_OK(ap_parse(context, source, strlen(source), "model.mlir", &err, &modules[num_modules]));
  return modules[num_modules++];
}

static void append(MlirStringRef piece, void *text) {
  ap_text_append(text, piece.data, piece.length);
}

char *host_print(MlirModule module) {
  ap_text text = {0};
  mlirOperationPrint(mlirModuleGetOperation(module), append, &text);
  ck_assert(!text.failed);
  return text.data;
}

int64_t host_tensor(const ap_plan *plan, const char *name, ap_binding_role role) {
  ap_tensor_info info;
  for (int64_t i = 0; ap_plan_tensor(plan, i, &info); i++)
    if (info.role == role && strcmp(info.name, name) == 0)
      return i;
  ck_abort_msg("the plan has no tensor '%s'", name);
  return -1;
}

ap_session *host_open(const ap_plan *plan) {
  ap_session *session;
  ASSERT_OK(ap_session_open(plan, &(ap_session_config){0}, &err, &session));
  return session;
}
