/* Shows that ThreadSanitizer watches the runtime's code: two threads reduce into one target. */
#include "runtime/host/elements.h"
#include "runtime/host/team.h"
#include "tests/unit/unit.h"

enum { COUNT = 64, STATUS_OF_A_RACE = 66 };

static void reduce_into(void *target, int64_t member, int64_t members) {
  (void)member, (void)members;
  static const float addend[COUNT];
  ap_reduce_runs(&(ap_run_reduction){.count = COUNT,
                                     .num_sources = 2,
                                     .sources = (const void *[]){addend, addend},
                                     .num_targets = 1,
                                     .targets = &target});
}

START_TEST(a_race_ends_the_test) {
  static float target[COUNT];
  ap_error err;
  ap_team *team;
  ASSERT_OK(ap_team_start(2, false, &err, &team));
  for (int i = 0; i < 100; i++)
    ap_team_run(team, 2, reduce_into, target);
  ap_team_stop(team);
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("planted race");
  TCase *tests = tcase_create("race");
  tcase_set_timeout(tests, 60);
  tcase_add_exit_test(tests, a_race_ends_the_test, STATUS_OF_A_RACE);
  suite_add_tcase(suite, tests);
  return suite;
}
