/* What the patterns ask of a value. None reaches through a value whose layout is written. */
#ifndef AP_IR_PATTERNS_MATCHING_H
#define AP_IR_PATTERNS_MATCHING_H

#include "ir/builder.h"

/* Whether an op of that name makes the value, which may be null. */
bool ap_made_by(ap_builder *builder, MlirValue value, const char *name, ap_op *out_op);
/* NaN unless the value is a constant with one number everywhere. */
double ap_number_of(ap_builder *builder, MlirValue value);
/* The same, also for a value that has a layout, and through ops that only move or convert it. */
double ap_number_behind(ap_builder *builder, MlirValue value);
/* Gives the op that has made `built`, which may be null, the ap.keep_f32 of `like`. */
MlirValue ap_keeping_f32(MlirValue built, const ap_op *like);

#endif
