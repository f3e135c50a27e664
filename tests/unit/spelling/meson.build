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

foreach topic : ['attention', 'loops', 'math', 'scatter']
  program = executable(
    'spelling_' + topic + '_test',
    topic + '_test.c',
    c_args: trial_args,
    link_with: trial_lib,
    dependencies: trial_dependencies,
  )
  foreach name, settings : spelling_settings
    test(
      'spelling-' + topic + '-' + name,
      program,
      env: settings + {'AUTOPAR_CACHE_DIR': meson.current_build_dir() / 'cache'},
      suite: name == 'stand-ins' ? 'gpu' : 'unit',
      timeout: 600,
    )
  endforeach
endforeach
