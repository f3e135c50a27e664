subdir('unit')
subdir('gpu')
