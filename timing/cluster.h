/* The machines that times are predicted for. docs/reference/clusters.md describes the file. */
#ifndef AP_TIMING_CLUSTER_H
#define AP_TIMING_CLUSTER_H

#include "runtime/plan/plan.h"

enum { AP_MAX_CURVE_POINTS = 16 };

/* The rate at which work of a size gets done. Between points it follows the size's logarithm. Work
 * below the first takes as long as that, and work above the last goes at its rate. */
typedef struct ap_curve {
  int count;
  struct {
    double size, rate;
  } points[AP_MAX_CURVE_POINTS];
} ap_curve;

/* What the arithmetic is done in. */
typedef enum ap_precision { AP_IN_F32, AP_IN_TF32, AP_IN_BF16, AP_NUM_PRECISIONS } ap_precision;

/* All figures are those of one rank, in bytes, FLOP and seconds. */
struct ap_cluster {
  char name[64];
  double ranks_per_node, memory_bytes, reserved_bytes;
  double peak_flops[AP_NUM_PRECISIONS];
  ap_curve products[AP_NUM_PRECISIONS], attention[AP_NUM_PRECISIONS];
  ap_curve kernels; /* by the bytes that they read and write */
  ap_curve link;    /* one step of a ring inside a node, by its bytes */
  double network_bytes_per_second, network_seconds;
  double launch_seconds;
  double contention; /* the part of a collective's time that compute beside it loses */
};

/* NULL after the last. */
const ap_cluster *ap_preset_cluster(int index);
/* For predictions that name no cluster. */
const ap_cluster *ap_default_cluster(ap_target target);

/* The preset of that name, or else the file. */
AP_NODISCARD ap_status ap_cluster_read(const char *name, ap_error *err, ap_cluster *out_cluster);
/* The caller frees the text. NULL if memory ran out. */
char *ap_cluster_to_json(const ap_cluster *cluster);

static inline bool ap_cluster_holds(const ap_cluster *cluster, double bytes) {
  return bytes + cluster->reserved_bytes <= cluster->memory_bytes;
}

#endif
