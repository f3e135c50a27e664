"""A target with its measurement, and tables in Markdown."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    work: str
    target: str
    measured: str
    met: bool


def table(heads: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def table_of_targets(targets: list[Target]) -> str:
    rows = [[t.work, t.target, t.measured, "met" if t.met else "**missed**"] for t in targets]
    return table(["Work", "Target", "Measured", "Outcome"], rows)
