"""Under a launcher, keeps the processes on one path, so that none waits for the others in vain."""

import threading
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from . import native
from .errors import Error

BLOCKED = "blocked"  # in a collective of torch.distributed
CALLS = (
    "parallelize",
    "step",
    "evaluate",
    "gather",
    "state_dict",
    "gradients",
    "save",
    "load",
    "save_pretrained",
    "close",
    "exit",
    BLOCKED,
)
PATIENCE_SECONDS = 10.0
MODELS_DIFFER = (
    "their model's mode, attributes or structure, or in their optimizer's state or settings; "
    "change these in every process"
)


class OutOfStepError(Error):
    """One process takes a batch, and another has none."""


@dataclass
class Ballot:
    flags: int = 0  # afterwards, the bits that any process has set
    terms: str = ""  # which must be the same everywhere
    difference: str = MODELS_DIFFER  # what it means if they are not
    choice: int = 0
    is_unanimous: bool = True  # afterwards, in that choice


def _out_of_order(votes: list[list[int]]) -> Error:
    calls = [CALLS[x[0]] if 0 <= x[0] < len(CALLS) else "something else" for x in votes]
    rank = next(i for i, call in enumerate(calls) if call != calls[0])
    states = {"exit": "has ended", BLOCKED: "waits in torch.distributed"}
    first, other = (states.get(x, f"calls {x}()") for x in (calls[0], calls[rank]))
    text = (
        f"rank 0 {first} while rank {rank} {other}; every process must make the trainer's calls "
        "in the same order"
    )
    if not {"step", "evaluate"} & set(calls):
        return Error(text)
    return OutOfStepError(
        f"{text}. If the data of one has ended early, give all equally many batches, as a "
        "DistributedSampler does; a batch may have no rows"
    )


def _vote(session: native.Session, call: str, ballot: Ballot, has_failed: bool) -> None:
    if session.processes == 1:
        return
    own = [
        CALLS.index(call),
        has_failed,
        zlib.crc32(ballot.terms.encode()),
        ballot.flags,
        ballot.choice,
    ]
    number = session.votes[0] + 1
    session.votes = number, True
    try:
        votes = session.all_gather(own)
    finally:
        session.votes = number, False
    if any(x[0] != own[0] for x in votes):
        raise _out_of_order(votes)
    for rank, (_, failed, _, flags, choice) in enumerate(votes):
        if failed:
            raise Error(f"{call}() failed in the process of rank {rank}, which has the cause")
        ballot.flags |= flags
        ballot.is_unanimous &= choice == ballot.choice
    for rank, (_, _, terms, _, _) in enumerate(votes):
        if terms != votes[0][2]:
            raise Error(f"the processes of ranks 0 and {rank} differ in {ballot.difference}")


@contextmanager
def together(session: native.Session, call: str) -> Iterator[Ballot]:
    """Around work of this process alone. If it fails in one process, all raise."""
    ballot = Ballot()
    try:
        yield ballot
    except Exception:
        with suppress(Error):
            _vote(session, call, ballot, True)
        raise
    _vote(session, call, ballot, False)


def meet(session: native.Session, call: str) -> None:
    """For a call that looks like a read, which a script may wrongly make in one process alone."""
    if session.processes == 1:
        return
    note = (
        f"rank {session.first_rank} waits in {call}() for the other processes, which hold parts of "
        "the tensors. All must make this call, or call gather() before one reads alone"
    )
    timer = threading.Timer(PATIENCE_SECONDS, warnings.warn, (note, RuntimeWarning))
    timer.start()
    try:
        _vote(session, call, Ballot(), False)
    finally:
        timer.cancel()
