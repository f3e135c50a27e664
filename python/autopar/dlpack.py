"""Lends tensors on a GPU to the runtime, which copies on that GPU's default stream."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch
from torch import Tensor

_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@contextlib.contextmanager
def lent(tensor: Tensor) -> Iterator[int]:
    """The address of its DLTensor. Work on PyTorch's current stream stays in order with the copies,
    so the tensor may be used or freed as soon as this ends."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    current, default = (
        torch.cuda.current_stream(tensor.device),
        torch.cuda.default_stream(tensor.device),
    )
    if current != default:
        default.wait_stream(current)
    try:
        yield _address_in(capsule, b"dltensor")
    finally:
        if current != default:
            current.wait_stream(default)
