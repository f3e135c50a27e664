runtime_sources = files(
  'device/kernel_cache.c',
  'io/file.c',
  'plan/check.c',
  'plan/check_collectives.c',
  'plan/check_streams.c',
  'plan/check_structure.c',
  'plan/collective.c',
  'plan/exchange.c',
  'plan/fields.c',
  'plan/forecast.c',
  'plan/format.c',
  'plan/plan.c',
  'plan/query.c',
  'plan/spec.c',
)
jansson = cc.find_library('jansson', has_headers: 'jansson.h', static: true, required: false)
if not jansson.found()
  jansson = dependency('jansson')
endif
runtime_dependencies = [base, jansson, dependency('threads'), cc.find_library('dl')]

runtime_lib = static_library('autopar-runtime', runtime_sources, dependencies: runtime_dependencies)
runtime = declare_dependency(link_with: runtime_lib, dependencies: runtime_dependencies)
