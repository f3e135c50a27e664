# A project of its own, which knows autopar only through pkg-config.
project('embed', 'c', default_options: ['c_std=c11', 'warning_level=2'])

executable('framework', 'framework.c', 'swiglu.c', dependencies: dependency('autopar'))
executable('run-plan', 'run_plan.c', dependencies: dependency('autopar-runtime'))
