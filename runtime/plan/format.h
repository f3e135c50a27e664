/* A plan as bytes; docs/reference/plan-format.md describes them. */
#ifndef AP_RUNTIME_PLAN_FORMAT_H
#define AP_RUNTIME_PLAN_FORMAT_H

#include "runtime/plan/plan.h"

#define AP_MAX_PLAN_BYTES (INT64_C(1) << 32)

/* Whether the bytes are meant as a plan: they start with its magic, or very nearly. */
bool ap_plan_recognize(const void *bytes, size_t size);

/* Appends to an empty `bytes`, which the caller releases. */
AP_NODISCARD ap_status ap_plan_encode(const ap_plan *plan, ap_text *bytes, ap_error *err);

/* As ap_plan_load(). Messages call the bytes `name`; the plan keeps no pointer to either. */
AP_NODISCARD ap_status ap_plan_decode(const void *bytes, size_t size, const char *name,
                                      ap_error *err, ap_plan **out_plan);

#endif
