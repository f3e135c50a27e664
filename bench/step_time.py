"""The time of a step: the sides take turns, so that a change in the machine touches them all."""

import statistics
from dataclasses import dataclass, field

import sgemm
from commands import first_cores
from results import Target, table
from sides import PEERS, Work

# PyTorch's DDP rebuilds its buckets in its second step.
WARM_UP_STEPS = 2


@dataclass
class Race:
    title: str
    flops: int  # of one rank's products
    seconds: dict[str, list[float]]  # by side, with autopar first
    sgemm_rates: list[float] = field(default_factory=list)
    loss_error: float = 0

    def median(self, side: str) -> float:
        return statistics.median(self.seconds[side])

    def speed_target(self, wanted: float) -> Target:
        best = min((side for side in self.seconds if side in PEERS), key=self.median)
        ratio = self.median(best) / self.median("autopar")
        measured = f"{ratio:.2f}x {PEERS[best].title}"
        return Target(self.title, f"{wanted:g}x the best peer", measured, ratio >= wanted)

    def limit_target(self, wanted: float) -> Target:
        rate, limit = self.flops / self.median("autopar"), statistics.median(self.sgemm_rates)
        measured = f"{rate / limit:.1%} ({rate / 1e9:.1f} of {limit / 1e9:.1f} GFLOP/s a core)"
        return Target(self.title, f"{wanted:.0%} of sgemm's rate", measured, rate >= wanted * limit)


def sgemm_rate(work: Work, flops: int) -> float:
    products = sgemm.products_of_rank(work.model.size, work.strategy, work.ranks)
    if sgemm.flops_of(products) != flops:
        raise SystemExit(
            f"{work.title}: a rank's products are {flops} FLOP in the plan,"
            f" but {sgemm.flops_of(products)} in the benchmark's list of shapes"
        )
    return sgemm.rate_of_core(products, first_cores(work.ranks))


def race(work: Work, title: str, peers: list[str], steps: int, rounds: int, limit: bool) -> Race:
    """With `limit`, sgemm takes a turn too."""
    result = Race(title, work.figures()["matmul_flops"], {side: [] for side in ("autopar", *peers)})
    for _ in range(rounds):
        if limit:
            result.sgemm_rates.append(sgemm_rate(work, result.flops))
        turns = {side: work.turn(side, WARM_UP_STEPS + steps) for side in result.seconds}
        for side, timing in turns.items():
            result.seconds[side] += timing.seconds[WARM_UP_STEPS:]
        errors = [work.compare_losses(turns["autopar"], peer, turns[peer]) for peer in peers]
        result.loss_error = max(result.loss_error, *errors)
    return result


def in_unit(seconds: float, typical: float) -> tuple[str, str]:
    """The number and the unit, which suits `typical`."""
    scale, unit = (1, "s") if typical >= 0.1 else (1e3, "ms")
    return f"{seconds * scale:#.3g}".rstrip("."), unit


def spread(seconds: list[float]) -> str:
    """The median and the range."""
    median = statistics.median(seconds)
    low, high = (in_unit(end, median)[0] for end in (min(seconds), max(seconds)))
    return f"{' '.join(in_unit(median, median))} ({low} to {high})"


def table_of(races: list[Race]) -> str:
    peers = [PEERS[side].title for side in races[0].seconds if side in PEERS]
    rows = [[r.title, *map(spread, r.seconds.values()), f"{r.loss_error:.0e}"] for r in races]
    return table(["Step", "autopar", *peers, "Losses differ by"], rows)
