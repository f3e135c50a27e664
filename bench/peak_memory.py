"""Runs a command, and prints the peak resident bytes of the largest process in it.

A process starts with its parent's peak, so the parent must be as small as this script.
"""

import resource
import subprocess
import sys

status = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
sys.exit(status)
