# Seeded random layouts, and what they mean element by element.
worlds = declare_dependency(
  link_with: static_library('test-worlds', 'world.c', dependencies: unit_main),
  dependencies: unit_main,
)

foreach topic : ['containers', 'layout', 'step']
  program = executable(topic + '_test', topic + '_test.c', dependencies: worlds)
  test('base-' + topic, program, suite: 'unit', timeout: 300)
endforeach
