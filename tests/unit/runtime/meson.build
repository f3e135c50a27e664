sketch = declare_dependency(
  link_with: static_library('sketch', 'sample.c', 'sketch.c', dependencies: [runtime, unit_main]),
  dependencies: [runtime, unit_main],
)
runtime_test_environment = {'AUTOPAR_CACHE_DIR': meson.current_build_dir() / 'kernel-cache'}

# These run on the target that AUTOPAR_TEST_TARGET names.
runtime_tests = {
  'conformance': executable(
    'conformance',
    files('conformance_device.c', 'conformance_transport.c', 'rig.c'),
    dependencies: sketch,
  ),
}
foreach name : ['buckets', 'collectives', 'matmul']
  runtime_tests += {name: executable(name, name + '.c', dependencies: sketch)}
endforeach

foreach name : [
  'checkpoint', 'command', 'explain', 'files', 'plan_check', 'plan_file', 'session', 'stages',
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
