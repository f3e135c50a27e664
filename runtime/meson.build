runtime_sources = files(
  'checkpoint/folder.c',
  'checkpoint/index.c',
  'checkpoint/load.c',
  'checkpoint/match.c',
  'checkpoint/save.c',
  'device/c_compiler.c',
  'device/cache_pruning.c',
  'device/cpu.c',
  'device/cpu_blas.c',
  'device/cpu_kernels.c',
  'device/cpu_small_gemm.c',
  'device/kernel_cache.c',
  'device/strided.c',
  'executor/call.c',
  'executor/executor.c',
  'executor/groupings.c',
  'executor/prepare_bucket.c',
  'executor/prepare_collective.c',
  'executor/prepare_exchange.c',
  'executor/prepare_matmul.c',
  'explain/charts.c',
  'explain/collectives.c',
  'explain/explain.c',
  'explain/html.c',
  'explain/memory.c',
  'explain/phrases.c',
  'explain/schedule.c',
  'explain/survey.c',
  'explain/text.c',
  'host/bell.c',
  'host/elements.c',
  'host/machine.c',
  'host/team.c',
  'io/file.c',
  'io/file_kind.c',
  'io/reader.c',
  'io/safetensors.c',
  'plan/check.c',
  'plan/check_buckets.c',
  'plan/check_collectives.c',
  'plan/check_streams.c',
  'plan/check_structure.c',
  'plan/collective.c',
  'plan/copies.c',
  'plan/exchange.c',
  'plan/fields.c',
  'plan/forecast.c',
  'plan/format.c',
  'plan/plan.c',
  'plan/query.c',
  'plan/spec.c',
  'session/dlpack.c',
  'session/feed.c',
  'session/fetch.c',
  'session/notes.c',
  'session/processes.c',
  'session/report.c',
  'session/session.c',
  'session/step.c',
  'session/together.c',
  'session/trace.c',
  'transport/launcher.c',
  'transport/threads.c',
  'transport/waits.c',
)
# The commands hold their own copy, so that they can be carried to another machine. Debian's archive
# is not position-independent, so the shared library cannot.
shared_jansson = dependency('jansson')
jansson = cc.find_library('jansson', static: true, required: false)
if not jansson.found()
  jansson = shared_jansson
endif
cc.has_header('dlpack/dlpack.h', required: true)
runtime_dependencies = [
  base, shared_jansson.partial_dependency(compile_args: true), dependency('threads'),
  cc.find_library('dl'),
]

subdir('cuda')
subdir('transport/mpi')

runtime_lib = static_library(
  'autopar-runtime',
  runtime_sources,
  c_args: ['-fopenmp-simd', '-fno-trapping-math'],
  dependencies: runtime_dependencies,
)
runtime = declare_dependency(link_with: runtime_lib, dependencies: [runtime_dependencies, jansson])
