/* Builds small plans by hand: one list of tensors and instructions, from which each program takes
 * what touches its meshes. A failure fails the test. */
#ifndef AP_TESTS_UNIT_RUNTIME_SKETCH_H
#define AP_TESTS_UNIT_RUNTIME_SKETCH_H

#include "autopar/runtime.h"
#include "runtime/plan/plan.h"
#include "tests/unit/unit.h"

enum { SKETCH_ROOM = 32 };

/* Starts as {0}. Tensor i is buffer i of every program. */
typedef struct sketch {
  ap_plan *plan;
  int64_t num_buffers, num_instructions;
  ap_buffer buffers[SKETCH_ROOM];
  int64_t bound_buffers[SKETCH_ROOM];
  ap_instruction instructions[SKETCH_ROOM];
} sketch;

/* The target that AUTOPAR_TEST_TARGET names; by default the CPU. */
ap_target test_target(void);
/* A repeatable number from 0 to below `bound`. */
int64_t test_random(uint64_t *state, int64_t bound);
/* A new empty folder, which is removed when the test's process exits. */
const char *test_folder(void);
const char *test_path(const char *name);

/* `axes` reads as "x2 y3". `ranks` may be NULL. */
const ap_mesh *sketch_mesh(sketch *s, const char *axes, const int64_t *ranks);
/* "8xy 4 +z" is 8x4 with dim 0 split over x and y, and a sum pending over z; '>' is max, '<' min.
 */
ap_type sketch_type(const ap_mesh *mesh, ap_dtype dtype, const char *dims);

int64_t sketch_tensor(sketch *s, ap_type type);
/* Returns the tensor. Bindings are numbered in the order of these calls. */
int64_t sketch_bind(sketch *s, const char *name, ap_binding_role role, ap_type type);
int64_t sketch_kernel(sketch *s, const char *source, int64_t work);

ap_instruction *sketch_launch(sketch *s, int64_t kernel, int num_read, int num_buffers,
                              const int64_t *tensors);
ap_instruction *sketch_matmul(sketch *s, const char *spec, int64_t a, int64_t b, int64_t result);
/* Adds the scratch space that it needs. */
ap_instruction *sketch_collective(sketch *s, ap_step_kind kind, int64_t source, int64_t target);
void sketch_event(sketch *s, ap_opcode opcode, ap_stream stream, int64_t event);

/* The plan has its list of tensors, but is not checked. Unused bytes follow each buffer. */
ap_plan *sketch_finish(sketch *s);
/* Checks the plan, and opens a session with this seed. */
ap_session *sketch_open(ap_plan *plan, int64_t seed);

#endif
