/* A program's bytes, up to where MLIR's parser would take over. */
#include <string.h>

#include "passes/driver/source.h"
#include "tests/fuzz/target.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  ap_error err;
  size_t length;
  char *text = ap_prepare_source(data, size, "a.mlir", &err, &length);
  HOLDS(text ? text[length] == '\0' : strncmp(err.message, "a.mlir:", strlen("a.mlir:")) == 0);
  if (text && ap_is_bytecode(data, size))
    HOLDS(length == size && memcmp(text, data, size) == 0);
  free(text);
  return 0;
}
