sketch = declare_dependency(
  link_with: static_library('sketch', 'sample.c', 'sketch.c', dependencies: [runtime, unit_main]),
  dependencies: [runtime, unit_main],
)
runtime_test_environment = {'AUTOPAR_CACHE_DIR': meson.current_build_dir() / 'kernel-cache'}

# These run on the target that AUTOPAR_TEST_TARGET names.
conformance_sources = files('conformance_device.c', 'conformance_transport.c', 'rig.c')
runtime_tests = {'conformance': executable('conformance', conformance_sources, dependencies: sketch)}
foreach name : ['buckets', 'calls', 'collectives', 'job_loops', 'matmul', 'rings']
  runtime_tests += {name: executable(name, name + '.c', dependencies: sketch)}
endforeach

foreach name : [
  'checkpoint', 'command', 'explain', 'files', 'plan_check', 'plan_file', 'plan_rounds', 'session', 'stages',
]
  runtime_tests += {
    name: executable(
      name,
      name + '.c',
      c_args: '-DAP_TEST_DATA="@0@"'.format(meson.current_source_dir() / 'data'),
      dependencies: [command_parts, sketch],
    ),
  }
endforeach

runtime_tests += {
  'without_mpi': executable(
    'without_mpi',
    files('../../../runtime/transport/mpi/absent.c', 'without_mpi.c'),
    dependencies: sketch,
  ),
}

foreach name, program : runtime_tests
  test('runtime-' + name, program, env: runtime_test_environment, suite: 'unit', timeout: 300)
endforeach

# Every process runs the whole suite, as one rank. Open MPI never frees what it starts with.
mpirun = find_program('mpirun', required: false)
if open_mpi.found() and mpirun.found()
  foreach launch : [['2', '0'], ['6', '0'], ['3', '4104']]
    test(
      'conformance-@0@-processes'.format(launch[0]),
      mpirun,
      args: ['--allow-run-as-root', '--oversubscribe', '-np', launch[0], runtime_tests['conformance']],
      env: runtime_test_environment + {
        'ASAN_OPTIONS': 'abort_on_error=1:detect_leaks=0',
        'AUTOPAR_TEST_PIECE_BYTES': launch[1],
        'CK_FORK': 'no',
      },
      suite: ['unit', 'mpi'],
      timeout: 300,
    )
  endforeach
else
  test(
    'conformance-processes',
    find_program('sh'),
    args: ['-c', 'echo "skipped: Open MPI is not installed"; exit 77'],
    suite: ['unit', 'mpi'],
  )
endif

# The thread transport and all that it runs, under ThreadSanitizer. These objects take the place of
# the runtime's own. The sanitizer cannot be combined with ASan, so that build leaves this out.
tsan = '-fsanitize=thread'
if not cc.links('int main(void) { return 0; }', args: tsan, name: 'ThreadSanitizer') or get_option('b_sanitize') != 'none'
  test('races', find_program('sh'), args: ['-c', 'echo "skipped: this build cannot use ThreadSanitizer"; exit 77'], suite: 'races')
  subdir_done()
endif
watched = static_library(
  'watched',
  files(
    '../../../runtime/host/bell.c',
    '../../../runtime/host/elements.c',
    '../../../runtime/host/team.c',
    '../../../runtime/transport/threads.c',
  ),
  c_args: [tsan, '-fopenmp-simd'],
  dependencies: runtime_dependencies,
)
foreach name, sources : {'races': conformance_sources, 'planted_race': files('planted_race.c')}
  test(
    name,
    find_program('without-aslr'),
    args: executable(name, sources, c_args: tsan, link_args: tsan, link_whole: watched, dependencies: sketch),
    env: runtime_test_environment + {'TSAN_OPTIONS': 'halt_on_error=1'} + (name == 'races' ? {'CK_RUN_CASE': 'transport'} : {}),
    suite: 'races',
    timeout: 300,
  )
endforeach
