/* The CUDA entry points of a build that had no CUDA toolkit. */
#include "runtime/transport/transport.h"

static ap_status refuse(ap_error *err) {
  return ap_fail(err, AP_UNAVAILABLE,
                 "this autopar was built without the CUDA back end; install the CUDA toolkit and "
                 "NCCL, and configure it again with -Dcuda=enabled");
}

ap_status ap_cuda_backend_open(int64_t local_ranks, ap_error *err, ap_backend **out_backend) {
  (void)local_ranks;
  *out_backend = NULL;
  return refuse(err);
}

ap_status ap_cuda_embed_images(ap_plan *plan, const char *archs, ap_error *err) {
  (void)plan;
  (void)archs;
  return refuse(err);
}

ap_status ap_nccl_fabric_open(const ap_fabric_config *config, ap_error *err,
                              ap_fabric **out_fabric) {
  (void)config;
  *out_fabric = NULL;
  return refuse(err);
}
