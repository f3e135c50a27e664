/* A safetensors file, as it is and with its header taken to end at the first line feed, so that a
 * change of the header's length is not the end of the run. Each tensor is read as every dtype. */
#include <string.h>

#include "base/checked.h"
#include "runtime/io/safetensors.h"
#include "tests/fuzz/target.h"

enum { LENGTH_BYTES = 8 };

static void read_tensor(const ap_stored_tensor *tensor) {
  int64_t count = 1;
  for (int dim = 0; dim < tensor->rank; dim++)
    HOLDS(tensor->shape[dim] >= 0 && ap_checked_mul(count, tensor->shape[dim], &count));
  void *target = calloc((size_t)count + 1, sizeof(int64_t));
  HOLDS(target);
  for (ap_dtype dtype = AP_F32; dtype <= AP_I1; dtype++) {
    ap_error err;
    ap_status status = ap_stored_tensor_convert(tensor, 0, count, dtype, target, &err);
    HOLDS(status == AP_OK || strstr(err.message, "element "));
  }
  free(target);
}

static void try_file(const void *bytes, size_t size) {
  ap_error err;
  ap_tensor_file *file;
  if (ap_tensor_file_view(bytes, size, "a.safetensors", &err, &file) != AP_OK) {
    HOLDS(!file && strstr(err.message, "a.safetensors: "));
    return;
  }
  static const char *const names[] = {"x", "w", "ids", "model.layers.0.weight"};
  for (int i = 0; i < AP_COUNT(names); i++) {
    ap_stored_tensor tensor;
    if (ap_tensor_file_find(file, names[i], &err, &tensor) == AP_OK)
      read_tensor(&tensor);
    else
      HOLDS(strstr(err.message, names[i]));
  }
  ap_tensor_file_close(file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  try_file(data, size);
  const uint8_t *header = data + LENGTH_BYTES;
  const uint8_t *end = size > LENGTH_BYTES ? memchr(header, '\n', size - LENGTH_BYTES) : NULL;
  if (!end)
    return 0;
  char *mended = malloc(size);
  HOLDS(mended);
  int64_t length = end + 1 - header;
  memcpy(mended, data, size);
  memcpy(mended, &length, LENGTH_BYTES);
  try_file(mended, size);
  free(mended);
  return 0;
}
