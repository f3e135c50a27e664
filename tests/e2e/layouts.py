"""Meshes and layouts as programs write them, and what a reshard must move, by brute force."""

import json
import math
from dataclasses import dataclass

import numpy as np

Shape = tuple[int, ...]


@dataclass
class Mesh:
    name: str
    axes: dict[str, int]
    ranks: list[int]

    def __str__(self) -> str:
        text = f"ap.mesh @{self.name} axes = {json.dumps(list(self.axes))}"
        text += f" shape = {list(self.axes.values())}"
        return (
            text if self.ranks == list(range(len(self.ranks))) else f"{text} ranks = {self.ranks}"
        )

    def place_of(self, rank: int) -> dict[str, int]:
        place = np.unravel_index(self.ranks.index(rank), tuple(self.axes.values()))
        return dict(zip(self.axes, map(int, place), strict=True))


@dataclass
class Layout:
    mesh: Mesh
    dims: list[list[str]]
    pending: tuple[str, ...] = ()
    reduction: str = "sum"

    def __str__(self) -> str:
        pending = f", {self.reduction} = {json.dumps(self.pending)}" if self.pending else ""
        return f"#ap.dist<@{self.mesh.name}, {json.dumps(self.dims)}{pending}>"

    def parts(self, dim: int) -> int:
        return math.prod(self.mesh.axes[axis] for axis in self.dims[dim])

    def held_by(self, rank: int, shape: Shape) -> np.ndarray:
        """Marks the elements of the rank's block."""
        held = np.zeros(shape, bool)
        if rank not in self.mesh.ranks:
            return held
        place, block = self.mesh.place_of(rank), []
        for dim, axes in enumerate(self.dims):
            index = 0
            for axis in axes:
                index = index * self.mesh.axes[axis] + place[axis]
            length = -(-shape[dim] // self.parts(dim))
            block.append(slice(index * length, (index + 1) * length))
        held[tuple(block)] = True
        return held


def lacking(source: Layout, target: Layout, shape: Shape, rank: int) -> int:
    """The elements that the rank must receive, where nothing is pending."""
    return int(np.sum(target.held_by(rank, shape) & ~source.held_by(rank, shape)))
