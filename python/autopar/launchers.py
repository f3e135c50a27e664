"""Opens and leaves sessions. The library knows mpirun and srun; torchrun's processes meet here."""

import atexit
import ctypes
import functools
import itertools
import os
import sys
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_double, c_int, c_int64, c_void_p
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from . import native
from .errors import Error
from .peers import OutOfStepError, meet

RANK_VARIABLES = ("AUTOPAR_RANK", "OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID")
DEFAULT_TIMEOUT = 600.0
FAILED = 6  # AP_FAILED


class _Transfer(ctypes.Structure):
    _fields_ = [("peer", c_int64), ("is_send", c_bool), ("data", c_void_p), ("bytes", c_int64)]


_Exchange = CFUNCTYPE(c_int, c_void_p, c_int64, POINTER(_Transfer), c_double, native.ERR)
_Share = CFUNCTYPE(c_int, c_void_p, c_void_p, c_int64, c_double, native.ERR)
_Abort = CFUNCTYPE(None, c_void_p, c_char_p)


class _Transport(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        *((name, c_int64) for name in ("rank", "world_size", "local_rank", "local_size")),
        ("context", c_void_p),
        ("exchange", _Exchange),
        ("share", _Share),
        ("abort", _Abort),
    ]


def launched_processes() -> int:
    """0 without a launcher."""
    sizes = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
    texts = (os.environ.get(name, "") for name in sizes)
    return max((int(x) for x in texts if x.isdecimal()), default=0)


def is_launched() -> bool:
    return launched_processes() > 1


def is_under_torchrun() -> bool:
    """Or under another launcher that sets torch.distributed's variables, and no others."""
    size = os.environ.get("WORLD_SIZE", "")
    if "RANK" not in os.environ or not size.isdecimal() or int(size) < 2:
        return False
    # A script under mpirun or srun may have copied their numbers there.
    is_known = any(map(os.environ.get, RANK_VARIABLES))
    is_known = is_known or os.environ.get("SLURM_STEP_NUM_TASKS") == size
    return "TORCHELASTIC_RUN_ID" in os.environ or not is_known


@functools.cache
def _store(timeout: timedelta) -> Any:
    if distributed.is_initialized():
        return distributed.distributed_c10d._get_default_store()
    return next(distributed.rendezvous("env://", timeout=timeout))[0]


_sessions_opened = itertools.count()


def _reporting(function: Callable[..., None]) -> Callable[..., int]:
    def call(context: Any, *arguments: Any) -> int:
        *given, seconds, err = arguments
        try:
            function(*given, timedelta(seconds=seconds))
        except Exception as error:
            err.contents.text = str(error).encode(errors="replace")[:1500]
            return FAILED
        return 0

    return call


class _Gloo:
    """A group of its own for each session, so that the script's own calls cannot get in its way."""

    def __init__(self, has_group: bool, timeout: timedelta) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = distributed.PrefixStore(
            f"autopar/{attempt}/{next(_sessions_opened)}", _store(timeout)
        )
        self._group: Any = None
        if has_group:
            self._group = distributed.ProcessGroupGloo(self._store, self.rank, self.size, timeout)

    def exchange(self, count: int, transfers: Any, timeout: timedelta) -> None:
        works = []
        try:
            for x in sorted(transfers[:count], key=lambda x: x.is_send):
                memory = torch.frombuffer(
                    (ctypes.c_char * x.bytes).from_address(x.data), dtype=torch.uint8
                )
                works.append(
                    (self._group.send if x.is_send else self._group.recv)([memory], x.peer, 0)
                )
            for work in works:
                work.wait(timeout)
        except RuntimeError as error:
            works.clear()
            self.abort()
            cause = (
                "timed out" if "Timed out" in str(error) else "another process has failed or ended"
            )
            raise Error(f"{cause} (gloo: {error})") from None

    def share(self, data: int, size: int, timeout: timedelta) -> None:
        if self.rank == 0:
            self._store.set("id", ctypes.string_at(data, size))
        else:
            self._store.wait(["id"], timeout)
            ctypes.memmove(data, bytes(self._store.get("id")).ljust(size), size)

    def abort(self, *reason: Any) -> None:
        """Closing the connections ends the others' waits."""
        self._group = None


def _transport(is_for_gpus: bool, timeout: float) -> _Transport:
    try:
        gloo = _Gloo(not is_for_gpus, timedelta(seconds=timeout or DEFAULT_TIMEOUT))
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    except (RuntimeError, ValueError) as error:
        raise Error(f"cannot reach the other processes of torchrun: {error}") from error
    functions = (
        _Exchange(_reporting(gloo.exchange)),
        _Share(_reporting(gloo.share)),
        _Abort(gloo.abort),
    )
    return _Transport(b"torchrun", gloo.rank, gloo.size, local_rank, local_size, None, *functions)


# The newest session of several processes. It stays open, even if its trainer is gone, until its
# process can tell the others that it has ended.
_newest: list[tuple[native.Session, int]] = []


def say_farewell(session: native.Session, call: str) -> bool:
    """Raises only if another process still has a batch. Returns whether all make this call."""
    try:
        meet(session, call)
    except OutOfStepError:
        raise
    except Error:
        return False
    return True


def _leave() -> None:
    for session, process in _newest:
        # After an exception, the other processes may be anywhere, and the launcher ends them.
        if process == os.getpid() and session.close.alive and not hasattr(sys, "last_value"):
            say_farewell(session, "exit")


def open_session(plan: native.Plan, seed: int, timeout: float) -> native.Session:
    _newest.clear()
    transport = _transport(plan.is_for_gpus, timeout) if is_under_torchrun() else None
    return native.Session(plan, seed, timeout, transport)


def say_farewell_at_exit(session: native.Session) -> None:
    _newest.append((session, os.getpid()))
    atexit.unregister(_leave)
    atexit.register(_leave)  # after the session's own, so that it runs first
