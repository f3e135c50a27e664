subdir('spelling')
