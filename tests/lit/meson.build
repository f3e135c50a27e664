llvm_tools = mlir_project.get_variable('bin_dir')
test(
  'lit',
  find_program(llvm_tools / 'lit'),
  args: [
    '--succinct', '--verbose', '--no-progress-bar',
    '-Dtools=' + meson.project_build_root() / 'tools',
    '-Dllvm=' + llvm_tools,
    '-Dllama=' + llama.full_path(),
    '-Dscratch=' + meson.current_build_dir(),
    meson.current_source_dir(),
  ],
  depends: [autopar, autopar_opt, llama],
  suite: 'lit',
  timeout: 600,
)
