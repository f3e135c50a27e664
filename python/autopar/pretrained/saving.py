"""Writes a folder for `from_pretrained`. No process holds more than a slice of a tensor."""

import copy
import json
import os
import re
import struct
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import native
from ..errors import Error
from ..peers import together
from .files import INDEX, WEIGHTS

SHARD_BYTES = 5 * 10**9
OLD_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
DTYPES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.float64: "F64",
    torch.float16: "F16",
}
Reader = Callable[[Tensor], Iterator[Tensor]]


def _saved_tensors(model: Any) -> dict[str, Tensor]:
    """Without their values."""
    tensors = {k: x for k, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    return {k: x for k, x in tensors.items() if tensors.get(ties.get(k, "")) is not x}


def _shards(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Wider elements come first, so that each tensor is aligned."""
    shards: list[list[str]] = [[]]
    size = 0
    for name in sorted(tensors, key=lambda x: -tensors[x].itemsize):
        size += tensors[name].nbytes
        if size > SHARD_BYTES and shards[-1]:
            shards.append([])
            size = tensors[name].nbytes
        shards[-1].append(name)
    if len(shards) == 1:
        return {WEIGHTS: shards[0]}
    return {f"model-{i:05}-of-{len(shards):05}.safetensors": x for i, x in enumerate(shards, 1)}


def _header(tensors: Mapping[str, Tensor]) -> bytes:
    """The library of safetensors writes only tensors that are all in memory."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, x in tensors.items():
        start, end = end, end + x.nbytes
        entries[name] = {
            "dtype": DTYPES[x.dtype],
            "shape": list(x.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _write_configuration(model: Any, folder: Path) -> None:
    if hasattr(getattr(model, "config", None), "save_pretrained"):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        config.dtype = next(x.dtype for x in model.parameters() if x.is_floating_point())
        config.save_pretrained(folder)
    if getattr(model, "can_generate", bool)():
        model.generation_config.save_pretrained(folder)


class _Writer:
    """Only rank 0 writes, into a draft that takes the folder's place at the end."""

    def __init__(self, session: native.Session, folder: Path, stack: ExitStack) -> None:
        self._session, self._folder = session, folder
        self.draft: Path | None = None
        with self.writing():
            if session.first_rank == 0:
                folder.mkdir(parents=True, exist_ok=True)
                self.draft = Path(
                    stack.enter_context(tempfile.TemporaryDirectory(prefix=".draft-", dir=folder))
                )

    @contextmanager
    def writing(self) -> Iterator[None]:
        with together(self._session, "save_pretrained"):
            try:
                yield
            except OSError as error:
                raise Error(f"cannot write to {self._folder}: {error.strerror or error}") from error

    def write(self, file: str, data: Any) -> None:
        if self.draft:
            with (self.draft / file).open("ab") as opened:
                opened.write(data)

    def commit(self, replaces_weights: bool) -> None:
        if self.draft is None:
            return
        files = sorted(
            (x for x in self.draft.rglob("*") if x.is_file()), key=lambda x: x.name == INDEX
        )
        for path in files:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        for path in files:
            target = self._folder / path.relative_to(self.draft)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
        for old in self._folder.iterdir() if replaces_weights else ():
            if OLD_FILE.fullmatch(old.name) and old.name not in (x.name for x in files):
                old.unlink()


def _check_finite(name: str, tensor: Tensor, values: Tensor) -> None:
    if isinstance(tensor, nn.Parameter) and values.numel():
        if not all(x.isfinite() for x in values.aminmax()):
            raise Error(f"'{name}' is not finite, so nothing has been written")


def _save_adapter(model: Any, writer: _Writer, read: Reader) -> None:
    """peft's folder has only the adapters, which are small."""
    tensors = _saved_tensors(model)
    own = [
        k
        for k, x in tensors.items()
        if x.requires_grad or set(k.split(".")) & set(model.peft_config)
    ]
    slices = {name: list(read(tensors[name])) for name in own}
    state = {name: x[0] if len(x) == 1 else torch.cat(x) for name, x in slices.items()}
    with writer.writing():
        for name, values in state.items():
            _check_finite(name, tensors[name], values)
        if writer.draft:
            model.save_pretrained(writer.draft, state_dict=state, save_embedding_layers=False)
        writer.commit(replaces_weights=False)


def _save_model(model: nn.Module, writer: _Writer, read: Reader) -> None:
    tensors = _saved_tensors(model)
    shards = _shards(tensors)
    for file, names in shards.items():
        with writer.writing():
            writer.write(file, _header({name: tensors[name] for name in names}))
        for name in names:
            for values in (native.dense(x.cpu()) for x in read(tensors[name])):
                with writer.writing():
                    _check_finite(name, tensors[name], values)
                    writer.write(file, values.view(-1).view(torch.uint8).numpy().data)
    with writer.writing():
        if len(shards) > 1:
            total = sum(x.nbytes for x in tensors.values())
            places = {name: file for file, names in shards.items() for name in names}
            index = {"metadata": {"total_size": total}, "weight_map": places}
            writer.write(INDEX, json.dumps(index, indent=2).encode())
        if writer.draft:
            _write_configuration(model, writer.draft)
        writer.commit(replaces_weights=True)


def save_pretrained(
    model: nn.Module,
    session: native.Session,
    folder: str | os.PathLike[str],
    read: Reader,
) -> None:
    """`read` gives slices of a tensor's present values, in all processes together."""
    with ExitStack() as stack:
        writer = _Writer(session, Path(folder), stack)
        is_peft = hasattr(type(model), "get_base_model") and hasattr(model, "peft_config")
        (_save_adapter if is_peft else _save_model)(model, writer, read)
