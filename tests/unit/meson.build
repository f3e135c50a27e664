# Each test program defines test_suite(); main.c runs it.
unit_main = declare_dependency(
  link_with: static_library('unit-main', 'main.c', dependencies: [base, check]),
  dependencies: [base, check],
)

subdir('base')
subdir('embed')
subdir('ir')
subdir('runtime')
subdir('renderer')
