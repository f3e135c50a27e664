# The same programs test both targets. Their tables leave out the fields that are zero.
case_args = ['-Wno-missing-field-initializers']
case_dependencies = [unit_main, renderer, runtime]
case_lib = static_library(
  'renderer-cases',
  files('draft.c', 'kernel_case.c'),
  c_args: case_args,
  dependencies: case_dependencies,
)

renderer_settings = {'cpu': {}}
if find_program('tcc', required: false).found()
  renderer_settings += {'tcc': {'AUTOPAR_CC': 'tcc'}}
endif
if has_cuda
  renderer_settings += {
    'stand-ins': {
      'AUTOPAR_TEST_TARGET': 'cuda',
      'LD_LIBRARY_PATH': meson.project_build_root() / 'tests/gpu/stand_ins',
    },
  }
endif

renderer_cache = {'AUTOPAR_CACHE_DIR': meson.current_build_dir() / 'cache'}
renderer_programs = {}
foreach topic : ['attention', 'loops', 'math', 'scatter']
  program = executable(
    'renderer_' + topic + '_test',
    topic + '_test.c',
    c_args: case_args,
    link_with: case_lib,
    dependencies: case_dependencies,
  )
  renderer_programs += {topic: program}
  foreach name, settings : renderer_settings
    test(
      'renderer-' + topic + '-' + name,
      program,
      env: settings + renderer_cache,
      suite: name == 'stand-ins' ? 'gpu' : 'unit',
      timeout: 600,
    )
  endforeach
endforeach

if has_cuda
  # Before sm_80, bf16 is rounded in software and attention takes no tensor cores.
  foreach topic : ['attention', 'math']
    test(
      'renderer-' + topic + '-sm_75',
      renderer_programs[topic],
      env: renderer_settings['stand-ins'] + renderer_cache + {'FAKE_GPU_CAPABILITY': '75'},
      suite: 'gpu',
      timeout: 600,
    )
  endforeach

  test(
    'cubins',
    test_python,
    args: [
      files('check_cubins.py'),
      '--autopar', autopar,
      '--write-llama', write_llama,
      '--tools', meson.project_build_root() / 'cuda-tools',
    ],
    env: renderer_cache,
    suite: 'gpu',
    timeout: 900,
  )
endif
