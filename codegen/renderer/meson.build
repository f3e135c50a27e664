# Each prelude is its files joined, as a list of numbers that initializes an array.
preludes = []
foreach target, parts : {
  'cpu': [
    'cpu_basics', 'shared', 'cpu_math', 'functions', 'convolution', 'attention', 'cpu_tiles',
    'cpu_attention', 'cpu_scatter',
  ],
  'cuda': [
    'cuda_basics', 'shared', 'cuda_math', 'functions', 'convolution', 'attention', 'cuda_packs',
    'cuda_attention', 'cuda_fragments', 'cuda_flash_attention', 'cuda_scatter',
  ],
}
  inputs = []
  foreach part : parts
    inputs += 'text' / part + '.inc'
  endforeach
  preludes += custom_target(
    input: inputs,
    output: target + '_prelude.bytes',
    command: ['sh', '-c', 'od -An -v -tu1 "$@" | sed "s/[0-9][0-9]*/&,/g"', 'embed', '@INPUT@'],
    capture: true,
  )
endforeach

renderer_lib = static_library(
  'autopar-renderer',
  files(
    'across_rows.c', 'along_rows.c', 'cpu.c', 'cuda.c', 'slices.c', 'renderer.c', 'templates.c', 'walker.c',
    'writer.c',
  ),
  preludes,
  dependencies: base,
)
renderer = declare_dependency(link_with: renderer_lib, dependencies: base)
