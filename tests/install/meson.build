test(
  'install',
  e2e_python,
  args: e2e_pytest + files('test_install.py'),
  suite: 'install',
  env: e2e_settings + {
    'AUTOPAR_MLIR_ARCHIVES': ' '.join(mlir_project.get_variable('archive_args')),
    'AUTOPAR_PREFIX': get_option('prefix'),
  },
  depends: [autopar, autopar_opt, libautopar, libautopar_runtime],
  timeout: 600,
)
