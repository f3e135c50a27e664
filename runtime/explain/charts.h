/* The two pictures of a survey, as SVG on one time axis. The page's style sheet colours them. */
#ifndef AP_RUNTIME_EXPLAIN_CHARTS_H
#define AP_RUNTIME_EXPLAIN_CHARTS_H

#include "runtime/explain/survey.h"

/* Both need a schedule of some length. They write no name that came from the program. */
void chart_timeline(const survey *s, ap_text *page);
AP_NODISCARD ap_status chart_memory(survey *s, ap_text *page, ap_error *err);

#endif
