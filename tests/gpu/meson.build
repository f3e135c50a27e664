shell = find_program('sh')
skip = ['-c', 'echo "skipped: $0"; exit 77']

if not has_cuda
  absent_test = executable('absent_test', 'absent_test.c', dependencies: [unit_main, runtime])
  test('absent', absent_test, suite: 'gpu')
  test('cuda', shell, args: skip + 'this build has no CUDA back end', suite: 'gpu')
  subdir_done()
endif

subdir('stand_ins')

gpu_settings = {'AUTOPAR_CACHE_DIR': meson.current_build_dir() / 'cache', 'CK_FORK': 'yes'}
on_stand_ins = environment(gpu_settings + {'AUTOPAR_TEST_TARGET': 'cuda'})
on_stand_ins.set('AUTOPAR_TEST_BLOCK', meson.current_source_dir() / 'block.mlir')
on_stand_ins.prepend('LD_LIBRARY_PATH', stand_ins_folder)

rig = declare_dependency(
  link_with: static_library('gpu-rig', 'rig.c', dependencies: [unit_main, runtime]),
  dependencies: [unit_main, runtime],
)
foreach topic : ['backend', 'capture_rules', 'launcher', 'nccl', 'stand_ins']
  program = executable(topic + '_test', topic + '_test.c', dependencies: rig)
  test(topic, program, suite: 'gpu', env: on_stand_ins, depends: stand_ins, timeout: 600)
endforeach

foreach name : ['conformance', 'buckets', 'collectives', 'matmul']
  test(name, runtime_tests[name], suite: 'gpu', env: on_stand_ins, depends: stand_ins, timeout: 600)
endforeach

# These use only the public API and the driver's. The last needs the stand-ins; the others also run
# on real GPUs.
embedders = {}
foreach topic : ['declared', 'plans', 'process']
  embedders += {topic: embed_tests[topic]}
endforeach
foreach topic : ['graphs', 'device_tensors', 'host_calls']
  embedders += {
    topic: executable(
      topic + '_test',
      [topic + '_test.c', 'caller.c'],
      dependencies: [embedder, cuda_headers],
    ),
  }
endforeach
foreach topic, program : embedders
  test(topic, program, suite: 'gpu', env: on_stand_ins, depends: stand_ins, timeout: 900)
endforeach

if open_mpi.found() and mpirun.found()
  launched = environment(gpu_settings + launched_settings + {'AUTOPAR_TEST_TARGET': 'cuda'})
  launched.prepend('LD_LIBRARY_PATH', stand_ins_folder)
  foreach topic : ['plans', 'device_tensors']
    test(topic + '-processes', mpirun, args: [as_four_ranks, embedders[topic]],
         suite: ['gpu', 'mpi'], env: launched, depends: stand_ins, timeout: 900)
  endforeach
endif

toolkit_test = executable('toolkit_test', 'toolkit_test.c', dependencies: rig)
test('toolkit', toolkit_test, suite: 'gpu', env: gpu_settings, timeout: 600)

pytest = find_program('pytest', 'pytest-3', required: false)
on_stand_ins.set('AUTOPAR', autopar.full_path())
on_stand_ins.set('AUTOPAR_TEST_MPI', open_mpi.found().to_string())
on_stand_ins.set('AUTOPAR_BUILD_DIR', meson.project_build_root())
test(
  'command',
  pytest.found() ? pytest : shell,
  args: pytest.found() ? ['-p', 'no:cacheprovider', files('test_command.py')] : skip + 'no pytest',
  suite: 'gpu',
  env: on_stand_ins,
  depends: [autopar, llama, stand_ins],
  timeout: 1200,
)

subdir('calls')
