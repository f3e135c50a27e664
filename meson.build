project(
  'autopar',
  'c', 'cpp',
  version: '0.1.0',
  meson_version: '>=1.0.0',
  default_options: [
    'c_std=c11', 'cpp_std=c++17', 'warning_level=2', 'buildtype=debugoptimized',
    'pkgconfig.relocatable=true',
  ],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE', '-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wvla',
  language: 'c',
)

includes = include_directories('.', 'include')
libm = cc.find_library('m')
# First, since its message tells how to get everything else too.
mlir_project = subproject('mlir')
mlir = mlir_project.get_variable('mlir')
xxhash = dependency('libxxhash')

subdir('base')
subdir('timing')
subdir('explain')
subdir('runtime')
subdir('dialects')
subdir('ir')
subdir('codegen')
subdir('passes')
subdir('search')
library_dir = get_option('libdir')
if get_option('wheel')
  subdir('python')
endif
subdir('lib')
subdir('tools')
subdir('examples')
subdir('bench')

check = dependency('check', required: get_option('tests'))
if check.found()
  subdir('tests')
endif
