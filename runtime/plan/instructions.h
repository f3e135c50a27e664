/* The kinds of instruction, each stated once. This table drives the plan file's codec, the emitter
 * of the plan dialect and its reader. */
#ifndef AP_RUNTIME_PLAN_INSTRUCTIONS_H
#define AP_RUNTIME_PLAN_INSTRUCTIONS_H

#include "runtime/plan/calls.h"

typedef enum ap_field_kind {
  AP_FIELD_NUMBER,  /* an int64_t */
  AP_FIELD_FLAG,    /* a bool */
  AP_FIELD_TEXT,    /* a const char * */
  AP_FIELD_CAUSE,   /* a const char *, which the dialect keeps in the op's location */
  AP_FIELD_NUMBERS, /* an ap_numbers */
  AP_FIELD_KERNEL,  /* an ap_numbers with the index of one kernel */
  AP_FIELD_KERNELS, /* an ap_numbers of indices of kernels */
  AP_FIELD_MESH,    /* an int64_t, the index of a mesh */
  AP_FIELD_CUTS,    /* `num_cuts` and `cuts`; it follows their mesh */
} ap_field_kind;

typedef struct ap_field {
  const char *name; /* of the attribute in the dialect */
  ap_field_kind kind;
  size_t offset;    /* in an ap_instruction */
  bool is_optional; /* the dialect leaves it out where it is zero or empty */
  int since;        /* the first version of the plan file that has it */
} ap_field;

typedef struct ap_instruction_def {
  const char *name;                /* for people; NULL for a call that has its own */
  const char *ops[AP_NUM_TARGETS]; /* in the dialect */
  ap_opcode opcode;
  ap_step_kind collective;
  const ap_field *fields;  /* besides the stream, the buffers and the location; ends with no name */
  bool is_ragged, returns; /* of a collective */
} ap_instruction_def;

/* Plans store the numbers of the rows. */
enum { AP_NUM_INSTRUCTION_DEFS = 15 };
extern const ap_instruction_def ap_instruction_defs[AP_NUM_INSTRUCTION_DEFS];

const ap_instruction_def *ap_instruction_def_of(const ap_instruction *instruction);
/* An instruction of that row, with empty texts and zeros. */
ap_instruction ap_blank_instruction(const ap_instruction_def *def);
/* As "kernel", "matmul" or "all_reduce". */
const char *ap_instruction_name(const ap_instruction *instruction);

#endif
