/* A small plan that uses every part of the format, as data/version-1.plan stores it.
 *
 * Ranks 0 and 1 compute x w, add it up between them and send it on. Ranks 4, 2 and 3 each take some
 * of its rows, and add to each element its row's number and the step's. */
#ifndef AP_TESTS_UNIT_RUNTIME_SAMPLE_H
#define AP_TESTS_UNIT_RUNTIME_SAMPLE_H

#include "tests/unit/runtime/sketch.h"

/* The buffers; the first three are bindings too. */
enum { SAMPLE_X, SAMPLE_W, SAMPLE_Y, SAMPLE_PARTIAL, SAMPLE_SUM, SAMPLE_ARRIVED };
/* The instructions of the first program, and of the second. */
enum { FIRST_MATMUL, FIRST_RECORD, FIRST_WAIT, FIRST_ALL_REDUCE, FIRST_EXCHANGE };
enum { SECOND_EXCHANGE = 2, SECOND_RECORD, SECOND_WAIT, SECOND_LAUNCH };

ap_plan *sample_plan(void);

#endif
