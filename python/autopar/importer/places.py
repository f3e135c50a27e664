"""Where in the model's source something happens."""

import inspect
import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

import torch

from ..errors import Error

STANDARD_LIBRARY = sysconfig.get_path("stdlib")
NOT_THE_MODEL = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))


def callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))


def _may_be_the_model(file: str) -> bool:
    return not file.startswith(NOT_THE_MODEL) and os.path.dirname(file) != STANDARD_LIBRARY


def model_line(places: Iterable[tuple[FrameType, int]]) -> tuple[str, int]:
    """The first outside PyTorch. The export's own traces only have `forward` methods."""
    lines = ((frame.f_code.co_filename, line) for frame, line in places)
    return next((line for line in lines if _may_be_the_model(line[0])), ("", 0))


def calling_line() -> tuple[str, int]:
    return model_line(traceback.walk_stack(inspect.currentframe()))


def refusal(cause: str) -> Error:
    file, line = calling_line()
    return Error(f"{file}:{line}: {cause}")
