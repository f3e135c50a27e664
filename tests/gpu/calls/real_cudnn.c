/* Has the real cuDNN accept and compile our graphs for a GPU that is only described.
 *
 *   real_cudnn CAPABILITY [PLAN...]
 *
 * It takes each convolution and distinct attention of the plans or, without any, the cases of the
 * tests and the mask kernels. It prints a line for each, and fails if cuDNN refuses one or its
 * engine does not fit the call's workspace. It needs the libcuda.so.1 of no_device.c. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "autopar/runtime.h"
#include "runtime/cuda/calls/attention_masks.h"
#include "runtime/cuda/calls/convolution_graph.h"
#include "runtime/plan/query.h"
#include "tests/gpu/calls/attention_cases.h"

typedef struct checker {
  ap_arena arena;
  ap_cudnn cudnn;
  ap_cudnn_target target;
  AP_VEC(ap_attention_call) done;
} checker;

/* An A100, an H100 or a B200. */
static ap_status describe_gpu(checker *c, ap_error *err) {
  int capability = c->target.capability;
  const char *json = ap_arena_printf(
      &c->arena,
      "{\"deviceVer\": %d, \"multiProcessorCount\": %d, \"maxSharedMemoryPerBlockOptin\": %d, "
      "\"warpSize\": 32, \"maxSharedMemoryPerBlock\": 49152, \"reservedSharedMemoryPerBlock\": "
      "1024, \"maxRegistersPerSM\": 65536, \"maxCtasPerSM\": 32, \"maxThreadsPerBlock\": 1024, "
      "\"maxThreadsPerSM\": 2048, \"regsPerBlock\": 65536, \"totalGlobalMem\": 85000000000, "
      "\"smClockRateKHz\": 1700000, \"l2CacheSize\": 52428800, \"memClockRateKHz\": 2600000, "
      "\"maxBlockSize\": [1024, 1024, 64], \"maxGridSize\": [2147483647, 65535, 65535], "
      "\"supportCoopLaunch\": 1, \"pciDeviceId\": 0, \"isTccDriver\": 0, \"cudaDeviceId\": 0, "
      "\"driverVer\": %d, \"deviceName\": \"described\"}",
      capability * 10,
      capability < 90    ? 108
      : capability < 100 ? 132
                         : 148,
      (capability < 90 ? 163 : 227) << 10, CUDA_VERSION);
  if (!json)
    return ap_out_of_memory(err);
  AP_TRY(AP_CUDNN_CALL(&c->cudnn, err, cudnnBackendCreateDescriptor,
                       CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &c->target.properties));
  AP_TRY(AP_CUDNN_CALL(&c->cudnn, err, cudnnBackendSetAttribute, c->target.properties,
                       CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                       (int64_t)strlen(json) + 1, json));
  return AP_CUDNN_CALL(&c->cudnn, err, cudnnBackendFinalize, c->target.properties);
}

static ap_status check_piece(checker *c, const ap_library_call *call, ap_attention_call a,
                             ap_error *err) {
  for (int slot = 0; slot < AP_NUM_SLOTS; slot++)
    a.places[slot].offset = 0; /* no part of the graph */
  for (int64_t i = 0; i < c->done.count; i++)
    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): at worst it is compiled twice */
    if (memcmp(&c->done.items[i], &a, sizeof a) == 0)
      return AP_OK;
  AP_TRY_PUSH(&c->arena, &c->done, err, a);
  ap_cudnn_graph graph = {.target = c->target};
  ap_status status = ap_attention_compile(&a, &graph, err);
  printf("%s %s batch=%" PRId64 " heads=%" PRId64 "/%" PRId64 " queries=%" PRId64 " keys=%" PRId64
         " depth=%" PRId64 " v=%s workspace=%" PRId64 "/%" PRId64 "\n",
         status == AP_OK ? "compiled" : "refused", a.backward ? "backward" : "forward", a.batch,
         a.heads, a.kv_heads, a.queries, a.keys, a.depth, call->tensors[AP_SLOT_V].letters,
         graph.workspace_bytes, a.engine_bytes);
  ap_cudnn_release(&graph);
  return status;
}

