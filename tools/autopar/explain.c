/* What a step would cost each rank, for people. */
#include <inttypes.h>

#include "runtime/plan/forecast.h"
#include "tools/autopar/verbs.h"

ap_status explain_print(FILE *stream, const ap_plan *plan, int64_t rank, ap_error *err) {
  ap_forecast forecast = {.plan = plan};
  int64_t end = rank == AP_ALL_RANKS ? plan->world_size : rank + 1;
  ap_status status = AP_OK;
  fprintf(stream, "%6s %14s %12s %14s %12s %12s\n", "rank", "received MB", "collectives",
          "matmul GFLOP", "state MB", "peak MB");
  for (int64_t i = rank == AP_ALL_RANKS ? 0 : rank; i < end; i++) {
    ap_figures figures;
    status = ap_forecast_rank(&forecast, i, err, &figures);
    if (status != AP_OK)
      break;
    int64_t calls = 0;
    for (int kind = 0; kind < AP_NUM_COLLECTIVES; kind++)
      calls += figures.collectives[kind];
    fprintf(stream, "%6" PRId64 " %14.3f %12" PRId64 " %14.3f %12.3f %12.3f\n", i,
            (double)figures.received_bytes / 1e6, calls, (double)figures.matmul_flops / 1e9,
            (double)figures.state_bytes / 1e6, (double)figures.peak_bytes / 1e6);
  }
  ap_arena_release(&forecast.arena);
  return status;
}
