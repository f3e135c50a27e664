/* What a step will cost each rank, read from the plan alone. */
#ifndef AP_RUNTIME_PLAN_FORECAST_H
#define AP_RUNTIME_PLAN_FORECAST_H

#include "runtime/plan/calls.h"

/* As in the report. */
typedef struct ap_figures {
  int64_t received_bytes;
  int64_t collectives[AP_NUM_COLLECTIVES];
  int64_t library_calls[AP_NUM_CALL_FAMILIES], launches, kernel_bytes;
  int64_t matmul_flops, attention_flops, state_bytes, peak_bytes;
} ap_figures;

/* Starts as {.plan = plan}, and ends with ap_arena_release(&forecast.arena). It keeps each
 * program's equal instructions in groups, so a further rank costs little. */
typedef struct ap_forecast {
  const ap_plan *plan;
  ap_arena arena;
  struct ap_digested_program *programs;
} ap_forecast;

/* Fails if the rank is not in the world, or if a figure overflows. */
AP_NODISCARD ap_status ap_forecast_rank(ap_forecast *forecast, int64_t rank, ap_error *err,
                                        ap_figures *out_figures);

/* The step of a collective between these types, and the bytes that `rank` receives by it. Routing
 * is taken to be even. */
void ap_collective_step(const ap_instruction *collective, const ap_type *from, const ap_type *to,
                        ap_step *out_step);
int64_t ap_received_by(const ap_plan *plan, const ap_instruction *collective, const ap_step *step,
                       const ap_type *from, const ap_type *to, int64_t rank);

/* Whether `rank` calls the transport for this step; it does not where it would move nothing. */
bool ap_step_calls_transport(const ap_step *step, const ap_type *from, const ap_type *to,
                             int64_t rank);

#endif
