# Debian's Python comes first, since that is the one that python3-pytest and python3-numpy serve.
e2e_python = find_program('/usr/bin/python3', 'python3')
e2e_pytest = ['-B', '-m', 'pytest', '-q', '-ra', '-p', 'no:cacheprovider']
e2e_settings = {
  'AUTOPAR': autopar.full_path(),
  'AUTOPAR_CACHE_DIR': meson.current_build_dir() / 'cache',
}

foreach topic : ['property']
  test(
    topic,
    e2e_python,
    args: e2e_pytest + files('test_@0@.py'.format(topic)),
    suite: 'e2e',
    env: e2e_settings,
    depends: autopar,
    timeout: 1200,
  )
endforeach
