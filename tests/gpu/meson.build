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
on_stand_ins.prepend('LD_LIBRARY_PATH', stand_ins_folder)

rig = declare_dependency(
  link_with: static_library('gpu-rig', 'rig.c', dependencies: [unit_main, runtime]),
  dependencies: [unit_main, runtime],
)
foreach topic : ['backend', 'launcher', 'nccl', 'stand_ins']
  program = executable(topic + '_test', topic + '_test.c', dependencies: rig)
  test(topic, program, suite: 'gpu', env: on_stand_ins, depends: stand_ins, timeout: 600)
endforeach

foreach name : ['conformance', 'buckets', 'collectives', 'matmul']
  test(name, runtime_tests[name], suite: 'gpu', env: on_stand_ins, depends: stand_ins, timeout: 600)
endforeach

test('declared', embed_tests['declared'], suite: 'gpu', env: on_stand_ins, depends: stand_ins,
     timeout: 600)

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
