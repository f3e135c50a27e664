/* The two pictures of an explanation, as SVG on one time axis. The page's style sheet colours them.
 */
#ifndef AP_EXPLAIN_CHARTS_H
#define AP_EXPLAIN_CHARTS_H

#include "explain/explanation.h"

/* Both need a schedule of some length. They write no name that came from the program. */
void chart_timeline(const explanation *s, ap_text *page);
AP_NODISCARD ap_status chart_memory(explanation *s, ap_text *page, ap_error *err);

#endif
