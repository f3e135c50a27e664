/* The fields of a plan file, in order. One walk over the plan both reads and writes them, so the
 * two cannot drift apart. */
#ifndef AP_RUNTIME_PLAN_FIELDS_H
#define AP_RUNTIME_PLAN_FIELDS_H

#include "runtime/plan/plan.h"

enum { AP_WORD_BYTES = 8 };

void ap_word_store(void *bytes, uint64_t word);
uint64_t ap_word_load(const void *bytes);

/* A failure shows in `bytes->failed`. */
void ap_fields_write(const ap_plan *plan, ap_text *bytes);

/* Fills a zeroed plan. Enums and lengths are in range afterwards, but only ap_plan_check() can tell
 * whether the plan makes sense. */
AP_NODISCARD ap_status ap_fields_read(const char *bytes, size_t size, ap_plan *plan, ap_error *err);

#endif
