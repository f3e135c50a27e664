/* A call to a device or a transport with every argument worked out, and how a rank's instructions
 * become such calls. */
#ifndef AP_RUNTIME_EXECUTOR_CALL_H
#define AP_RUNTIME_EXECUTOR_CALL_H

#include "runtime/device/strided.h"
#include "runtime/executor/groupings.h"
#include "runtime/executor/library_calls.h"

typedef enum ap_call_kind {
  AP_CALL_LAUNCH,
  AP_CALL_LIBRARY,
  AP_CALL_COPY,
  AP_CALL_COLLECTIVE,
  AP_CALL_EXCHANGE,
  AP_CALL_RECORD,
  AP_CALL_WAIT,
  AP_CALL_TEST,
  AP_CALL_ROUND,
  AP_CALL_EXCHANGE_ROWS,
} ap_call_kind;

/* The stream, the kernels and the event are those of the call's instruction. */
typedef struct ap_call {
  ap_call_kind kind;
  union {
    struct {
      void **buffers;
      int64_t *cuts;
      uint32_t micro_batch_cuts; /* bit i: the offset of cut i is set for each job */
      uint32_t ragged_cuts;      /* bit i: its extent is set for each round */
      const ap_prepared_call *library;
    } compute; /* of the kinds that take their instruction's buffers as they are */
    const ap_copy *copy;
    struct {
      int64_t count;
      const ap_collective *segments;
    } collective;
    struct {
      int64_t count;
      const ap_message *messages;
    } exchange;
  };
} ap_call;

typedef AP_VEC(ap_call) ap_calls;

/* Where a rank's buffers lie on its device. */
typedef struct ap_memory {
  char *arena;
  char **held; /* by binding */
} ap_memory;

char *ap_address_of(const ap_memory *memory, const ap_plan_program *program,
                    const ap_buffer *buffer, int64_t micro_batch);

/* One instruction of one rank, on its way to becoming calls. */
typedef struct ap_preparation {
  const ap_plan *plan;
  const ap_plan_program *program;
  const ap_groupings *groupings;
  const ap_map *grouped_steps;
  const ap_library_calls *libraries;
  const ap_instruction *instruction;
  int64_t rank;
  int64_t micro_batch; /* of some job that runs the instruction */
  const ap_memory *memory;
  ap_arena *arena; /* owns the calls */
  ap_calls *calls; /* appended to */
  ap_error *err;
} ap_preparation;

/* The rank's block of an operand. Scratch space has no box. */
ap_region ap_prepared_region(const ap_preparation *p, int operand);

AP_NODISCARD ap_status ap_add_call(const ap_preparation *p, ap_call call);
AP_NODISCARD ap_status ap_add_copy(const ap_preparation *p, ap_copy copy);

AP_NODISCARD ap_status ap_prepare_instruction(const ap_preparation *p);
/* For the bucket that starts at the instruction: all packing, one transport call, all unpacking. */
AP_NODISCARD ap_status ap_prepare_bucket(const ap_preparation *p);
AP_NODISCARD ap_status ap_prepare_named_collective(const ap_preparation *p);
AP_NODISCARD ap_status ap_prepare_exchange(const ap_preparation *p);

#endif
