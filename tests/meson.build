subdir('unit')
subdir('lit')
subdir('gpu')
subdir('e2e')
