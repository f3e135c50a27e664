/* The report's account of which experts the last step's tokens chose. */
#ifndef AP_EXPLAIN_EXPERT_TOKENS_H
#define AP_EXPLAIN_EXPERT_TOKENS_H

#include <jansson.h>

#include "runtime/session/session.h"

/* An object with a list for each layer, over all ranks. NULL if memory ran out. */
json_t *ap_describe_expert_tokens(const ap_session *session);

#endif
