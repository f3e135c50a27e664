/* The strategies that a search has compiled and found to fit. */
#ifndef AP_SEARCH_RANKING_H
#define AP_SEARCH_RANKING_H

#include <jansson.h>

#include "autopar/search.h"
#include "timing/prediction.h"

typedef struct ap_candidate {
  ap_options *options;
  json_t *strategy;
  ap_prediction prediction; /* its figures alone */
} ap_candidate;

struct ap_search {
  ap_arena arena;
  ap_cluster cluster;
  int64_t ranks, num_estimated, num_compiled;
  AP_VEC(ap_candidate) candidates; /* the fastest first */
};

/* Takes the candidate, and leaves zeros, unless it fails. */
AP_NODISCARD ap_status ap_add_candidate(ap_search *search, ap_candidate *candidate, ap_error *err);
/* Leaves zeros. */
void ap_candidate_release(ap_candidate *candidate);

#endif
