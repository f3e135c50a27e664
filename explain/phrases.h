/* Figures and names, as people read them. */
#ifndef AP_EXPLAIN_PHRASES_H
#define AP_EXPLAIN_PHRASES_H

#include "base/layout.h"

typedef AP_VEC(int64_t) rank_list;

/* Long text is cut short. */
AP_PRINTF(1, 2) ap_phrase phrase(const char *format, ...);

/* Three digits or more and a decimal prefix, as "121.2 MB". */
ap_phrase amount_phrase(double amount, const char *unit);
static inline ap_phrase bytes_phrase(int64_t bytes) { return amount_phrase((double)bytes, "B"); }

/* As "1.25 s" or "380 us". */
ap_phrase seconds_phrase(double seconds);

/* For ascending ranks, as "0-7, 16" or "1-61 by 4". A long list ends with its count. */
ap_phrase ranks_phrase(const rank_list *ranks);

/* "dir/model.mlir:3:8" as "model.mlir:3". */
ap_phrase line_phrase(const char *location);

#endif