static ap_status check_call(checker *c, const ap_library_call *call, bool backward, ap_error *err) {
  ap_attention_pieces pieces;
  AP_TRY(ap_attention_read(call, backward, err, &pieces));
  for (int i = 0; i < pieces.count; i++)
    AP_TRY(pieces.at[i].keys > 0 ? check_piece(c, call, pieces.at[i], err) : AP_OK);
  return AP_OK;
}

static ap_status check_convolution(checker *c, const ap_library_call *call, ap_error *err) {
  ap_cudnn_graph graph = {.target = c->target};
  ap_cudnn_convolution convolution;
  ap_status status = ap_convolution_compile(call, &graph, err, &convolution);
  printf("%s convolution to %s, workspace=%" PRId64 "/%" PRId64 "\n",
         status == AP_OK ? "compiled" : "refused", call->tensors[2].letters, graph.workspace_bytes,
         call->workspace_bytes);
  ap_cudnn_release(&graph);
  return status;
}

static ap_status check_cases(checker *c, ap_error *err) {
  for (const attention_case *each = attention_cases; each < attention_cases + num_attention_cases;
       each++)
    for (int backward = 0; backward < 2 && has_engine(each, backward, c->target.capability);
         backward++) {
      ap_library_call call = attention_call(each, backward);
      AP_TRY(check_call(c, &call, backward, err));
    }
  ap_image image;
  AP_TRY(ap_mask_kernels_build(c->target.capability, &c->arena, err, &image));
  printf("compiled the mask kernels for %s\n", image.arch);
  return AP_OK;
}

static ap_status check_rank(checker *c, const ap_plan *plan, int64_t rank, ap_error *err) {
  const ap_plan_program *program = ap_plan_program_of(plan, rank);
  for (int64_t i = 0; program && i < program->num_instructions; i++) {
    const ap_instruction *instruction = &program->instructions[i];
    if (instruction->opcode != AP_OP_CALL ||
        strncmp(instruction->name, AP_MATMUL, strlen(AP_MATMUL)) == 0)
      continue;
    ap_library_call call;
    AP_TRY(ap_read_call(plan, program, instruction, rank, err, &call));
    if (strcmp(instruction->name, AP_CONVOLUTION) == 0)
      AP_TRY(check_convolution(c, &call, err));
    else if (ap_count_empty_results(&call) == 0)
      AP_TRY(check_call(c, &call, strcmp(instruction->name, AP_ATTENTION_BACKWARD) == 0, err));
  }
  return AP_OK;
}

static ap_status check_plan(checker *c, const char *path, ap_error *err) {
  ap_plan *plan;
  AP_TRY(ap_plan_load(path, err, &plan));
  ap_status status = AP_OK;
  for (int64_t rank = 0; status == AP_OK && rank < plan->world_size; rank++)
    status = check_rank(c, plan, rank, err);
  ap_plan_destroy(plan);
  return status;
}

static ap_status check_all(checker *c, char *const *paths, ap_error *err) {
  AP_TRY(ap_cudnn_load(err, &c->cudnn));
  AP_TRY(describe_gpu(c, err));
  if (!*paths)
    return check_cases(c, err);
  for (; *paths; paths++)
    AP_TRY(check_plan(c, *paths, err));
  return AP_OK;
}

int main(int argc, char **argv) {
  if (argc < 2) {
    fputs("usage: real_cudnn CAPABILITY [PLAN...]\n", stderr);
    return 2;
  }
  checker c = {.target = {.cudnn = &c.cudnn, .capability = (int)strtol(argv[1], NULL, 10)}};
  ap_error err;
  ap_status status = check_all(&c, argv + 2, &err);
  if (status != AP_OK)
    fprintf(stderr, "real_cudnn: %s\n", err.message);
  if (c.target.properties)
    c.cudnn.cudnnBackendDestroyDescriptor(c.target.properties);
  ap_arena_release(&c.arena);
  return status != AP_OK;
}
