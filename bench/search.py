"""Times the search for large Llamas, and holds its picks on two ranks to dp, tp and pp.

Run it with the Python that has the package. docs/performance.md gives the method.
"""

import argparse
import copy
import json
import statistics
import tempfile
import time
from contextlib import ExitStack
from html import escape
from pathlib import Path
from typing import Any

import autopar
import torch
import transformers
from commands import output_of
from llama import Size
from models import WORKS
from results import Target, table_of_targets

ON_H100S = ["--optimizer=adamw", "--amp=bf16", "--target=cuda", "--cluster=h100"]
# The size, the ranks and the most seconds.
SEARCHES = {
    "Llama 8B": (Size(32, 4096, 14336, 32, 8, 128256, seq=4096, batch=64), 8, 5),
    "Llama 70B": (Size(80, 8192, 28672, 64, 8, 128256, seq=4096, batch=64), 64, 5),
    "Llama 405B": (Size(126, 16384, 53248, 128, 8, 128256, seq=8192, batch=2048), 16384, 20),
}
ARCHITECTURES, MARGIN = ("llama", "mixtral", "bert", "vit"), 1.1
USUAL: dict[str, dict[str, Any]] = {
    "dp": {"mesh": {"dp": 2}},
    "tp": {"mesh": {"tp": 2}, "shard": "auto", "micro_batches": 1},
    "pp": {"mesh": {"pp": 2}, "pipeline_axis": "pp", "micro_batches": 4},
}


def summary(strategy: list[str]) -> str:
    """The flags that were chosen, with the layouts and the layers only counted."""
    left_out = ("--shard=", "--recompute=", "--pipeline-axis", "--grad-norm", "--cluster")
    words = [x for x in strategy if not x.startswith((*left_out, "--optimizer", *ON_H100S))]
    layers = [x for x in strategy if x.startswith("--recompute=")]
    words += layers if len(layers) < 2 else [f"--recompute=({len(layers)} layers)"]
    return " ".join(words)


def draw(title: str, candidates: list[dict[str, Any]]) -> str:
    """A bar for each, in which the part that is no work is grey."""
    slowest = candidates[-1]["predicted"]["step_seconds"]
    parts = [f'<text x="14" y="24" font-weight="bold">{escape(title)}</text>']
    for place, candidate in enumerate(candidates):
        y, found = 52 + 44 * place, candidate["predicted"]
        idle = found["exposed_communication_seconds"] + found["bubble_seconds"]
        whole, work = (520 * (found["step_seconds"] - x) / slowest for x in (0, idle))
        figures = f"{found['step_seconds']:.2f} s, {found['mfu']:.0%} of the peak"
        parts += [
            f'<text x="14" y="{y}" font-family="monospace" font-size="12">'
            f"{escape(summary(candidate['strategy']))}</text>",
            f'<rect x="14" y="{y + 6}" width="{whole:.0f}" height="14" fill="#9aa5b1"/>',
            f'<rect x="14" y="{y + 6}" width="{work:.0f}" height="14" fill="#0b62c4"/>',
            f'<text x="{whole + 22:.0f}" y="{y + 18}">'
            f"{figures}, {candidate['peak_bytes'] / 1e9:.0f} GB</text>",
        ]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="900" height="{44 * len(candidates) + 44}"'
        ' font-family="sans-serif" font-size="13" fill="#1f2933">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def time_search(name: str, build: Path, folder: Path, picture: Path | None) -> Target:
    size, ranks, most = SEARCHES[name]
    program = folder / "llama.mlir"
    program.write_text(output_of(build / "examples/write-llama", *size.flags()))
    start = time.perf_counter()
    text = output_of(
        build / "tools/autopar", "search", program, "--json", "--ranks", ranks, *ON_H100S
    )
    seconds, candidates = time.perf_counter() - start, json.loads(text)["candidates"]
    if picture and name == "Llama 8B":
        title = f"Predicted steps of {name} on {ranks} H100s: work in blue, waiting in grey"
        picture.write_text(draw(title, candidates[:6]))
    best = candidates[0]
    found = (
        f"`{summary(best['strategy'])}`, predicted at {best['predicted']['mfu']:.1%} of the peak"
    )
    return Target(f"{name} on {ranks}", f"{most} s", f"{seconds:.1f} s: {found}", seconds <= most)


def race(name: str, cluster: Path, rounds: int) -> Target:
    class_name, settings, draw_batch = WORKS[name]
    kind = getattr(transformers, class_name)
    model, batch = kind(kind.config_class(**settings)), draw_batch()
    strategies = USUAL | {"auto": {"mesh": "auto", "ranks": 2, "cluster": cluster}}
    times: dict[str, list[float]] = {side: [] for side in strategies}
    with ExitStack() as stack:
        trainers = {
            side: stack.enter_context(
                autopar.parallelize(copy.deepcopy(model), batch, optimizer="adamw", **strategy)
            )
            for side, strategy in strategies.items()
        }
        for _ in range(rounds + 1):
            for side, trainer in trainers.items():
                start = time.perf_counter()
                trainer.step(**batch)
                times[side].append(time.perf_counter() - start)
        chosen = summary(trainers["auto"].report()["strategy"])
    medians = {side: statistics.median(x[1:]) for side, x in times.items()}
    own = medians.pop("auto")
    best, side = min((seconds, side) for side, seconds in medians.items())
    measured = f"{own / best:.2f}x the time of {side}: `{chosen}`"
    return Target(name, f"{MARGIN}x the best usual one", measured, own <= MARGIN * best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[1] / "build")
    parser.add_argument("--only", choices=("searches", "picks"))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--picture", type=Path, help="where to draw Llama 8B's strategies, as SVG")
    args = parser.parse_args()
    torch.manual_seed(0)
    targets = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.only != "picks":
            targets += [time_search(x, args.build, folder, args.picture) for x in SEARCHES]
        if args.only != "searches":
            output_of(
                args.build / "tools/autopar", "probe", "--ranks=2", "-o", folder / "here.json"
            )
            targets += [race(x, folder / "here.json", args.rounds) for x in ARCHITECTURES]
    print(table_of_targets(targets))


if __name__ == "__main__":
    main()
