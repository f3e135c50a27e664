write_llama = executable('write-llama', 'llama.c', dependencies: ir)
llama = custom_target(
  output: 'llama.mlir',
  command: write_llama,
  capture: true,
  build_by_default: true,
)

# examples/embed/ is built by a project of its own. This gives the linters its compile commands.
static_library(
  'embed-for-linters',
  files('embed/framework.c', 'embed/run_plan.c', 'embed/swiglu.c'),
  include_directories: includes,
  dependencies: mlir.partial_dependency(compile_args: true),
  build_by_default: false,
)
