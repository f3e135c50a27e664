"""Random programs give numpy's numbers and one rank's, and reshards move only what they must.

$AUTOPAR_TEST_CASES and $AUTOPAR_TEST_FIRST_SEED choose the seeds. For a long run, which reports
each failure at once and keeps its files, run this file itself: test_property.py --cases 20000.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from cases import draw, failure_of
from harness import Autopar
from ops import OPS

FIRST_SEED = int(os.environ.get("AUTOPAR_TEST_FIRST_SEED", "0"))
CASES = int(os.environ.get("AUTOPAR_TEST_CASES", "300"))


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + CASES))
def test_random_program(autopar, seed):
    if failure := failure_of(seed, autopar):
        pytest.fail(failure, pytrace=False)


def test_seeds_reach_every_op():
    drawn = {value.op for seed in range(100) for value in draw(seed).graph.values}
    assert drawn == {*OPS, "argument"}


def main() -> int:
    parser = argparse.ArgumentParser(description="Runs random programs.")
    parser.add_argument("--cases", type=int, default=CASES)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    arguments = parser.parse_args()
    failed = 0
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.cases):
        folder = Path(tempfile.mkdtemp(prefix=f"autopar-seed-{seed}-"))
        os.environ["AUTOPAR_CACHE_DIR"] = str(folder / "cache")
        if failure := failure_of(seed, Autopar(folder)):
            print(failure, flush=True)
            failed += 1
        else:
            shutil.rmtree(folder)
    print(f"{failed} of {arguments.cases} cases failed, from seed {arguments.first_seed}")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
