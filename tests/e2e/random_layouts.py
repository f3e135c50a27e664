"""Draws shapes, meshes and layouts, leaning toward the awkward ones."""

import math
from random import Random

from layouts import Layout, Mesh, Shape

MOST_RANKS = 12
AXES = ("x", "y", "z")


def draw_size(random: Random, may_be_empty: bool = False) -> int:
    if may_be_empty and random.random() < 0.1:
        return 0
    if random.random() < 0.06:
        return random.choice((16, 17, 24, 33, 70))
    return random.choice((1, 1, 2, 2, 3, 3, 4, 4, 4, 5, 6, 6, 7, 8, 8, 9, 10, 12))


def draw_shape(random: Random, may_be_empty: bool = False, most: int = 600) -> Shape:
    while True:
        rank = random.choice((0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 5))
        shape = tuple(draw_size(random, may_be_empty) for _ in range(rank))
        if math.prod(max(size, 1) for size in shape) <= most:
            return shape


def draw_axes(random: Random, most: int = MOST_RANKS) -> dict[str, int]:
    while True:
        names = AXES[: random.choice((1, 1, 2, 2, 2, 3))]
        axes = {name: random.choice((1, 2, 2, 2, 2, 3, 3, 4, 5)) for name in names}
        if math.prod(axes.values()) <= most:
            return axes


def draw_meshes(random: Random, count: int) -> list[Mesh]:
    """Each mesh follows the others, starts again at rank 0, or takes any ranks in any order."""
    meshes: list[Mesh] = []
    world = 0
    for index in range(count):
        axes = draw_axes(random, MOST_RANKS if count == 1 else 6)
        if meshes and random.random() < 0.3:
            axes = meshes[-1].axes
        size = math.prod(axes.values())
        choices = [range(world, world + size)] * 2 + [range(size)]
        choices.append(random.sample(range(max(world, size) + random.randrange(3)), size))
        ranks = list(random.choice(choices))
        world = max(world, max(ranks) + 1)
        meshes.append(Mesh(f"m{index}", axes, ranks))
    return meshes


def draw_layout(random: Random, mesh: Mesh, rank: int, reductions: tuple[str, ...]) -> Layout:
    """Each axis splits a dim, holds copies, or is pending with one of `reductions`."""
    layout = Layout(mesh, [[] for _ in range(rank)])
    axes = [axis for axis in mesh.axes if axis in AXES]
    for axis in random.sample(axes, len(axes)):
        lot = random.random()
        if lot < 0.6 and rank:
            random.choice(layout.dims).append(axis)
        elif lot > 0.85 and reductions:
            layout.pending += (axis,)
            layout.reduction = random.choice(reductions)
    return layout


def reductions_for(dtype: str) -> tuple[str, ...]:
    return ("max", "min") if dtype == "i1" else ("sum", "sum", "sum", "max", "min")
