/* Runs kernels on the target that AUTOPAR_TEST_TARGET names, cpu by default, and holds their
 * buffers to the expected values. */
#ifndef AP_TESTS_UNIT_RENDERER_KERNEL_CASE_H
#define AP_TESTS_UNIT_RENDERER_KERNEL_CASE_H

#include "codegen/renderer/renderer.h"
#include "tests/unit/unit.h"

enum { MAX_CASE_BUFFERS = 12, MAX_CASE_CUTS = 4 };

/* Elements of any dtype are held as doubles. A finite result may miss what is expected by
 * `relative` times its size, plus `absolute`. */
typedef struct tensor {
  ap_dtype dtype;
  int64_t count;
  double *before, *expected;
  double relative, absolute;
  bool is_alias; /* the same bytes as buffer 0, whose `before` counts, and not its `expected` */
} tensor;

typedef struct kernel_case {
  const char *name;
  ap_launches launches;
  int num_buffers, num_cuts;
  tensor buffers[MAX_CASE_BUFFERS];
  ap_range cuts[MAX_CASE_CUTS];
  ap_control control, expected_control;
} kernel_case;

/* Owns all that a test allocates. */
extern ap_arena test_arena;
void *allocate(int64_t count, size_t size);

const ap_renderer *tested_renderer(void);
/* A suite of one case, which has time to build kernels and releases `test_arena`. */
TCase *add_test_case(Suite *suite);

kernel_case *new_case(const char *name);
/* Random values in low..high, which are expected to stay. */
tensor *add_tensor(kernel_case *t, ap_dtype dtype, int64_t count, double low, double high);
double round_to(ap_dtype dtype, double value);

/* Builds every new case at once, and runs each. On the CPU that is with one worker and with three,
 * on a GPU twice; the two runs must give the same bytes. */
void run_cases(void);

#endif
