"""Trains an unmodified PyTorch model on many ranks."""

from .errors import Error, LayoutWarning, UnsupportedOp, UnsupportedOpsError
from .exporting import export
from .trainer import Trainer, parallelize

__all__ = [
    "Error",
    "LayoutWarning",
    "Trainer",
    "UnsupportedOp",
    "UnsupportedOpsError",
    "export",
    "parallelize",
]
