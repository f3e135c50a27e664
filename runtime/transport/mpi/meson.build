# Only the header: the library is loaded at run time, so one build runs with and without MPI.
open_mpi = dependency('ompi-c', version: '>=3', include_type: 'system', required: get_option('mpi'))
if open_mpi.found()
  runtime_dependencies += open_mpi.partial_dependency(compile_args: true, includes: true)
  runtime_sources += files('endpoint.c', 'fabric.c', 'library.c', 'world.c')
else
  runtime_sources += files('absent.c')
endif
summary('MPI transport', open_mpi.found(), bool_yn: true)
