# The tests of cuBLASLt's and cuDNN's calls.
