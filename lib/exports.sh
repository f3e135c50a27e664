#!/bin/sh
# Prints a linker version script that exports the functions which the given headers declare.
# An argument that is no header is exported as it is, so it may be a pattern.
set -eu
echo '{ global:'
for argument; do
  case $argument in
    *.h) sed -n '/^typedef/d; s/^[A-Za-z][^(]*[ *]\(ap_[a-z0-9_]*\)(.*/  \1;/p' "$argument" ;;
    *) echo "  $argument;" ;;
  esac
done
echo 'local: *; };'
