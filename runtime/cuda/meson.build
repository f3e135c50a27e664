# Only headers: the libraries are loaded at run time, so one build runs with and without a GPU.
cuda_headers = dependency('', required: false)
if get_option('cuda').allowed()
  cuda_headers = subproject('nccl').get_variable('nccl_dep')
endif
has_cuda = cuda_headers.found()
foreach header : ['cuda.h', 'nvrtc.h', 'cublasLt.h']
  has_cuda = has_cuda and cc.has_header(header, dependencies: cuda_headers)
endforeach
has_cuda = get_option('cuda').require(
  has_cuda,
  error_message: 'the headers of CUDA, NVRTC, cuBLASLt and NCCL were not all found; set CUDA_HOME',
).allowed()

if has_cuda
  runtime_dependencies += cuda_headers
  runtime_sources += files(
    'backend.c',
    'copy_kernel.c',
    'device.c',
    'graph.c',
    'image.c',
    'kernels.c',
    'libraries.c',
    'memory.c',
    'nccl_endpoint.c',
    'nccl_fabric.c',
  )
  subdir('calls')
else
  runtime_sources += files('absent.c')
endif
summary('CUDA back end', has_cuda, bool_yn: true)
