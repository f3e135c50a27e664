# Debian's Python is the one that python3-pytest and python3-numpy serve. scripts/activate names another.
test_python = find_program(
  run_command('sh', '-c', 'echo "${AUTOPAR_PYTHON:-/usr/bin/python3}"', check: true).stdout().strip(),
  'python3',
)

subdir('unit')
subdir('lit')
subdir('gpu')
subdir('e2e')
subdir('structure')
subdir('install')
subdir('fuzz')

test('docs-are-current', write_reference, args: ['--check', docs_folder], suite: 'unit')
