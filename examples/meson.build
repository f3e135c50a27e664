write_llama = executable('write-llama', 'llama.c', dependencies: ir)
llama = custom_target(
  output: 'llama.mlir',
  command: write_llama,
  capture: true,
  build_by_default: true,
)
