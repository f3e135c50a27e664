runtime_sources += files('gemm.c')
