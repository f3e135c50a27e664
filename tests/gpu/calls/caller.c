#include "tests/gpu/calls/caller.h"

#include <math.h>

#include "runtime/host/elements.h"

bool is_on_stand_ins(void) {
  ap_driver driver;
  ap_error err;
  return ap_driver_load(&err, &driver) == AP_OK &&
         strstr(ap_file_of((void *)driver.cuInit), "stand_ins");
}

TCase *caller_case(Suite *suite) {
  TCase *tests = tcase_create("calls");
  tcase_set_timeout(tests, 240);
  suite_add_tcase(suite, tests);
  return tests;
}

void caller_open(caller *c) {
  ap_error err;
  *c = (caller){.plan.target = AP_TARGET_CUDA};
  ASSERT_OK(ap_cuda_backend_open(1, &err, &c->backend));
  ASSERT_OK(c->backend->table->build(c->backend, &c->plan, &err, &c->binary));
  ASSERT_OK(c->backend->table->open_device(c->backend, 0, &err, &c->device));
  ASSERT_OK(c->device->table->load(c->device, c->binary, 0, &err, &c->module));
}

static void drain(caller *c) {
  ap_error err;
  for (bool drained = false; !drained;)
    ASSERT_OK(c->device->table->poll(c->device, &err, &drained));
}

void caller_close(caller *c) {
  const ap_device_table *table = c->device->table;
  drain(c);
  for (int i = 0; i < c->num_prepared; i++)
    c->prepared[i].row->release(c->device, c->prepared[i].prepared);
  for (int i = 0; i < c->num_allocations; i++)
    table->deallocate(c->device, c->allocations[i].memory, c->allocations[i].bytes);
  table->unload(c->device, c->module);
  table->close(c->device);
  c->backend->table->discard(c->backend, c->binary);
  c->backend->table->close(c->backend);
  ap_arena_release(&c->arena);
}

ap_status caller_prepare(caller *c, const char *name, const ap_library_call *call, ap_error *err,
                         prepared_call *out_call) {
  out_call->row = ap_find_library(c->device, name);
  AP_TRY(out_call->row->prepare(c->device, call, &c->arena, err, &out_call->prepared));
  ck_assert_int_lt(c->num_prepared, CALLER_MAX_PREPARED);
  c->prepared[c->num_prepared++] = *out_call;
  return AP_OK;
}

ap_status caller_run(caller *c, prepared_call call, void *const *data, int64_t micro_batch,
                     ap_error *err) {
  return call.row->run(c->device, AP_STREAM_COMPUTE, call.prepared, data, micro_batch, err);
}

double *caller_values(caller *c, const ap_strided *tensor) {
  return ap_arena_array(&c->arena, ap_strided_elements(tensor), sizeof(double));
}

static void write_bytes(caller *c, void *memory, const void *host, int64_t bytes) {
  ap_error err;
  drain(c);
  ASSERT_OK(c->device->table->write(c->device, memory, host, bytes, &err));
}

void *caller_allocate(caller *c, int64_t bytes) {
  ap_error err;
  char *memory;
  ASSERT_OK(c->device->table->allocate(c->device, bytes, &err, &memory));
  ck_assert_int_lt(c->num_allocations, CALLER_MAX_ALLOCATIONS);
  c->allocations[c->num_allocations].memory = memory;
  c->allocations[c->num_allocations++].bytes = bytes;
  write_bytes(c, memory, memset(ap_arena_array(&c->arena, bytes, 1), 0xff, (size_t)bytes), bytes);
  return memory;
}

void *caller_upload(caller *c, const ap_strided *tensor, const double *values) {
  int64_t count = ap_strided_elements(tensor), bytes = count * ap_dtype_bytes(tensor->dtype);
  void *memory = caller_allocate(c, bytes), *host = ap_arena_array(&c->arena, bytes, 1);
  for (int64_t i = 0; i < count; i++)
    if (tensor->dtype == AP_I64 && values)
      ((int64_t *)host)[i] = (int64_t)values[i];
    else
      ap_element_set(tensor->dtype, host, i, values ? values[i] : NAN);
  write_bytes(c, memory, host, bytes);
  return memory;
}

double *caller_download(caller *c, const ap_strided *tensor, const void *memory) {
  ap_error err;
  int64_t count = ap_strided_elements(tensor), bytes = count * ap_dtype_bytes(tensor->dtype);
  void *host = ap_arena_array(&c->arena, bytes, 1);
  drain(c);
  ASSERT_OK(c->device->table->read(c->device, host, memory, bytes, &err));
  double *values = caller_values(c, tensor);
  for (int64_t i = 0; i < count; i++)
    values[i] = ap_element_get(tensor->dtype, host, i);
  return values;
}

double caller_random(uint64_t *state) {
  *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
  return (double)(*state >> 56) / 128 - 1;
}
