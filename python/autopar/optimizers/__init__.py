"""PyTorch's optimizers as update functions of the IR.

Before each step the optimizer's own `step()` runs on stand-ins for the tensors, which only record
their ops. So its Python runs as in the plain loop, counts, branches and all. The ops are what the
plan must do, and the numbers in them are fed to it.
"""

from .functions import Rows, rows_of, write_functions
from .live import GROUP_TABLE, SKIPPED_STEPS, Optimizers
from .tape import State, States, Update

__all__ = [
    "GROUP_TABLE",
    "SKIPPED_STEPS",
    "Optimizers",
    "Rows",
    "State",
    "States",
    "Update",
    "rows_of",
    "write_functions",
]
