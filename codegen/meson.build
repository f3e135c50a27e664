subdir('renderer')

codegen_lib = static_library(
  'autopar-codegen',
  files(
    'actions.c', 'aliases.c', 'bindings.c', 'conditions.c', 'emit.c', 'epilogues.c', 'flatten.c', 'fusion.c', 'job_order.c',
    'loops.c', 'lower.c', 'placement.c', 'plan_writer.c', 'rings.c', 'rounds.c', 'schedules.c', 'streams.c',
    'timeline.c', 'values.c',
  ),
  dependencies: [ir, runtime, renderer],
)
codegen = declare_dependency(link_with: codegen_lib, dependencies: [ir, runtime, renderer])
