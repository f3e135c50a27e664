/* A back end and a fabric of the target under test, used only through their tables. */
#ifndef AP_TESTS_UNIT_RUNTIME_RIG_H
#define AP_TESTS_UNIT_RUNTIME_RIG_H

#include "runtime/transport/transport.h"
#include "tests/unit/runtime/sketch.h"

/* Each rank has RIG_SLOTS free runs of RIG_SLOT_BYTES. */
enum { RIG_SLOTS = 4, RIG_SLOT_BYTES = 4 << 20, RIG_GROUPINGS = 3 };

/* Both take cuts (offset, extent) and buffers (source, target), and store for i below the extent
 * target[i] = source[i] + offset + step + seed + learning_rate. The first is too small to share. */
enum { RIG_SMALL_KERNEL, RIG_LARGE_KERNEL };

typedef struct rig_rank {
  int64_t rank, world_size;
  const ap_grouping *groupings;
  ap_fabric *fabric;
  ap_device *device;
  ap_module *module;
  char *memory;
  ap_endpoint *endpoint;
  int variant; /* the caller's */
} rig_rank;

/* Runs `body` on each rank's thread. The groupings are x, y and y+x of a mesh whose ranks are in
 * falling order. */
void rig_run(int64_t world_size, double timeout_seconds, int variant, void (*body)(rig_rank *r));

/* AUTOPAR_TEST_RANKS, for a machine with few GPUs; by default 6. Under mpirun, its processes. */
int64_t rig_most_ranks(void);
/* Whether rig_run() can run a world of this size. Under mpirun there is only one. */
bool rig_has_world(int64_t world_size);

void *rig_slot(const rig_rank *r, int slot);
/* Stores value(i, salt) in `count` elements, as the dtype has it; i1 keeps the lowest bit. */
void rig_fill(rig_rank *r, void *target, ap_dtype dtype, int64_t count, int64_t salt);
double rig_value(ap_dtype dtype, int64_t index, int64_t salt);
/* Drains the streams and reads the elements. The caller frees them. */
double *rig_read(rig_rank *r, const void *source, ap_dtype dtype, int64_t count);
/* Compares, and frees both arrays. */
void rig_expect(double *got, double *want, int64_t count);
double *rig_doubles(int64_t count);
double rig_reduce(ap_dtype dtype, ap_reduction reduction, double a, double b);

void add_device_tests(Suite *suite);
void add_transport_tests(Suite *suite);

#endif
