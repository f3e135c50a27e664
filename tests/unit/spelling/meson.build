# The same programs test both targets. Their tables leave out the fields that are zero.
trial_args = ['-Wno-missing-field-initializers']
trial_dependencies = [unit_main, spelling, runtime]
trial_lib = static_library(
  'spelling-trials',
  files('draft.c', 'trial.c'),
  c_args: trial_args,
  dependencies: trial_dependencies,
)

spelling_settings = {'cpu': {}}
if find_program('tcc', required: false).found()
  spelling_settings += {'tcc': {'AUTOPAR_CC': 'tcc'}}
endif
if has_cuda
  spelling_settings += {
    'stand-ins': {
      'AUTOPAR_TEST_TARGET': 'cuda',
      'LD_LIBRARY_PATH': meson.project_build_root() / 'tests/gpu/stand_ins',
    },
  }
endif

spelling_cache = {'AUTOPAR_CACHE_DIR': meson.current_build_dir() / 'cache'}
spelling_programs = {}
foreach topic : ['attention', 'loops', 'math', 'scatter']
  program = executable(
    'spelling_' + topic + '_test',
    topic + '_test.c',
    c_args: trial_args,
    link_with: trial_lib,
    dependencies: trial_dependencies,
  )
  spelling_programs += {topic: program}
  foreach name, settings : spelling_settings
    test(
      'spelling-' + topic + '-' + name,
      program,
      env: settings + spelling_cache,
      suite: name == 'stand-ins' ? 'gpu' : 'unit',
      timeout: 600,
    )
  endforeach
endforeach

if has_cuda
  # Before sm_80, bf16 is rounded in software and attention takes no tensor cores.
  foreach topic : ['attention', 'math']
    test(
      'spelling-' + topic + '-sm_75',
      spelling_programs[topic],
      env: spelling_settings['stand-ins'] + spelling_cache + {'FAKE_GPU_CAPABILITY': '75'},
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
    env: spelling_cache,
    suite: 'gpu',
    timeout: 900,
  )
endif
