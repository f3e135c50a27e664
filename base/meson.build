base_lib = static_library(
  'autopar-base',
  files(
    'arena.c', 'error.c', 'hash.c', 'layout.c', 'map.c', 'mesh.c', 'nearest.c', 'reshard_step.c',
    'text.c', 'unicode.c',
  ),
  include_directories: includes,
  dependencies: xxhash.partial_dependency(compile_args: true),
)
base = declare_dependency(link_with: base_lib, include_directories: includes, dependencies: libm)
