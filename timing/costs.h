/* How long one piece of work takes on a cluster. The simulation of a plan, the passes and the
 * search all ask these. */
#ifndef AP_TIMING_COSTS_H
#define AP_TIMING_COSTS_H

#include "timing/cluster.h"

typedef enum ap_work_kind {
  AP_WORK_PRODUCT, /* convolutions too */
  AP_WORK_ATTENTION,
  AP_WORK_KERNEL,
  AP_WORK_COLLECTIVE,
  AP_NUM_WORK_KINDS,
} ap_work_kind;

/* Of one rank. */
typedef struct ap_work {
  ap_work_kind kind;
  ap_precision precision;
  double flops, bytes; /* that it reads and writes or, in a collective, receives */
} ap_work;

static inline ap_precision ap_precision_of(ap_dtype dtype, ap_switches switches) {
  return dtype == AP_BF16 ? AP_IN_BF16 : switches.tf32 ? AP_IN_TF32 : AP_IN_F32;
}

/* For all but collectives. Arithmetic and memory go on at once, so the slower decides. */
double ap_work_seconds(const ap_cluster *cluster, ap_work work);

/* At the best rates, whatever its size. */
double ap_least_seconds(const ap_cluster *cluster, ap_work work);

/* Where a group's ranks are. */
typedef struct ap_spread {
  int64_t members, on_node;
} ap_spread;

/* Of the group of the mesh's first rank. */
ap_spread ap_spread_of(const ap_cluster *cluster, const ap_mesh *mesh, ap_axes group);
/* For a named collective, by the bytes that a rank receives. */
double ap_collective_time(const ap_cluster *cluster, ap_step_kind kind, ap_spread spread,
                          double bytes);
/* For messages that arrive together, from the rank's node and from others. */
double ap_messages_time(const ap_cluster *cluster, double near_bytes, double far_bytes);

#endif
