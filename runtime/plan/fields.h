/* The fields of a plan file, in order. After reading, enums and lengths are in range, but only
 * ap_plan_check() can tell whether the plan makes sense. */
#ifndef AP_RUNTIME_PLAN_FIELDS_H
#define AP_RUNTIME_PLAN_FIELDS_H

#include "runtime/plan/codec.h"

/* The present version. A plan that is read starts as zeros. */
void ap_code_plan(ap_codec *c);
/* Reads version 1, and makes it a plan of the present one. */
void ap_read_version_1(ap_codec *c);

/* The parts that both versions have. The first is all that comes before the programs. */
void ap_code_shared_fields(ap_codec *c);
void ap_code_cut(ap_codec *c, ap_cut *cut);
void ap_code_bound_buffers(ap_codec *c, ap_plan_program *p);
void ap_code_job(ap_codec *c, ap_job *job);

#endif
