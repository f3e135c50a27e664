# Target NAME is NAME.c, with its seeds and past findings in corpus/NAME. Any compiler builds the
# test that replays them; scripts/fuzz builds the fuzzer itself, with clang.

# The compiler's two files come alone, so that no fuzzer waits for the rest of it to be built.
fuzzed = declare_dependency(
  link_with: static_library(
    'program-text',
    files('../../passes/driver/source.c', '../../passes/driver/text_limits.c'),
    dependencies: [runtime, mlir.partial_dependency(compile_args: true, includes: true)],
  ),
  dependencies: command_parts,
)

foreach name : ['checkpoint_index', 'flags', 'plan', 'program_text', 'safetensors']
  test(
    'replay-' + name,
    executable('replay-' + name, name + '.c', 'replay.c', dependencies: fuzzed),
    args: meson.current_source_dir() / 'corpus' / name,
    suite: 'unit',
    timeout: 300,
  )
  if cc.get_id() == 'clang'
    executable(
      'fuzz-' + name,
      name + '.c',
      link_args: '-fsanitize=fuzzer',
      dependencies: fuzzed,
      build_by_default: false,
    )
  endif
endforeach
