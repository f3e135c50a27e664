subdir('unit')
subdir('lit')
subdir('gpu')
subdir('e2e')
subdir('structure')
subdir('install')
subdir('fuzz')

test('docs-are-current', write_reference, args: ['--check', docs_folder], suite: 'unit')
