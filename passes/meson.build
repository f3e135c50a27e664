options = declare_dependency(
  link_with: static_library('autopar-options', 'options.c', dependencies: base),
  dependencies: base,
)
