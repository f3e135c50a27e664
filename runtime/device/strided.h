/* Describes the copy of a box between two dense blocks, in as few dims as possible. */
#ifndef AP_RUNTIME_DEVICE_STRIDED_H
#define AP_RUNTIME_DEVICE_STRIDED_H

#include "runtime/device/device.h"

/* Dense memory that holds `box` of a tensor. */
typedef struct ap_region {
  char *data;
  ap_box box;
} ap_region;

/* Adds an innermost dim, merged into the last one if the strides allow. False if there is no room.
 */
bool ap_copy_add_dim(ap_copy *copy, int64_t extent, int64_t source_stride, int64_t target_stride);

/* `piece` lies in both regions and is not empty. */
ap_copy ap_copy_between(ap_dtype dtype, const ap_box *piece, const ap_region *source,
                        const ap_region *target);

/* Where `piece` starts, if it is one dense run of the region; otherwise NULL. */
char *ap_region_run(ap_dtype dtype, const ap_region *region, const ap_box *piece);

/* The strides of a dense box, in elements. */
void ap_box_strides(const ap_box *box, int64_t strides[AP_MAX_DIMS]);

#endif
