/* The programs that `probe` times. Each comes in sizes, for which `rung` counts from 0. */
#ifndef AP_TOOLS_AUTOPAR_PROBE_PROGRAM_H
#define AP_TOOLS_AUTOPAR_PROBE_PROGRAM_H

#include "base/text.h"

typedef void probe_writer(ap_text *text, int rung);

enum { NUM_LAYER_RUNGS = 8, NUM_STREAM_RUNGS = 4, NUM_SUM_RUNGS = 7 };

/* A transformer's layer with a loss, twice as wide at each rung. Every rank does the same. */
probe_writer probe_write_layer;
/* A gated unit, on more memory than a cache holds. */
probe_writer probe_write_stream;
/* An all-reduce among the ranks of each node, or across the nodes. */
probe_writer probe_write_near_sum, probe_write_far_sum;

#endif
