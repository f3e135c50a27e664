#include "timing/costs.h"

#include <math.h>

static double rate_at(const ap_curve *curve, double size) {
  int above = 0;
  while (above < curve->count && curve->points[above].size < size)
    above++;
  if (above == 0 || above == curve->count)
    return curve->points[above ? above - 1 : 0].rate;
  double low = curve->points[above - 1].size, high = curve->points[above].size;
  double slow = curve->points[above - 1].rate, fast = curve->points[above].rate;
  return slow * pow(fast / slow, log(size / low) / log(high / low));
}

static double seconds_for(const ap_curve *curve, double size) {
  return size > 0 ? fmax(size, curve->points[0].size) / rate_at(curve, size) : 0;
}

static double best_rate(const ap_curve *curve) {
  double rate = 0;
  for (int i = 0; i < curve->count; i++)
    rate = fmax(rate, curve->points[i].rate);
  return rate;
}

static const ap_curve *arithmetic_of(const ap_cluster *cluster, ap_work work) {
  return &(work.kind == AP_WORK_PRODUCT ? cluster->products : cluster->attention)[work.precision];
}

/* A product that stays in the cache beats the rate of kernels, so only the best of that counts. */
double ap_work_seconds(const ap_cluster *cluster, ap_work work) {
  double seconds = work.kind == AP_WORK_KERNEL
                       ? seconds_for(&cluster->kernels, work.bytes)
                       : fmax(seconds_for(arithmetic_of(cluster, work), work.flops),
                              work.bytes / best_rate(&cluster->kernels));
  return fmax(seconds, cluster->launch_seconds);
}

double ap_least_seconds(const ap_cluster *cluster, ap_work work) {
  return work.kind == AP_WORK_KERNEL ? work.bytes / best_rate(&cluster->kernels)
                                     : work.flops / best_rate(arithmetic_of(cluster, work));
}

ap_spread ap_spread_of(const ap_cluster *cluster, const ap_mesh *mesh, ap_axes group) {
  int64_t node_size = (int64_t)cluster->ranks_per_node, node = ap_mesh_rank(mesh, 0) / node_size;
  ap_spread spread = {.members = ap_mesh_parts(mesh, group)};
  for (int64_t i = 0; i < spread.members; i++)
    spread.on_node += ap_mesh_rank(mesh, ap_mesh_move(mesh, 0, group, i)) / node_size == node;
  return spread;
}

double ap_messages_time(const ap_cluster *cluster, double near_bytes, double far_bytes) {
  return fmax(
      seconds_for(&cluster->link, near_bytes),
      far_bytes > 0 ? cluster->network_seconds + far_bytes / cluster->network_bytes_per_second : 0);
}

/* A group's rings leave a node through the ports of all its ranks there. */
double ap_collective_time(const ap_cluster *cluster, ap_step_kind kind, ap_spread spread,
                          double bytes) {
  double members = (double)spread.members, near = (double)spread.on_node;
  if (bytes <= 0 || members <= 1)
    return 0;
  double nodes = ceil(members / near), passes = kind == AP_STEP_ALL_REDUCE ? 2 : 1;
  double latency = passes * (nodes - 1) * cluster->network_seconds;
  if (kind == AP_STEP_ALL_TO_ALL) {
    double each = bytes / (members - 1);
    return fmax(ap_messages_time(cluster, each * (near - 1), each * (members - near)), latency);
  }
  double steps = passes * (near - 1);
  double inside = steps > 0 ? steps * seconds_for(&cluster->link, bytes / steps) : 0;
  double across = nodes > 1 ? bytes / (near * cluster->network_bytes_per_second) : 0;
  return fmax(inside, across) + latency;
}
