/* The MPI entry points of a build with -Dmpi=disabled. */
#include "runtime/transport/transport.h"

static ap_status refuse(ap_error *err) {
  return ap_fail(err, AP_UNAVAILABLE,
                 "this autopar was built without MPI; configure it again with -Dmpi=enabled, or "
                 "run it without a launcher, and its ranks are threads");
}

ap_status ap_mpi_fabric_open(const ap_fabric_config *config, ap_error *err,
                             ap_neighbours *out_neighbours, ap_fabric **out_fabric) {
  (void)config, (void)out_neighbours;
  *out_fabric = NULL;
  return refuse(err);
}

ap_status ap_mpi_share(void *bytes, int size, double timeout_seconds, ap_error *err) {
  (void)bytes, (void)size, (void)timeout_seconds;
  return refuse(err);
}

void ap_mpi_withdraw(const ap_error *reason, double timeout_seconds) {
  (void)reason, (void)timeout_seconds;
}

bool ap_mpi_is_running(void) { return false; }

bool ap_mpi_compare_last_words(const ap_error *words) {
  (void)words;
  return false;
}
