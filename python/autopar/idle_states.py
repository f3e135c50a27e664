"""A checkpoint's file for the optimizer state of parameters that are frozen for now.

The ranks do not hold that state, so rank 0 writes it. The file is named after its contents, and is
on the disk before the index that names it, so a save that fails leaves the last checkpoint whole.
"""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from torch import Tensor

from . import native
from .errors import Error

PREFIX, SUFFIX = "autopar-idle-", ".safetensors"


def _name_of(data: bytes) -> str:
    return f"{PREFIX}{hashlib.sha256(data).hexdigest()[:16]}{SUFFIX}"


def write(folder: str | os.PathLike[str], states: Mapping[str, Tensor]) -> str:
    """Returns the file's name."""
    data = safetensors.torch.save({key: native.dense(x.cpu()) for key, x in states.items()})
    name, draft = _name_of(data), Path(folder, f"{PREFIX}draft{SUFFIX}")
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(Path(folder, name))
    except OSError as error:
        raise Error(f"cannot write {draft}: {error.strerror}") from error
    return name


def read(folder: str | os.PathLike[str], name: str) -> dict[str, Tensor]:
    path = Path(folder, name)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise Error(f"{path}: cannot read this file of the checkpoint: {error.strerror}") from error
    if _name_of(data) != name:
        raise Error(f"{path}: the checkpoint is damaged: this file's checksum does not match")
    return dict(safetensors.torch.load(data))


def remove(folder: str | os.PathLike[str], names: set[str | None]) -> None:
    for name in filter(None, names):
        if Path(name).name == name and name.startswith(PREFIX):
            with suppress(OSError):
                Path(folder, name).unlink()
