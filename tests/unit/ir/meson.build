foreach topic : ['builder', 'kernel', 'options', 'route', 'rule']
  program = executable(topic + '_test', topic + '_test.c', dependencies: [worlds, ir, options])
  test('ir-' + topic, program, suite: 'unit', timeout: 300)
endforeach
