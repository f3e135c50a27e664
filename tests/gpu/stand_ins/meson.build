# Never installed. Sanitizers would lose track of the fibers, and plain programs load these too.
stand_in_options = ['b_sanitize=none']
cuda_major = cc.get_define('CUDA_VERSION', prefix: '#include <cuda.h>', dependencies: cuda_headers).to_int() / 1000
cublas_major = cc.get_define('CUBLAS_VER_MAJOR', prefix: '#include <cublasLt.h>', dependencies: cuda_headers)

fake_driver = shared_library(
  'cuda',
  files('driver.c', 'graphs.c', 'grid.c', 'memory.c', 'modules.c', 'streams.c'),
  soversion: '1',
  include_directories: includes,
  dependencies: [cuda_headers, dependency('threads'), cc.find_library('dl')],
  override_options: stand_in_options + ['optimization=2'],
)
fake_nvrtc = shared_library(
  'nvrtc',
  'nvrtc.c',
  soversion: cuda_major.to_string(),
  c_args: '-DKERNEL_ABI_PATH="@0@"'.format(meson.current_source_dir() / 'kernel_abi.h'),
  include_directories: includes,
  dependencies: cuda_headers,
  override_options: stand_in_options,
)
fake_cublas = shared_library(
  'cublasLt',
  'cublas.c',
  soversion: cublas_major,
  include_directories: includes,
  link_with: fake_driver,
  dependencies: [cuda_headers, dependency('openblas', include_type: 'system')],
  override_options: stand_in_options,
)
fake_nccl = shared_library(
  'nccl',
  files('nccl_calls.c', 'nccl_comm.c', 'nccl_operation.c'),
  soversion: '2',
  c_args: '-Wno-missing-prototypes', # nccl.h declares some functions with ()
  include_directories: includes,
  link_with: fake_driver,
  dependencies: [cuda_headers, libm, cc.find_library('rt')],
  override_options: stand_in_options,
)

stand_ins = [fake_driver, fake_nvrtc, fake_cublas, fake_nccl]
if has_cudnn
  stand_ins += shared_library(
    'cudnn',
    files('cudnn.c', 'cudnn_convolution.c', 'cudnn_descriptors.c', 'cudnn_graphs.c', 'cudnn_ops.c', 'cudnn_ragged.c'),
    soversion: cc.get_define('CUDNN_MAJOR', prefix: '#include <cudnn_version.h>', dependencies: cuda_headers),
    include_directories: includes,
    link_with: fake_driver,
    dependencies: [cuda_headers, libm, dependency('openblas', include_type: 'system')],
    override_options: stand_in_options + ['optimization=2'],
  )
endif
stand_ins_folder = meson.current_build_dir()
alias_target('stand-ins', stand_ins)
