"""Under a launcher, keeps the processes on one path, so that none waits for the others in vain."""

import os
import threading
import warnings
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

from torch import nn

from . import native
from .errors import Error

CALLS = ("parallelize", "step", "gather", "state_dict", "gradients", "save", "load", "close")
PATIENCE_SECONDS = 10.0
RANK_VARIABLES = ("AUTOPAR_RANK", "OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID")


def refuse_torchrun() -> None:
    """The runtime does not know its variables, so each process would take itself for rank 0."""
    size = os.environ.get("WORLD_SIZE", "")
    if "RANK" not in os.environ or not size.isdecimal() or int(size) < 2:
        return
    # A script under mpirun or srun may have copied their numbers there, for torch.distributed.
    is_known = any(map(os.environ.get, RANK_VARIABLES))
    is_known = is_known or os.environ.get("SLURM_STEP_NUM_TASKS") == size
    if "TORCHELASTIC_RUN_ID" in os.environ or not is_known:
        raise Error(
            f"torchrun is not supported: each of its {size} processes (WORLD_SIZE) would train "
            "alone. Start the script with mpirun or srun, or with no launcher"
        )


def take_first_buffers(model: nn.Module, ranks: int, target: str, timeout: float) -> bool:
    """Buffers are compiled into the step, so processes that differ in them cannot share a session.
    This one, which computes nothing, gives them rank 0's. Returns whether any differed."""
    program = (
        f'ap.mesh @all axes = ["all"] shape = [{ranks}]\n'
        "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"
    )
    session = native.Session(native.Plan(program, "buffers", [("target", target)]), 0, timeout)
    with closing(session):
        buffers = dict(model.named_buffers())
        with together(session, "parallelize") as ballot:
            ballot.terms = str([(name, x.shape, x.dtype) for name, x in buffers.items()])
        firsts = [(x, session.from_first(x)) for x in buffers.values()]
        with together(session, "parallelize") as ballot:
            for own, first in firsts:
                if native.checksum(own) != native.checksum(first):
                    own.data.copy_(first)
                    ballot.flags = True
        return bool(ballot.flags)


@dataclass
class Ballot:
    flags: int = 0  # afterwards, the bits that any process has set
    terms: str = ""  # which must be the same everywhere


def _vote(session: native.Session, call: str, ballot: Ballot, has_failed: bool) -> None:
    if session.processes == 1:
        return
    own = [CALLS.index(call), has_failed, zlib.crc32(ballot.terms.encode()), ballot.flags]
    votes = session.all_gather(own)
    for rank, (other, failed, _, flags) in enumerate(votes):
        if other != own[0]:
            name = CALLS[other] if 0 <= other < len(CALLS) else "something else"
            raise Error(
                f"rank {session.first_rank} calls {call}() while rank {rank} calls {name}(); "
                "every process must make the trainer's calls in the same order"
            )
        if failed:
            raise Error(f"{call}() failed in the process of rank {rank}, which has the cause")
        ballot.flags |= flags
    for rank, (_, _, terms, _) in enumerate(votes):
        if terms != votes[0][2]:
            raise Error(
                f"the processes of ranks 0 and {rank} differ in their model's mode, attributes or "
                "structure, or in which optimizer state they have; change these in every process"
            )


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
