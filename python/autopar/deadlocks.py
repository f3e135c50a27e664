"""Ends the wait of a process for one that waits for it in turn, in `torch.distributed`.

That follows `if rank == 0: trainer.state_dict()` before a barrier. A thread of the first process
says in PyTorch's store where it waits, and one of the second answers for it, so the first raises.
"""

import itertools
import sys
import threading
import time
import weakref
from contextlib import suppress

from torch import distributed

from . import native
from .peers import BLOCKED, meet

POLL_SECONDS = 0.5
_serials = itertools.count()  # all processes open their sessions in one order


def _is_blocked() -> bool:
    file = distributed.distributed_c10d.__file__
    return any(x.f_code.co_filename == file for x in sys._current_frames().values())


def _look(session: native.Session, key: str) -> None:
    votes, is_voting = session.votes
    if not distributed.is_initialized() or not (is_voting or _is_blocked()):
        return
    store = distributed.distributed_c10d._get_default_store()
    entered = distributed.group.WORLD._get_sequence_number_for_group()  # its collectives so far
    if is_voting:
        store.set(key, f"{votes} {entered}")
    elif store.check([key]):
        their_vote, they_entered = map(int, store.get(key).split())
        if their_vote == votes + 1 and they_entered < entered and session.votes[0] == votes:
            meet(session, BLOCKED)


def _watch(reference: weakref.ref[native.Session], key: str) -> None:
    while (session := reference()) and session.close.alive:
        # An answer raises here too, and the script may destroy its group at any time.
        with suppress(RuntimeError, ValueError, AttributeError):
            _look(session, key)
        del session
        time.sleep(POLL_SECONDS)


def watch_for_deadlocks(session: native.Session) -> None:
    if session.processes > 1 and distributed.is_available():
        arguments = weakref.ref(session), f"autopar/waiting/{next(_serials)}"
        threading.Thread(target=_watch, args=arguments, name="autopar", daemon=True).start()
