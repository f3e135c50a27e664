/* A small model for the tests of sessions, compiled for the target that AUTOPAR_TEST_TARGET names.
 * It has an input `x`, parameters `w0` and `w1`, and a buffer `mean`. */
#ifndef AP_TESTS_UNIT_EMBED_MODEL_H
#define AP_TESTS_UNIT_EMBED_MODEL_H

#include "tests/unit/embed/host.h"

enum { MODEL_WIDTH = 8, MODEL_MOST_ROWS = 32, MODEL_MOST_BYTES = 16 << 10 };

/* As host_case(). Plans from this file live until the test ends. */
TCase *model_case(Suite *suite);
bool model_is_on_gpus(void);
bool model_is_launched(void);

const ap_plan *model_compile(const char *source, const char *settings);
/* Has dropout, writes the buffer, and uses AdamW. */
const ap_plan *model_training(int rows, const char *settings);
const ap_plan *model_evaluation(int rows, const char *settings);
/* Needs `mebibytes` of the arena for its result, and has no state. */
const ap_plan *model_large(int mebibytes, const char *settings);

/* Both make all that the plan must be fed from the seed. */
void model_feed_seeded(ap_session *session, const ap_plan *plan);
ap_session *model_open(const ap_plan *plan);
/* A batch that depends on `number`, and a step whose learning rate does. Gives the loss. */
void model_feed(ap_session *session, const ap_plan *plan, int number);
double model_step(ap_session *session, const ap_plan *plan, int number);

/* The bytes of the plan's parameters, buffers and optimizer state. */
typedef struct model_state {
  char bytes[MODEL_MOST_BYTES];
} model_state;
model_state model_state_of(ap_session *session, const ap_plan *plan);
void assert_same_state(model_state a, model_state b);

/* How often the session's report has these words. */
int model_count_reported(ap_session *session, const char *words);

/* For a checkpoint. The name is the same in all of a launch's processes, which have one parent. */
const char *model_folder(void);
void model_remove_folder(void);

#endif
