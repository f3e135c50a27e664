if open_mpi.found()
  executable('collectives', 'collectives.c', dependencies: [runtime, open_mpi])
endif
