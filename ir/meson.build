ir_lib = static_library(
  'autopar-ir',
  files(
    'attrs.c', 'buffers.c', 'builder.c', 'builder_ops.c', 'checks.c', 'context.c', 'diagnostics.c',
    'element.c',
    'function.c', 'kernel.c', 'marks.c', 'mlir.c', 'op.c', 'op_table.c', 'origin.c',
    'placement.c', 'program.c', 'route.c', 'rule.c', 'seeds.c', 'standalone.c', 'types.c', 'verify.c',
    'declared/factors.c', 'declared/kernels.c', 'declared/table.c',
    'patterns/attention.c', 'patterns/masks.c', 'patterns/matching.c', 'patterns/patterns.c',
    'patterns/shifted_rows.c',
    'ops/attention.c', 'ops/attention_expansion.c', 'ops/attention_kernel.c',
    'ops/blocks.c', 'ops/builtin.c', 'ops/choice.c', 'ops/convolution.c',
    'ops/ctc.c', 'ops/grouped.c', 'ops/routing.c',
    'ops/custom_gradient.c', 'ops/elementwise.c', 'ops/embedding.c', 'ops/functions.c',
    'ops/gather.c', 'ops/integers.c', 'ops/kernels.c', 'ops/layouts.c', 'ops/loss.c', 'ops/matmul.c',
    'ops/micro_batch.c', 'ops/norms.c', 'ops/reduce.c', 'ops/rows.c', 'ops/scan.c', 'ops/sort.c',
    'ops/sequences.c', 'ops/sources.c', 'ops/views.c', 'ops/windows.c',
  ),
  dependencies: bridge,
)
ir = declare_dependency(link_with: ir_lib, dependencies: bridge)
