options_lib = static_library('autopar-options', 'options.c', dependencies: runtime)
options = declare_dependency(link_with: options_lib, dependencies: runtime)

subdir('experts')
subdir('pipeline')
compiler_lib = static_library(
  'autopar-passes',
  files(
    'rewrite.c', 'table.c', 'work.c',
    'driver/compile.c', 'driver/module.c', 'driver/share_state.c', 'driver/source.c',
    'driver/text_limits.c',
    'layout/annotate.c', 'layout/graph.c', 'layout/held.c', 'layout/lint.c', 'layout/partition.c',
    'layout/propagate.c', 'layout/simplify.c', 'layout/strip.c',
    'memory/amp.c', 'memory/isolate.c', 'memory/micro_batch_loop.c',
    'memory/micro_batch.c', 'memory/micro_batch_states.c', 'memory/recompute.c',
    'memory/recompute_cheap.c',
    'memory/zero.c', 'memory/zero_params.c',
    'reshard/decompose.c', 'reshard/fold.c', 'reshard/lower.c', 'reshard/reshards.c',
    'sequence/chunk_loss.c', 'sequence/chunks.c', 'sequence/context_attention.c',
    'sequence/context_parallel.c', 'sequence/rotations.c', 'sequence/sequence_parallel.c',
    'sequence/unmerge_tokens.c',
    'train/autodiff.c', 'train/built_in.c', 'train/guards.c', 'train/optimizer.c',
    'train/sides.c',
    'train/shared_weights.c', 'train/update.c', 'train/update_function.c',
  ),
  experts_sources,
  pipeline_sources,
  dependencies: [codegen, options],
)
compiler = declare_dependency(link_with: compiler_lib, dependencies: [codegen, options])
