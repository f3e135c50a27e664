"""From ATen's ops to autopar's. Each module adds its rows to the table."""

from . import attention, elementwise, indexing, losses, norms, products, reductions, shapes, windows
from .table import LOWERINGS

__all__ = [
    "LOWERINGS",
    "attention",
    "elementwise",
    "indexing",
    "losses",
    "norms",
    "products",
    "reductions",
    "shapes",
    "windows",
]
