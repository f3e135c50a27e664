/* Runs the threads of one launch. */
#ifndef AP_TESTS_GPU_STAND_INS_GRID_H
#define AP_TESTS_GPU_STAND_INS_GRID_H

#include "tests/gpu/stand_ins/fake_gpu.h"
#include "tests/gpu/stand_ins/kernel_abi.h"

enum { FAKE_MAX_THREADS = 1024 };

typedef struct fake_grid {
  const char *name;
  const fake_kernel *kernel;
  fake_machine *machine;
  void **parameters;
  unsigned blocks, threads;
  bool backwards; /* blocks run from the last to the first */
} fake_grid;

CUresult fake_run_grid(const fake_grid *grid);

#endif
