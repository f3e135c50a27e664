# Target NAME is NAME.c, with its seeds and past findings in corpus/NAME. Any compiler builds the
# test that replays them; scripts/fuzz builds the fuzzer itself, with clang.
foreach name : ['checkpoint_index', 'flags', 'plan', 'safetensors']
  test(
    'replay-' + name,
    executable('replay-' + name, name + '.c', 'replay.c', dependencies: command_parts),
    args: meson.current_source_dir() / 'corpus' / name,
    suite: 'unit',
    timeout: 300,
  )
  if cc.get_id() == 'clang'
    executable(
      'fuzz-' + name,
      name + '.c',
      link_args: '-fsanitize=fuzzer',
      dependencies: command_parts,
      build_by_default: false,
    )
  endif
endforeach
