# NCCL ships no pkg-config file. Only its header is needed, since the library is loaded at run time.
project('nccl', 'c', meson_version: '>=1.0.0')

# nccl.h includes the toolkit's headers, and often lies among them.
toolkit = dependency(get_option('toolkit') ? 'cuda' : '', required: false, include_type: 'system')
root = get_option('root')
nccl_dep = declare_dependency(
  compile_args: root == '' ? [] : ['-isystem' + root / 'include'],
  dependencies: toolkit.found() ? toolkit.partial_dependency(compile_args: true) : [],
)
foreach header : ['nccl.h', 'cuda_runtime.h']
  if nccl_dep.found() and not meson.get_compiler('c').has_header(header, dependencies: nccl_dep)
    nccl_dep = dependency('', required: false)
  endif
endforeach
