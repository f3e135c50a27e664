#include "runtime/plan/instructions.h"

#include <string.h>

#define FIELD(field, kind) {#field, AP_FIELD_##kind, offsetof(ap_instruction, field), false, 2}
#define OPTIONAL(field, kind) {#field, AP_FIELD_##kind, offsetof(ap_instruction, field), true, 2}
#define ADDED(version, field, kind)                                                                \
  {#field, AP_FIELD_##kind, offsetof(ap_instruction, field), true, version}
#define KERNEL_ARGUMENTS                                                                           \
  FIELD(mesh, MESH), OPTIONAL(cuts, CUTS), OPTIONAL(kernel_bytes, NUMBER),                         \
      ADDED(3, is_conditional, FLAG), ADDED(4, is_ragged, FLAG), ADDED(4, tiles, NUMBERS)

static const ap_field launch[] = {
    {"kernel", AP_FIELD_KERNEL, offsetof(ap_instruction, kernels), false, 2},
    KERNEL_ARGUMENTS,
    OPTIONAL(refusal, TEXT),
    ADDED(3, checks, TEXT),
    {0}};
static const ap_field matmul[] = {
    FIELD(spec, TEXT), OPTIONAL(numbers, NUMBERS), ADDED(3, is_conditional, FLAG), {0}};
static const ap_field call[] = {FIELD(name, TEXT),          FIELD(spec, TEXT),
                                OPTIONAL(numbers, NUMBERS), OPTIONAL(kernels, KERNELS),
                                KERNEL_ARGUMENTS,           {0}};
static const ap_field collective[] = {OPTIONAL(joins_next, FLAG), OPTIONAL(cause, CAUSE), {0}};
static const ap_field test[] = {ADDED(3, is_negated, FLAG), {0}};
static const ap_field in_round[] = {FIELD(mesh, MESH),       FIELD(cuts, CUTS),
                                    FIELD(numbers, NUMBERS), OPTIONAL(reads_counts, FLAG),
                                    OPTIONAL(name, TEXT),    {0}};
static const ap_field event[] = {FIELD(event, NUMBER), OPTIONAL(slots, NUMBER), {0}};

#define COLLECTIVE(name, kind, ...)                                                                \
  {                                                                                                \
      name,                                                                                        \
      {"plan.host." name, "plan.nccl." name},                                                      \
      AP_OP_COLLECTIVE,                                                                            \
      kind,                                                                                        \
      .fields = collective,                                                                        \
      __VA_ARGS__}

/* The first row that fits an instruction is its row. */
const ap_instruction_def ap_instruction_defs[AP_NUM_INSTRUCTION_DEFS] = {
    {"kernel", {"plan.launch", "plan.launch"}, AP_OP_LAUNCH, .fields = launch},
    {AP_MATMUL, {"plan.blas.gemm", "plan.cublas.gemm"}, AP_OP_CALL, .fields = matmul},
    {NULL, {"plan.call", "plan.call"}, AP_OP_CALL, .fields = call},
    {"record", {"plan.record", "plan.record"}, AP_OP_RECORD, .fields = event},
    {"wait", {"plan.wait", "plan.wait"}, AP_OP_WAIT, .fields = event},
    COLLECTIVE("all_reduce", AP_STEP_ALL_REDUCE),
    COLLECTIVE("all_gather", AP_STEP_ALL_GATHER),
    COLLECTIVE("reduce_scatter", AP_STEP_REDUCE_SCATTER),
    COLLECTIVE("all_to_all", AP_STEP_ALL_TO_ALL),
    COLLECTIVE("broadcast", AP_STEP_BROADCAST),
    COLLECTIVE("exchange", AP_STEP_EXCHANGE),
    {"test", {"plan.test", "plan.test"}, AP_OP_TEST, .fields = test},
    {"round", {"plan.round", "plan.round"}, AP_OP_ROUND, .fields = in_round},
    COLLECTIVE("dispatch", AP_STEP_ALL_TO_ALL, .is_ragged = true),
    COLLECTIVE("combine", AP_STEP_ALL_TO_ALL, .is_ragged = true, .returns = true),
};

static bool fits(const ap_instruction_def *def, const ap_instruction *instruction) {
  if (def->opcode != instruction->opcode)
    return false;
  if (def->opcode == AP_OP_COLLECTIVE)
    return def->collective == instruction->collective && def->is_ragged == instruction->is_ragged &&
           def->returns == instruction->returns;
  return def->opcode != AP_OP_CALL || !def->name || strcmp(def->name, instruction->name) == 0;
}

const ap_instruction_def *ap_instruction_def_of(const ap_instruction *instruction) {
  const ap_instruction_def *def = ap_instruction_defs;
  while (def + 1 < ap_instruction_defs + AP_NUM_INSTRUCTION_DEFS && !fits(def, instruction))
    def++;
  return def;
}

ap_instruction ap_blank_instruction(const ap_instruction_def *def) {
  return (ap_instruction){.opcode = def->opcode,
                          .collective = def->collective,
                          .is_ragged = def->is_ragged,
                          .returns = def->returns,
                          .name = def->name && def->opcode != AP_OP_ROUND ? def->name : "",
                          .refusal = "",
                          .checks = "",
                          .spec = "",
                          .cause = "",
                          .location = ""};
}

const char *ap_instruction_name(const ap_instruction *instruction) {
  return instruction->opcode == AP_OP_CALL ? instruction->name
                                           : ap_instruction_def_of(instruction)->name;
}
