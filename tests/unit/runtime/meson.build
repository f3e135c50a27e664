sketch = declare_dependency(
  link_with: static_library('sketch', 'sample.c', 'sketch.c', dependencies: [runtime, unit_main]),
  dependencies: [runtime, unit_main],
)
runtime_test_environment = {'AUTOPAR_CACHE_DIR': meson.current_build_dir() / 'kernel-cache'}

# These run on the target that AUTOPAR_TEST_TARGET names.
runtime_tests = {
  'conformance': executable(
    'conformance',
    files('conformance_device.c', 'conformance_transport.c', 'rig.c'),
    dependencies: sketch,
  ),
}
foreach name : ['buckets', 'collectives', 'matmul']
  runtime_tests += {name: executable(name, name + '.c', dependencies: sketch)}
endforeach

foreach name : ['command', 'explain', 'files', 'plan_check', 'plan_file', 'session', 'stages']
  runtime_tests += {
    name: executable(
      name,
      name + '.c',
      c_args: '-DAP_TEST_DATA="@0@"'.format(meson.current_source_dir() / 'data'),
      dependencies: [command_parts, sketch],
    ),
  }
endforeach

foreach name, program : runtime_tests
  test('runtime-' + name, program, env: runtime_test_environment, suite: 'unit', timeout: 300)
endforeach
