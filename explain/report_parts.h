/* The members that a report and a search's candidates both have. Each is NULL if memory ran out. */
#ifndef AP_EXPLAIN_REPORT_PARTS_H
#define AP_EXPLAIN_REPORT_PARTS_H

#include <jansson.h>

#include "timing/prediction.h"

/* The flags that the plan was compiled with, one word each. */
json_t *ap_describe_strategy(const ap_plan *plan);
json_t *ap_describe_prediction(const ap_prediction *prediction);

#endif
