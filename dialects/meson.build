tblgen = [mlir_project.get_variable('tblgen'), '-I' + mlir_project.get_variable('include_dir')]
generated = []
foreach dialect, own : {'ap': ['attrs', 'attrdef'], 'plan': ['types', 'typedef']}
  foreach part : [['dialect', 'dialect'], ['ops', 'op'], own]
    foreach suffix, what : {'h': 'decls', 'cpp': 'defs'}
      generated += custom_target(
        input: dialect + '.td',
        output: '@0@_@1@.@2@.inc'.format(dialect, part[0], suffix),
        command: [tblgen, '--gen-@0@-@1@'.format(part[1], what), '@INPUT@', '-o', '@OUTPUT@'],
      )
    endforeach
  endforeach
endforeach

# Almost all of this is generated code, which is slow to optimize or instrument and gains little.
# NDEBUG matches how MLIR itself was built.
bridge_lib = static_library(
  'autopar-bridge',
  ['access.cpp', 'ap.cpp', 'declared.cpp', 'passes.cpp', 'plan.cpp', generated],
  cpp_args: ['-DNDEBUG', '-fno-exceptions', '-Wno-unused-parameter', '-fno-sanitize=all'],
  dependencies: [mlir, base],
  override_options: ['optimization=1', 'debug=false'],
)
bridge = declare_dependency(link_with: bridge_lib, dependencies: [mlir, base])
