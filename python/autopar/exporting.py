"""Writes a model as files for the `autopar` command."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import nn

from . import watching
from .checkpoints import INDEX
from .compiling import TRACING
from .errors import Error
from .importer import Inputs, tensors_of, trace_model
from .importer.graph import HELD_AS
from .importer.text import write_program

# A constant in the program becomes text in its kernel, which is slow to build and to read.
INLINE_LIMIT = 1 << 14


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A temporary name, which takes the place of `path` if all goes well."""
    if path.exists() and not path.is_file():
        raise Error(f"cannot write {path}: it is no regular file")
    path = path.resolve()
    if not path.parent.is_dir():
        raise Error(f"cannot write {path}: there is no folder {path.parent}")
    if path.name.startswith("autopar-") and (path.parent / INDEX).exists():
        raise Error(f"cannot write {path}: that name belongs to the checkpoint in its folder")
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def export(
    model: nn.Module,
    example: Mapping[str, Any],
    path: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
) -> None:
    """Writes the program that computes the model's loss.

    `weights` names a safetensors file for `autopar run --input`. It gets all of the program's
    arguments: the parameters, written buffers, large constants, and the example as the batch.
    """
    paths = [Path(x).resolve() for x in (path, weights) if x is not None]
    if len(set(paths)) < len(paths):
        raise Error(f"the program and the weights cannot both go to {path}")
    if isinstance(model, nn.Module):
        watching.release_all(tensors_of(model).values())
    with TRACING:
        _, program = trace_model(model, Inputs(example))
    program.results |= {f"{x.name}.next": x.next for x in program.sources if x.next is not None}
    text = write_program(program, INLINE_LIMIT)
    with ExitStack() as files:
        files.enter_context(_replacing(Path(path))).write_text(text.mlir, encoding="ascii")
        if weights is None:
            return
        tensors = dict(text.constants)
        for source in program.sources:
            if source.tensor.is_meta:
                raise Error(f"'{source.name}' is on the meta device, so it has no values to write")
            tensor = source.tensor.detach().to("cpu", HELD_AS[source.tensor.dtype])
            is_weight = isinstance(source.tensor, nn.Parameter)
            # The file's tensors may share no memory, and inputs often do.
            tensors[source.name] = (tensor if is_weight else tensor.clone()).contiguous()
        save_file(tensors, files.enter_context(_replacing(Path(weights))))
