/* What this process may use of the machine, within its affinity and its control groups. */
#ifndef AP_RUNTIME_HOST_MACHINE_H
#define AP_RUNTIME_HOST_MACHINE_H

#include <stdint.h>

#include "base/text.h"

/* At least 1. */
int64_t ap_machine_cores(void);
int64_t ap_machine_memory_bytes(void);
/* The memory limit of the control group in `folder`, less what it holds; 0 or less for no limit. */
int64_t ap_group_memory_left(const char *folder);
/* Appends what tells this kind of processor from others. */
void ap_machine_describe_processor(ap_text *text);
/* Equal for processes that share a machine and its process ids, and for those that may run on the
 * same cores. */
uint64_t ap_machine_identity(void);
uint64_t ap_machine_affinity_identity(void);
/* From a fixed point in the past. */
double ap_seconds_now(void);

#endif
