"""Which tensor of a Hugging Face checkpoint each tensor of a model is."""

import copy
import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..errors import Error
from ..importer import tensors_of

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
PLAIN_FLOATS = ("F64", "F32", "F16", "BF16")
# Where peft has moved a module that it wraps.
WRAPPED = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


@dataclass(frozen=True)
class Stored:
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> Tensor:
        with safe_open(self.path, "pt") as file:
            tensor: Tensor = file.get_tensor(self.key).clone()
            return tensor


@dataclass(frozen=True)
class Converted:
    """One that transformers makes of others, as it stacks a layer's experts."""

    converter: Any
    model: Any
    first: str  # of the names that the converter gives
    name: str

    def read(self) -> Tensor:
        made = copy.deepcopy(self.converter).convert(
            self.first, model=self.model, config=self.model.config
        )
        tensor: Tensor = (
            made[self.name][0] if isinstance(made[self.name], list) else made[self.name]
        )
        return tensor


def transformers_model(model: nn.Module) -> tuple[str, Any]:
    """The outermost one, and the start of its tensors' names."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    found = (
        (f"{name}." if name else "", x) for name, x in model.named_modules() if isinstance(x, kind)
    )
    return next(found, ("", None))


def _download(name: str) -> Path:
    try:
        from huggingface_hub import snapshot_download

        patterns = [WEIGHTS, INDEX, "model-*.safetensors", "config.json"]
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise Error(
            f"weights: '{name}' is no folder, and the hub did not give it: {cause}"
        ) from error


def _json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Error(f"{path}: {error}") from error


def _paths(source: Path) -> list[Path]:
    if source.is_dir():
        config = source / "config.json"
        if config.is_file() and "quantization_config" in _json(config):
            raise Error(f"{source}: its weights are quantized, which a plan cannot train on")
        found = [x for x in (source / WEIGHTS, source / INDEX) if x.is_file()]
        if not found:
            raise Error(f"{source}: it has neither {WEIGHTS} nor {INDEX}")
        source = found[0]
    if source.suffix != ".json":
        return [source]
    index = _json(source)
    names = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(names, dict) or not all(isinstance(x, str) for x in names.values()):
        raise Error(f"{source}: it has no weight_map")
    return [source.parent / x for x in dict.fromkeys(names.values())]


def list_tensors(source: str | os.PathLike[str]) -> dict[str, Stored]:
    """Of a folder, an index, a file, or a model on the hub. It reads only their headers."""
    is_name = isinstance(source, str) and not os.path.exists(source)
    stored = {}
    for path in _paths(_download(str(source)) if is_name else Path(source)):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    x = file.get_slice(key)
                    stored[key] = Stored(path, key, tuple(x.get_shape()), x.get_dtype())
        except (OSError, SafetensorError) as error:
            raise Error(f"{path}: {error}") from error
    return stored


def _as_transformers_names(
    model: Any, stored: Mapping[str, Stored], names: set[str]
) -> dict[str, Stored | Converted]:
    """Its checkpoints may have older names, or lack or add the base model's."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    converters = [x for x in transforms if isinstance(x, loading.WeightConverter)]
    renamings = [x for x in transforms if x not in converters]
    known, started = dict.fromkeys(names, True), {}
    found: dict[str, Stored | Converted] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, known
        )
        if name not in names:
            name, pattern = loading.rename_source_key(key, [], [], model.base_model_prefix, known)
        if pattern is None:
            found[name] = stored[key]
            continue
        if name not in started:
            started[name] = copy.deepcopy(
                next(x for x in converters if pattern in x.source_patterns)
            )
            targets = started[name].target_patterns
            for each in (name.replace(targets[0], x) for x in targets):
                found[each] = Converted(started[name], model, name, each)
        started[name].add_tensor(name, key, pattern, stored[key].read)
    return found


def check_fit(name: str, tensor: Tensor, shape: tuple[int, ...], where: object) -> None:
    if tuple(tensor.shape) != shape:
        raise Error(
            f"'{name}' has the shape {list(shape)} in {where}, but "
            f"{list(tensor.shape)} in the model"
        )


def match(model: nn.Module, stored: Mapping[str, Stored]) -> dict[str, Stored | Converted]:
    """By the model's names. A tied weight is found under any of them."""
    tensors, (prefix, inner) = tensors_of(model), transformers_model(model)
    plain = {name: WRAPPED.sub("", name).removeprefix(prefix) for name in tensors}
    renamed = _as_transformers_names(inner, stored, set(plain.values())) if inner else {}
    by_identity: dict[int, Stored | Converted] = {}
    for name, tensor in tensors.items():
        if (found := renamed.get(plain[name]) or stored.get(name)) is None:
            continue
        if isinstance(found, Stored):
            check_fit(name, tensor, found.shape, found.path)
            if tensor.is_floating_point() and found.dtype not in PLAIN_FLOATS:
                raise Error(
                    f"{found.path}: '{found.key}' is {found.dtype}, as in a quantized model"
                )
        by_identity.setdefault(id(tensor), found)
    return {name: by_identity[id(x)] for name, x in tensors.items() if id(x) in by_identity}
