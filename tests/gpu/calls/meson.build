caller = declare_dependency(
  link_with: static_library('gpu-caller', 'caller.c', dependencies: [unit_main, runtime]),
  dependencies: [unit_main, runtime],
)
products_test = executable('products_test', 'products_test.c', dependencies: caller)
test('products', products_test, suite: 'gpu', env: on_stand_ins, depends: stand_ins, timeout: 600)

real_cublas_test = executable('real_cublas_test', 'real_cublas_test.c', dependencies: caller)
test('real_cublas', real_cublas_test, suite: 'gpu', env: gpu_settings, timeout: 600)

if not has_cudnn
  foreach name : ['attention', 'fallback', 'real_cudnn']
    test(name, shell, args: skip + 'this build has no cuDNN', suite: 'gpu')
  endforeach
  subdir_done()
endif

attention_cases = declare_dependency(
  link_with: static_library('attention-cases', 'attention_cases.c', dependencies: [ir, runtime]),
  dependencies: [ir, runtime],
)
attention_test = executable(
  'attention_test',
  files('attention_reference.c', 'attention_test.c'),
  dependencies: [caller, attention_cases],
)
test('attention', attention_test, suite: 'gpu', env: on_stand_ins, depends: stand_ins, timeout: 600)

# Its folder goes on the loader's path, so no other library may be built here.
no_device = shared_library(
  'cuda',
  'no_device.c',
  soversion: '1',
  c_args: '-DDRIVER_VERSION=@0@'.format(cuda_major * 1000),
  override_options: stand_in_options,
)
real_cudnn = executable('real_cudnn', 'real_cudnn.c', dependencies: attention_cases)

# Meson puts the folders of the libraries that a test depends on in the loader's path.
foreach topic, needs : {'fallback': stand_ins, 'real_cudnn': [no_device, real_cudnn, write_llama]}
  settings = environment(gpu_settings + {
    'AUTOPAR': autopar.full_path(),
    'AUTOPAR_REAL_CUDNN': real_cudnn.full_path(),
    'PYTHONPATH': meson.project_source_root() / 'tests/e2e',
  })
  settings.prepend('LD_LIBRARY_PATH', topic == 'fallback' ? stand_ins_folder : meson.current_build_dir())
  test(
    topic,
    test_python,
    args: ['-B', '-m', 'pytest', '-q', '-p', 'no:cacheprovider', files('test_@0@.py'.format(topic))],
    suite: 'gpu',
    env: settings,
    depends: [autopar, needs],
    timeout: 1200,
  )
endforeach
