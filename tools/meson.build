# All of the command that needs no compiler, so that tests can link it.
command_parts = declare_dependency(
  link_with: static_library(
    'autopar-command',
    files(
      'autopar/clashes.c',
      'autopar/command.c',
      'autopar/compare.c',
      'autopar/input_files.c',
      'autopar/inputs.c',
      'autopar/launch.c',
      'autopar/lr_schedule.c',
      'autopar/outputs.c',
      'autopar/progress.c',
      'autopar/resume.c',
      'autopar/signals.c',
      'autopar/runner.c',
      'autopar/watchdog.c',
    ),
    dependencies: [options, runtime],
  ),
  dependencies: [options, runtime],
)

autopar = executable(
  'autopar',
  files(
    'autopar/main.c', 'autopar/probe.c', 'autopar/probe_program.c', 'autopar/run.c',
    'autopar/source.c', 'bytecode_sandbox.c',
  ),
  c_args: '-DAP_VERSION="@0@"'.format(meson.project_version()),
  dependencies: [command_parts, search],
  install: true,
)

autopar_opt = executable(
  'autopar-opt',
  files('autopar-opt.c', 'bytecode_sandbox.c'),
  dependencies: compiler,
  install: true,
)

write_reference = executable(
  'write-reference',
  files('reference/main.c', 'reference/tables.c'),
  dependencies: [command_parts, compiler],
  build_by_default: false,
)
docs_folder = meson.project_source_root() / 'docs'
run_target('update-docs', command: [write_reference, docs_folder])
