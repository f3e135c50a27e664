/* Runs kernels on the target that AUTOPAR_TEST_TARGET names, cpu by default, and holds their
 * buffers to the expected values. */
#ifndef AP_TESTS_UNIT_SPELLING_TRIAL_H
#define AP_TESTS_UNIT_SPELLING_TRIAL_H

#include "codegen/spelling/spelling.h"
#include "tests/unit/unit.h"

enum { MAX_TRIAL_BUFFERS = 12, MAX_TRIAL_CUTS = 4 };

/* Elements of any dtype are held as doubles. A finite result may miss what is expected by
 * `relative` times its size, plus `absolute`. */
typedef struct tensor {
  ap_dtype dtype;
  int64_t count;
  double *before, *expected;
  double relative, absolute;
  bool is_alias; /* the same bytes as buffer 0, whose `before` counts, and not its `expected` */
} tensor;

typedef struct trial {
  const char *name;
  ap_launches launches;
  int num_buffers, num_cuts;
  tensor buffers[MAX_TRIAL_BUFFERS];
  ap_range cuts[MAX_TRIAL_CUTS];
  ap_control control, expected_control;
} trial;

/* Owns all that a test allocates. */
extern ap_arena test_arena;
void *allocate(int64_t count, size_t size);

const ap_spelling *tested_spelling(void);
/* A suite of one case, which has time to build kernels and releases `test_arena`. */
TCase *trial_case(Suite *suite);

trial *new_trial(const char *name);
/* Random values in low..high, which are expected to stay. */
tensor *add_tensor(trial *t, ap_dtype dtype, int64_t count, double low, double high);
double round_to(ap_dtype dtype, double value);

/* Builds every new trial at once, and runs each. On the CPU that is with one worker and with three,
 * on a GPU twice; the two runs must give the same bytes. */
void run_trials(void);

#endif
