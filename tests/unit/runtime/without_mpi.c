/* Linked as a build with -Dmpi=disabled is: it runs threads, and refuses processes. */
#include <stdlib.h>

#include "autopar/runtime.h"
#include "tests/unit/runtime/sample.h"

START_TEST(only_threads_are_left) {
  ap_error err;
  ap_session *session;
  ap_plan *plan = sample_plan();
  setenv("OMPI_COMM_WORLD_RANK", "1", 1);
  setenv("OMPI_COMM_WORLD_SIZE", "5", 1);
  setenv("OMPI_COMM_WORLD_LOCAL_RANK", "1", 1);
  setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "5", 1);
  ASSERT_REFUSED(ap_session_open(plan, &(ap_session_config){0}, &err, &session),
                 "built without MPI");
  ASSERT_OK(ap_session_open(plan, &(ap_session_config){.ignores_launcher = true}, &err, &session));
  ap_session_close(session);
  ap_plan_destroy(plan);
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("without MPI");
  TCase *tests = tcase_create("sessions");
  tcase_set_timeout(tests, 120);
  tcase_add_test(tests, only_threads_are_left);
  suite_add_tcase(suite, tests);
  return suite;
}
