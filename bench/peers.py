"""The Python that runs the peers."""

import sys
from pathlib import Path

from commands import output_of

REQUIREMENTS = Path(__file__).resolve().parent / "peer-requirements.txt"


def set_up(folder: Path) -> Path:
    """Installs the peers in a virtual environment, unless an earlier run has."""
    python, installed = folder / "bin/python", folder / REQUIREMENTS.name
    wanted = REQUIREMENTS.read_text()
    if not installed.exists() or installed.read_text() != wanted:
        print(f"Installing PyTorch and JAX, about 8 GB, in {folder}", file=sys.stderr)
        output_of(sys.executable, "-m", "venv", folder)
        output_of(python, "-m", "pip", "install", "--requirement", REQUIREMENTS)
        installed.write_text(wanted)
    return python


def version_of(python: Path, package: str) -> str:
    return output_of(python, "-c", f"import {package}; print({package}.__version__)").strip()
