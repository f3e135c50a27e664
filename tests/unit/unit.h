/* What the Check programs share. */
#ifndef AP_TESTS_UNIT_UNIT_H
#define AP_TESTS_UNIT_UNIT_H

#include <check.h>
#include <string.h>

#include "base/error.h"

/* Each test program defines it. */
Suite *test_suite(void);

/* Both expect an `ap_error err` in scope. */
#define ASSERT_OK(call) ck_assert_msg((call) == AP_OK, "%s", err.message)
#define ASSERT_REFUSED(call, words)                                                                \
  do {                                                                                             \
    ck_assert_msg((call) != AP_OK, "accepted, but should fail with '%s'", (words));                \
    ck_assert_msg(strstr(err.message, (words)), "'%s' lacks '%s'", err.message, (words));          \
  } while (0)

#endif
