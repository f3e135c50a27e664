"""From `shard=`, and a Hugging Face `tp_plan`, to a layout for each argument."""

import difflib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

from torch import nn

from .errors import Error
from .importer.inputs import Inputs
from .importer.program import Kind, Program, Source

# For each dim: None, an axis, or several. A string is a style of a tp_plan, or as for --shard.
Layout: TypeAlias = Sequence[str | Sequence[str] | None] | str
Dims: TypeAlias = list[tuple[str, ...]]

BATCH_AXES, TENSOR_AXIS = ("dp", "ep"), "tp"
# Styles that say where activations are, which the compiler decides.
WHOLE_STYLES = ("sequence_parallel", "replicate", "replicated_with_grad_allreduce", "all_reduce")


def _dims_of(layout: Layout) -> Dims:
    if isinstance(layout, str):
        words = layout.replace(" ", "").split(",") if layout else []
        return [() if word == "_" else tuple(word.split("+")) for word in words]
    if isinstance(layout, Sequence):
        dims = [(dim,) if isinstance(dim, str) else () if dim is None else dim for dim in layout]
        if all(isinstance(dim, Sequence) and all(isinstance(x, str) for x in dim) for dim in dims):
            return [tuple(dim) for dim in dims]
    raise TypeError(f"a layout is like ('tp', None) or (('dp', 'tp'), None), not {layout!r}")


def _splits(style: str) -> bool:
    return "colwise" in style or "rowwise" in style


def _no_match(pattern: str, names: Sequence[str], what: str) -> Error:
    close = difflib.get_close_matches(pattern, names, n=1)
    hint = f"; did you mean '{close[0]}'?" if close else ""
    return Error(f"shard: '{pattern}' matches no {what}{hint}")


def _split_dims(module: nn.Module, style: str) -> dict[str, int]:
    """The dim that a style splits, for each of the module's own parameters."""
    splits_outputs = "colwise" in style
    # Both are stored [in, out], where nn.Linear has [out, in].
    is_flipped = isinstance(module, nn.Embedding) or type(module).__name__ == "Conv1D"
    dims = {"weight": -2 if splits_outputs != is_flipped else -1}
    return dims | {"bias": -1} if splits_outputs else dims


class _Layouts:
    def __init__(self, model: nn.Module, program: Program, tensor_axis: str) -> None:
        self.sources = {name: source for source in program.sources for name in source.names}
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.own_plan: Mapping[str, str] = getattr(model, "tp_plan", None) or {}
        self.base = getattr(model, "base_model_prefix", "")
        self.tensor_axis = tensor_axis
        self.chosen: dict[Source, Dims] = {}

    def names_axis(self, axis: str) -> bool:
        return any(axis in dim for dims in self.chosen.values() for dim in dims)

    def apply(self, pattern: str, layout: Layout) -> None:
        # The plan in a model's configuration names modules from its base model down.
        if isinstance(layout, str) and self.own_plan.get(f"{self.base}.{pattern}") == layout:
            pattern = f"{self.base}.{pattern}"
        is_own = isinstance(layout, str) and self.own_plan.get(pattern) == layout
        if isinstance(layout, str) and (is_own or _splits(layout) or layout in WHOLE_STYLES):
            # A model's own plan also names the modules of its other configurations.
            if not self.apply_style(pattern, layout) and not is_own:
                raise _no_match(pattern, list(self.modules), "module")
            return
        dims = _dims_of(layout)
        names = [name for name in self.sources if name == pattern or fnmatchcase(name, pattern)]
        if not names:
            raise _no_match(pattern, list(self.sources), "input or parameter")
        for name in names:
            shape = list(self.sources[name].tensor.shape)
            if len(shape) != len(dims):
                raise Error(
                    f"shard: '{pattern}' lists {len(dims)} dims, but it matches '{name}', "
                    f"which has the shape {shape}"
                )
            self.chosen[self.sources[name]] = dims

    def apply_style(self, pattern: str, style: str) -> bool:
        """Whether the pattern matches anything."""
        modules = [name for name in self.modules if fnmatchcase(name, pattern)]
        dims = {
            f"{name}.{own}": dim
            for name in modules
            for own, dim in _split_dims(self.modules[name], style).items()
        }
        if not modules:
            dim = _split_dims(nn.Module(), style)["weight"]
            dims = {name: dim for name in self.sources if fnmatchcase(name, pattern)}
        for name, dim in dims.items():
            source = self.sources.get(name)
            if source and _splits(style) and (rank := source.tensor.dim()) >= -dim:
                self.chosen[source] = [(self.tensor_axis,) * (i == rank + dim) for i in range(rank)]
        return bool(dims)


def shard_rules(
    model: nn.Module,
    program: Program,
    shard: Mapping[str, Layout],
    axes: Sequence[str] | None,
    tensor_axis: str,
    example: Inputs,
    follows_own_plan: bool,
) -> dict[str, str]:
    """By argument, as --shard takes them. `axes` are those of a pipeline stage, if known yet."""
    layouts = _Layouts(model, program, tensor_axis)
    absent = example.tensors.keys() - layouts.sources.keys()  # as the labels may be, in evaluate()
    for pattern, layout in shard.items():
        is_absent = any(name == pattern or fnmatchcase(name, pattern) for name in absent)
        if not is_absent or any(fnmatchcase(name, pattern) for name in layouts.sources):
            layouts.apply(pattern, layout)

    # An axis with one of the usual names, and no other use, gets the usual layouts.
    written = dict(layouts.chosen)
    if follows_own_plan and tensor_axis in (axes or ()) and not layouts.names_axis(tensor_axis):
        for pattern, style in layouts.own_plan.items():
            layouts.apply(pattern, style)
    if spare := tuple(x for x in BATCH_AXES if x in (axes or ()) and not layouts.names_axis(x)):
        for source in program.of_kind(Kind.BATCH):
            layouts.chosen[source] = [spare, *[()] * (source.tensor.dim() - 1)]

    rules: dict[str, str] = {}
    for source, dims in (layouts.chosen | written).items():
        text = ",".join("+".join(dim) or "_" for dim in dims)
        for axis in (axis for dim in dims for axis in dim if axes is not None and axis not in axes):
            hint = "; tp_axis= names the axis of a tp_plan" if axis == tensor_axis else ""
            raise Error(
                f"shard: '{source.name}' is split over '{axis}', "
                f"but the axes are {list(axes or ())}{hint}"
            )
        rules |= dict.fromkeys(source.parts, text)
    return rules


def example_row_axes(
    example: Inputs, shard: Mapping[str, Layout], axes: Sequence[str]
) -> tuple[str, ...]:
    """As `shard_rules` will find them, but before a trace."""
    plain = {
        k: x
        for k, x in shard.items()
        if not isinstance(x, str) or not (_splits(x) or x in WHOLE_STYLES)
    }
    for name in example.batched:
        if found := [x for k, x in plain.items() if name == k or fnmatchcase(name, k)]:
            return tuple(_dims_of(found[-1])[:1] or [()])[0]
    named = {axis for x in plain.values() for dim in _dims_of(x) for axis in dim}
    return tuple(x for x in BATCH_AXES if x in axes and x not in named)


def row_axes(rules: Mapping[str, str], batched: Sequence[str]) -> tuple[str, ...]:
    """The axes that split the batch's rows."""
    return next((_dims_of(rules[name])[0] for name in batched if name in rules), ())
