"""Reads a checkpoint as docs/reference/checkpoints.md describes it."""

import json
from pathlib import Path

import numpy as np
from harness import Json, Tensors, load

INDEX = "autopar-index.json"


def index_of(folder: Path) -> Json:
    return json.loads((folder / INDEX).read_bytes())


def shards_of(folder: Path) -> list[Path]:
    return [folder / shard["file"] for shard in index_of(folder)["shards"] if shard]


def strays_in(folder: Path) -> set[str]:
    """The files that are no part of the checkpoint."""
    return {path.name for path in {*folder.iterdir()} - {folder / INDEX, *shards_of(folder)}}


def contents_of(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def tensors_of(folder: Path) -> Tensors:
    index, tensors = index_of(folder), {}
    shards = [shard and load(folder / shard["file"]) for shard in index["shards"]]
    for entry in index["tensors"]:
        name, shape, block = entry["name"], entry["shape"], entry["block"]
        grid = [-(-size // extent) for size, extent in zip(shape, block, strict=True)]
        tensors[name] = np.full(shape, np.nan, np.float32)
        for place, shard in zip(np.ndindex(*grid), entry["shards"], strict=True):
            box = tuple(slice(i * n, (i + 1) * n) for i, n in zip(place, block, strict=True))
            tensors[name][box] = shards[shard][name]
    return tensors
