runtime_sources += files('gemm.c', 'table.c')
