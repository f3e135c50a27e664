"""Random programs give numpy's numbers and one rank's, and reshards move only what they must.

$AUTOPAR_TEST_CASES and $AUTOPAR_TEST_FIRST_SEED choose the seeds. For a long run, which reports
each failure at once and keeps its files, run this file itself: test_property.py --cases 20000.
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections import Counter
from itertools import count, islice
from pathlib import Path

import pytest
from cases import KINDS, Wrong, check_seed, draw, kind_of
from harness import Autopar
from ops import OPS

FIRST_SEED = int(os.environ.get("AUTOPAR_TEST_FIRST_SEED", "0"))
CASES = int(os.environ.get("AUTOPAR_TEST_CASES", "250"))


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + CASES))
def test_random_program(autopar, seed):
    check_seed(seed, autopar)


def test_seeds_reach_every_op():
    missing = {*OPS, "argument"}
    for seed in range(2000):
        drawn = {value.op for value in draw(seed).graph.values}
        assert drawn <= {*OPS, "argument"}
        if not (missing := missing - drawn):
            break
    assert not missing


def main() -> int:
    parser = argparse.ArgumentParser(description="Runs random programs.")
    parser.add_argument("--cases", type=int, default=CASES)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    arguments = parser.parse_args()
    seeds = (seed for seed in count(arguments.first_seed) if kind_of(seed) in arguments.kinds)
    outcomes: Counter[str] = Counter()
    for seed in islice(seeds, arguments.cases):
        folder = Path(tempfile.mkdtemp(prefix=f"autopar-seed-{seed}-"))
        os.environ["AUTOPAR_CACHE_DIR"] = str(folder / "cache")
        try:
            outcomes[check_seed(seed, Autopar(folder))] += 1
            shutil.rmtree(folder)
        except Wrong as failure:
            print(failure, flush=True)
            outcomes["wrong"] += 1
    print(", ".join(f"{number} {outcome}" for outcome, number in outcomes.items()))
    return outcomes["wrong"] > 0


if __name__ == "__main__":
    sys.exit(main())
