# The two installed libraries. Each exports what its headers declare, and nothing else.
header_folder = meson.project_source_root() / 'include/autopar'
runtime_headers = files(
  header_folder / 'dlpack.h', header_folder / 'runtime.h',
  header_folder / 'status.h', header_folder / 'tensor.h', header_folder / 'transport.h',
)
compiler_headers = files(
  header_folder / 'builder.h', header_folder / 'compiler.h', header_folder / 'embed.h',
  header_folder / 'op.h', header_folder / 'options.h', header_folder / 'search.h',
)
install_headers(runtime_headers, compiler_headers, subdir: 'autopar')

list_exports = find_program('exports.sh')
runtime_exports = custom_target(
  output: 'runtime.map',
  command: [list_exports, runtime_headers],
  capture: true,
)
compiler_exports = custom_target(
  output: 'compiler.map',
  command: [list_exports, compiler_headers, 'mlir*'],
  capture: true,
)

libautopar_runtime = shared_library(
  'autopar-runtime',
  link_whole: runtime_lib,
  dependencies: [runtime_dependencies, shared_jansson],
  # libgcc only for a division of 128 bits.
  link_args: [
    '-static-libgcc', '-Wl,--gc-sections', '-Wl,--version-script=' + runtime_exports.full_path(),
  ],
  link_depends: runtime_exports,
  soversion: 0,
  install: true,
  install_dir: library_dir,
)

# -Bsymbolic keeps it on its own MLIR, even in a process that has another.
libautopar = shared_library(
  'autopar',
  link_whole: [search_lib, compiler_lib, ir_lib, options_lib],
  link_with: libautopar_runtime,
  dependencies: [shared_jansson, mlir_project.get_variable('mlir_c_api'), codegen],
  link_args: ['-Wl,-Bsymbolic', '-Wl,--version-script=' + compiler_exports.full_path()],
  link_depends: compiler_exports,
  soversion: 0,
  install: true,
  install_dir: library_dir,
  install_rpath: '$ORIGIN',
)

# Their paths are relative to the files, so that an installed tree can be moved.
pkgconfig = import('pkgconfig')
pkgconfig.generate(
  name: 'autopar-runtime',
  description: 'Loads and runs autopar plans, without MLIR',
  libraries: ['-L${libdir}', '-lautopar-runtime'],
)
pkgconfig.generate(
  name: 'autopar',
  description: 'The autopar compiler, with the MLIR C API that it carries',
  libraries: ['-L${libdir}', '-lautopar'],
  requires: 'autopar-runtime = ' + meson.project_version(),
  extra_cflags: '-isystem' + mlir_project.get_variable('include_dir'),
)
