#include "search/compile.h"

#include <pthread.h>

#include "autopar/embed.h"
#include "autopar/runtime.h"
#include "explain/report_parts.h"
#include "ir/context.h"
#include "passes/passes.h"

/* As much as a process's first thread usually has. */
enum { STACK_BYTES = 8 << 20 };

ap_status ap_workers_open(ap_search_worker *workers, const void *source, size_t size,
                          const char *name, ap_error *err) {
  for (ap_search_worker *w = workers; w < workers + AP_NUM_WORKERS; w++) {
    MlirModule module;
    w->context = ap_context_create();
    AP_TRY(ap_parse(w->context, source, size, name, err, &module));
    w->module = module;
  }
  return AP_OK;
}

static ap_status describe(ap_search_worker *w, const ap_plan *plan) {
  ap_arena scratch = {0};
  ap_status status = ap_predict(plan, &scratch, &w->error, &w->candidate.prediction);
  ap_arena_release(&scratch);
  AP_TRY(status);
  w->candidate.strategy = ap_describe_strategy(plan);
  return w->candidate.strategy ? AP_OK : ap_out_of_memory(&w->error);
}

static void *work(void *worker) {
  ap_search_worker *w = worker;
  ap_plan *plan;
  w->status = ap_compile_module(w->module, w->candidate.options, &w->error, &plan);
  if (w->status == AP_OK)
    w->status = describe(w, plan);
  ap_plan_destroy(plan);
  return NULL;
}

void ap_workers_run(ap_search_worker *workers) {
  pthread_t threads[AP_NUM_WORKERS];
  bool has_thread[AP_NUM_WORKERS] = {0};
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  for (int i = AP_NUM_WORKERS - 1; i >= 0; i--) {
    if (!workers[i].candidate.options)
      continue;
    has_thread[i] = i > 0 && pthread_create(&threads[i], &attributes, work, &workers[i]) == 0;
    if (!has_thread[i])
      work(&workers[i]);
  }
  pthread_attr_destroy(&attributes);
  for (int i = 0; i < AP_NUM_WORKERS; i++)
    if (has_thread[i])
      pthread_join(threads[i], NULL);
}

void ap_workers_close(ap_search_worker *workers) {
  for (ap_search_worker *w = workers; w < workers + AP_NUM_WORKERS; w++) {
    ap_candidate_release(&w->candidate);
    if (w->module.ptr)
      mlirModuleDestroy(w->module);
    if (w->context.ptr)
      mlirContextDestroy(w->context);
  }
}
