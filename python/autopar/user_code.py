"""Tells the user's own code from that of installed libraries."""

import os
import site
import sys
import sysconfig
import types
from typing import Any

import torch

LIBRARIES = tuple(
    folder + os.sep
    for folder in (
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
        os.path.dirname(__file__),
        os.path.dirname(torch.__file__),
    )
)


def is_users(x: Any) -> bool:
    """Of a function, its code, a class or a Python module."""
    x = x.__code__ if isinstance(x, types.FunctionType) else x
    if isinstance(x, types.CodeType):
        return not x.co_filename.startswith((*LIBRARIES, "<frozen"))
    module = x if isinstance(x, types.ModuleType) else sys.modules.get(x.__module__)
    if file := getattr(module, "__file__", None):
        return not file.startswith(LIBRARIES)
    return module is None or module.__name__ == "__main__"
