"""Times each collective on two ranks: autopar's transports beside Open MPI's own calls.

The sides take turns on the same two cores. A time is the slower rank's median, in the side's best
round.
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from commands import first_cores, output_of, pinned_to, under_mpi
from results import Target, table

RANKS = 2
Times = dict[tuple[str, str, int], float]


def slower_rank(output: str) -> Times:
    times: Times = {}
    for line in output.splitlines():
        side, kind, size, seconds = line.split()
        key = (side, kind, int(size))
        times[key] = max(times.get(key, 0), float(seconds))
    return times


def measure(program: Path, rounds: int) -> Times:
    pinned = pinned_to(first_cores(RANKS))
    launcher = [*under_mpi(RANKS), "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
    best: Times = {}
    for _ in range(rounds):
        output = output_of(*pinned, program) + output_of(*pinned, *launcher, program)
        for key, seconds in slower_rank(output).items():
            best[key] = min(best.get(key, seconds), seconds)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[1] / "build")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="where to write the target and its outcome")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")

    times = measure(args.build / "bench/collectives", args.rounds)
    peer = {(kind, size): t for (side, kind, size), t in times.items() if side == "open-mpi"}
    rows, speeds = [], {}
    for (kind, size), theirs in peer.items():
        threads, processes = times["threads", kind, size], times["processes", kind, size]
        speeds[f"{kind} of {size >> 20} MiB"] = theirs / threads
        ours = [f"{t * 1e3:.3f} ({theirs / t:.2f}x)" for t in (threads, processes)]
        rows.append([kind, str(size >> 20), f"{theirs * 1e3:.3f}", *ours])
    print(table(["Collective", "MiB", "Open MPI, ms", "Threads, ms", "MPI transport, ms"], rows))

    worst = min(speeds, key=speeds.__getitem__)
    target = Target(
        f"each collective from 1 MB up, threads, {RANKS} ranks",
        "no slower than Open MPI's on shared memory",
        f"{speeds[worst]:.2f}x ({worst}) to {max(speeds.values()):.2f}x as fast",
        speeds[worst] >= 1,
    )
    if args.json:
        args.json.write_text(json.dumps([asdict(target)]))


if __name__ == "__main__":
    main()
