/* Opens the CUDA back end on hand-written kernels, and runs a function on each of several ranks. */
#ifndef AP_TESTS_GPU_RIG_H
#define AP_TESTS_GPU_RIG_H

#include "runtime/cuda/device.h"
#include "runtime/transport/transport.h"
#include "tests/unit/unit.h"

enum { RIG_ARENA_BYTES = 4 << 20, RIG_MAX_RANKS = 8, RIG_SLOT_BYTES = 1 << 20 };

/* A kernel that takes one buffer, `x`, of this type. */
#define KERNEL(type, body)                                                                         \
  "extern \"C\" __global__ void __launch_bounds__(256) AP_KERNEL(void *control, " type             \
  " *x) {" body "}"

/* What a test needs to open devices. Starts as {0}, plus any fields of the plan. */
typedef struct rig {
  ap_plan plan;
  ap_backend *backend;
  ap_binary *binary;
} rig;

/* Tests that set the environment and count on it ending with their process. */
TCase *rig_case(Suite *suite);

ap_status rig_open(rig *bench, int64_t num_gpus, ap_error *err);
/* With RIG_ARENA_BYTES of memory and the plan's module. */
ap_device *rig_device(rig *bench, int64_t gpu);
void rig_close(ap_device *device);
char *rig_memory(const ap_device *device);
ap_module *rig_module(const ap_device *device);
/* Opens the back end and GPU 0, and closes both. */
ap_device *rig_start(rig *bench);
void rig_stop(rig *bench, ap_device *device);

/* Buffers in the arena, numbered from 0 to 2. */
char *rig_slot(const ap_device *device, int slot);
void rig_write(ap_device *device, int slot, const void *host, int64_t bytes);
void rig_read(ap_device *device, int slot, void *host, int64_t bytes);
ap_status rig_launch(ap_device *device, ap_stream stream, int64_t kernel, int slot, ap_error *err);
ap_status rig_drain(ap_device *device, ap_error *err);

typedef struct rig_rank {
  struct rig_world *world;
  int64_t rank;
  ap_device *device;
  ap_endpoint *endpoint;
  ap_status status; /* of connecting, of the body, or of the drain after it */
  ap_error err;
} rig_rank;

/* A test sets the fields up to `body`. With no groupings, grouping 0 is the world. */
typedef struct rig_world {
  ap_fabric_config config;
  uint32_t absent;       /* bit r: rank r never connects */
  bool spreads_failures; /* a rank that fails aborts the fabric, as in a session */
  ap_status (*body)(rig_rank *self, ap_error *err);
  rig bench;
  ap_fabric *fabric;
  rig_rank ranks[RIG_MAX_RANKS];
} rig_world;

/* Runs each rank on a thread or, with a launcher in the config, only this process's. */
void rig_run(rig_world *world);
/* Of `count` floats, from slot 0 to slot 1, on the communication stream. */
ap_status rig_collective(rig_rank *self, ap_step_kind kind, int64_t grouping, int64_t count,
                         ap_error *err);

/* NULL for a rank that must have succeeded. */
void assert_outcome(const rig_world *world, int rank, const char *words);

#endif
