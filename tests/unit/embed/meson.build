# These see what an embedder sees: the public headers and the shared libraries.
embed_tests = {}
foreach topic : ['declared', 'dlpack', 'passes']
  program = executable(
    topic + '_test',
    [topic + '_test.c', 'host.c'],
    link_with: [libautopar, libautopar_runtime],
    dependencies: [unit_main, mlir.partial_dependency(compile_args: true)],
  )
  embed_tests += {topic: program}
  test(
    'embed-' + topic,
    program,
    env: {'AUTOPAR_CACHE_DIR': meson.current_build_dir() / 'kernel-cache'},
    suite: 'unit',
    timeout: 300,
  )
endforeach
