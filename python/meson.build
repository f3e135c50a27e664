# The Python package, for meson-python. See docs/install.md.
python = import('python').find_installation()
package_dir = python.get_install_dir() / 'autopar'
library_dir = package_dir / 'lib'

install_subdir(
  'autopar',
  install_dir: package_dir,
  strip_directory: true,
  exclude_directories: [
    '__pycache__', 'importer/__pycache__', 'importer/ops/__pycache__', 'optimizers/__pycache__',
    'pretrained/__pycache__',
  ],
  install_tag: 'python-runtime',
)
