"""Where in the model's source something happens."""

import inspect
import os
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

import torch

from ..errors import Error

NOT_THE_MODEL = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))


def callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))


def model_line(places: Iterable[tuple[FrameType, int]]) -> tuple[str, int]:
    """The first outside PyTorch. The export's own traces only have `forward` methods."""
    lines = ((frame.f_code.co_filename, line) for frame, line in places)
    return next((line for line in lines if not line[0].startswith(NOT_THE_MODEL)), ("", 0))


def calling_line() -> tuple[str, int]:
    return model_line(traceback.walk_stack(inspect.currentframe()))


def refusal(cause: str) -> Error:
    file, line = calling_line()
    return Error(f"{file}:{line}: {cause}")
