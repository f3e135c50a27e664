"""Models larger than a process: from the meta device to the ranks, and from there to files."""

from .filling import Filling
from .saving import save_pretrained

__all__ = ["Filling", "save_pretrained"]
