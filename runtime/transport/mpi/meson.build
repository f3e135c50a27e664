# The library is loaded at run time, so one build runs with Open MPI, with MPICH and with neither.
has_mpi = get_option('mpi').allowed()
if has_mpi
  runtime_sources += files('endpoint.c', 'fabric.c', 'library.c', 'world.c')
else
  runtime_sources += files('absent.c')
endif
summary('MPI transport', has_mpi, bool_yn: true)

# Only for the tests and the benchmark.
open_mpi = dependency('', required: false)
if has_mpi
  open_mpi = dependency('ompi-c', version: '>=4.1', include_type: 'system', required: false)
endif
