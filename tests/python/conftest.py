import os
import shutil

import pytest
import torch

torch.set_num_threads(1)
# The system's compiler would take most of a small model's time.
os.environ.setdefault("AUTOPAR_CC", "tcc" if shutil.which("tcc") else "cc")


@pytest.fixture(autouse=True)
def same_random_numbers():
    torch.manual_seed(0)
