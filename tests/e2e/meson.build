e2e_python = test_python
e2e_pytest = ['-B', '-m', 'pytest', '-q', '-ra', '-p', 'no:cacheprovider']
e2e_programs = [autopar, autopar_opt, write_llama]
e2e_settings = {
  'AUTOPAR': autopar.full_path(),
  'AUTOPAR_BUILD_DIR': meson.project_build_root(),
  'AUTOPAR_TEST_MPI': open_mpi.found().to_string(),
  'AUTOPAR_CACHE_DIR': meson.current_build_dir() / 'cache',
}

foreach topic : [
  'checkpoints', 'dropout', 'explain', 'files', 'gradients', 'llama', 'lost_work', 'memory',
  'optimizers', 'update_functions', 'overlap', 'pipeline', 'pitfalls', 'property', 'refusals',
  'aliases', 'buffers', 'choices', 'experts', 'stored_plans',
  'benchmark', 'kernel_cache', 'limits', 'names', 'tensor_files',
  'interruption', 'model_folders', 'slips', 'long_sequences', 'loss_chunks', 'prediction', 'search',
]
  test(
    topic,
    e2e_python,
    args: e2e_pytest + files('test_@0@.py'.format(topic)),
    suite: 'e2e',
    env: e2e_settings,
    depends: e2e_programs,
    timeout: 1200,
  )
endforeach

test(
  'processes',
  e2e_python,
  args: e2e_pytest + files('test_processes.py', 'test_silent_ranks.py', 'test_mpi_libraries.py'),
  suite: ['e2e', 'mpi'],
  env: e2e_settings,
  depends: e2e_programs + libautopar_runtime,
  timeout: 1200,
)

# The file, and the words that choose its cases.
topics_on_stand_ins = {
  'long_sequences_on_stand_ins': ['test_long_sequences.py', 'on_tensor_cores or cap-sinks-and-padding-ring'],
  'interruption_on_stand_ins': ['test_interruption.py', 'launcher2 or launcher3 or long_step'],
}
if not has_cuda
  foreach name : ['e2e_on_stand_ins', 'pieces', 'e2e_with_nvrtc'] + topics_on_stand_ins.keys()
    test(name, shell, args: skip + 'this build has no CUDA back end', suite: 'gpu')
  endforeach
  subdir_done()
endif

e2e_runs = files(
  'test_aliases.py',
  'test_buffers.py',
  'test_choices.py',
  'test_dropout.py',
  'test_experts.py',
  'test_gradients.py',
  'test_llama.py',
  'test_memory.py',
  'test_optimizers.py',
  'test_pipeline.py',
  'test_pitfalls.py',
  'test_property.py',
  'test_stored_plans.py',
)
# These two are the longest, so they start first.
test(
  'e2e_on_stand_ins',
  find_program(meson.project_source_root() / 'scripts/with-fake-gpu'),
  args: [e2e_python.full_path()] + e2e_pytest + e2e_runs,
  suite: 'gpu',
  env: e2e_settings + {
    'AUTOPAR_FAKE_GPU': meson.project_build_root(),
    'AUTOPAR_TEST_FLAGS': '--target cuda',
    'AUTOPAR_TEST_CASES': '20',
  },
  depends: e2e_programs + stand_ins,
  timeout: 1200,
  priority: 1,
)
test(
  'pieces',
  find_program(meson.project_source_root() / 'scripts/with-fake-gpu'),
  args: [e2e_python.full_path()] + e2e_pytest + files('test_pieces.py'),
  suite: 'gpu',
  env: e2e_settings + {'AUTOPAR_FAKE_GPU': meson.project_build_root()},
  depends: e2e_programs + stand_ins,
  timeout: 1200,
)
foreach name, topic : topics_on_stand_ins
  test(
    name,
    find_program(meson.project_source_root() / 'scripts/with-fake-gpu'),
    args: [e2e_python.full_path()] + e2e_pytest + files(topic[0]) + ['-k', topic[1]],
    suite: 'gpu',
    env: e2e_settings + {
      'AUTOPAR_FAKE_GPU': meson.project_build_root(),
      'AUTOPAR_TEST_FLAGS': '--target cuda',
    },
    depends: e2e_programs + stand_ins,
    timeout: 1200,
  )
endforeach
with_toolkit = {'AUTOPAR_TEST_ARCH': 'sm_90', 'AUTOPAR_TEST_CASES': '10'}
if has_cudnn
  with_toolkit += {'AUTOPAR_REAL_CUDNN': real_cudnn.full_path()}
endif
test(
  'e2e_with_nvrtc',
  e2e_python,
  args: e2e_pytest + e2e_runs,
  suite: 'gpu',
  env: e2e_settings + with_toolkit,
  depends: e2e_programs,
  timeout: 1200,
  priority: 1,
)
