/* Contexts that know autopar's dialects. */
#ifndef AP_IR_CONTEXT_H
#define AP_IR_CONTEXT_H

#include "autopar/embed.h"

/* A single-threaded context with the dialects loaded. The caller destroys it. */
MlirContext ap_context_create(void);

#endif
