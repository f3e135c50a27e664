/* A normal MLIR opt tool, with autopar's dialects and passes. */
#include "autopar/embed.h"
#include "dialects/bridge.h"
#include "ir/marks.h"
#include "passes/driver/source.h"
#include "tools/bytecode_sandbox.h"

static char *load(const char *path, const char *name, ap_error *err, size_t *out_size) {
  ap_text bytes;
  char *source = NULL;
  if (ap_read_source(path, err, &bytes) == AP_OK && try_bytecode(&bytes, name, err) == AP_OK)
    source = ap_prepare_source(bytes.data, bytes.length, name, err, out_size);
  ap_text_release(&bytes);
  return source;
}

int main(int argc, char **argv) {
  MlirDialectRegistry registry = mlirDialectRegistryCreate();
  ap_register_dialects(registry);
  ap_register_passes();
  int status = ap_bridge_opt_main(argc, argv, registry, (ap_opt_hooks){load, ap_nearest_known});
  mlirDialectRegistryDestroy(registry);
  return status;
}
