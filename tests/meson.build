subdir('unit')
subdir('gpu')
subdir('e2e')
