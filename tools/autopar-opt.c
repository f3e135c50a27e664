/* A normal MLIR opt tool, with autopar's dialects and passes. */
#include "autopar/embed.h"
#include "dialects/bridge.h"
#include "passes/driver/source.h"

int main(int argc, char **argv) {
  MlirDialectRegistry registry = mlirDialectRegistryCreate();
  ap_register_dialects(registry);
  ap_register_passes();
  int status = ap_bridge_opt_main(argc, argv, registry, ap_prepare_source);
  mlirDialectRegistryDestroy(registry);
  return status;
}
