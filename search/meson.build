search_lib = static_library(
  'autopar-search',
  files(
    'compile.c', 'estimate.c', 'flags.c', 'meshes.c', 'model.c', 'ranking.c', 'search.c', 'space.c',
    'splits.c',
  ),
  dependencies: compiler,
)
search = declare_dependency(link_with: search_lib, dependencies: compiler)
