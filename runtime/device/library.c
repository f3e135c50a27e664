#include <string.h>

#include "runtime/device/device.h"

const ap_library *ap_find_library(const ap_device *device, const char *name) {
  const ap_library *const *row = device->table->libraries;
  while (*row && strcmp((*row)->name, name) != 0)
    row++;
  return *row;
}
