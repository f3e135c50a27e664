# These see what an embedder sees: the public headers and the shared libraries.
embedder_needs = [
  unit_main, mlir.partial_dependency(compile_args: true), dependency('threads'), libm,
  cc.find_library('dl'),
]
embedder = declare_dependency(
  link_with: [
    static_library('embedder', 'host.c', 'model.c', dependencies: embedder_needs),
    libautopar,
    libautopar_runtime,
  ],
  dependencies: embedder_needs,
)
embed_settings = {'AUTOPAR_CACHE_DIR': meson.current_build_dir() / 'kernel-cache'}
embed_tests = {}
foreach topic : ['declared', 'dlpack', 'passes', 'plans', 'process', 'transport']
  program = executable(topic + '_test', topic + '_test.c', dependencies: embedder)
  embed_tests += {topic: program}
  test('embed-' + topic, program, env: embed_settings, suite: 'unit', timeout: 600)
endforeach

# Every process runs the whole suite, as one rank. Open MPI never frees what it starts with.
mpirun = find_program('mpirun', required: false)
as_four_ranks = ['--allow-run-as-root', '--oversubscribe', '-np', '4']
launched_settings = {'ASAN_OPTIONS': 'abort_on_error=1:detect_leaks=0', 'CK_FORK': 'no'}
if open_mpi.found() and mpirun.found()
  test(
    'embed-plans-processes',
    mpirun,
    args: [as_four_ranks, embed_tests['plans']],
    env: embed_settings + launched_settings,
    suite: ['unit', 'mpi'],
    timeout: 600,
  )
endif
