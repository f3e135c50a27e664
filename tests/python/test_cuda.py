"""The stand-ins must be on the loader's path from the start, so their tests get a new process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

STAND_INS = Path(os.environ.get("AUTOPAR_BUILD_DIR", "build")).resolve() / "tests/gpu/stand_ins"


@pytest.mark.skipif(not (STAND_INS / "libcudnn.so.9").exists(), reason="no stand-ins are built")
@pytest.mark.skipif(bool(torch.version.cuda), reason="this PyTorch loads NVIDIA's own libraries")
def test_the_cuda_target_on_the_stand_ins():
    tests = Path(__file__).with_name("on_gpus.py")
    run = subprocess.run(
        [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", tests],
        env=os.environ | {"LD_LIBRARY_PATH": str(STAND_INS)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "4 passed" in run.stdout
