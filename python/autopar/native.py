"""The public C API of libautopar and libautopar-runtime, through ctypes."""

import ctypes
import functools
import itertools
import json
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import POINTER, byref, c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import dlpack
from .errors import Error

MAX_DIMS = 12
ALL_RANKS = -1
OMP_PAUSE_SOFT = 1
DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)
INPUT, PARAM, STATE, RESULT, GRADIENT, SKIPPED, BUFFER = range(7)


class Message(ctypes.Structure):
    _fields_ = [("text", ctypes.c_char * 2048)]


class _OptionInfo(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("value_name", c_char_p), ("help", c_char_p)]


class _TensorInfo(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("role", c_int),
        ("is_batch", c_bool),
        ("dtype", c_int),
        ("rank", c_int),
        ("shape", c_int64 * MAX_DIMS),
        ("bytes", c_int64),
    ]


class _SessionConfig(ctypes.Structure):
    _fields_ = [("seed", c_int64), ("timeout_seconds", c_double), ("ignores_launcher", c_bool)]


ERR, OUT = POINTER(Message), POINTER(c_void_p)
# The result and the parameters of each function. Those that take an ERR give a status.
_SIGNATURES: dict[str, list[Any]] = {
    "ap_options_create": [c_int, ERR, OUT],
    "ap_options_destroy": [None, c_void_p],
    "ap_options_set": [c_int, c_void_p, c_char_p, c_char_p, ERR],
    "ap_option_info_at": [POINTER(_OptionInfo), c_int],
    "ap_compile": [c_int, c_char_p, c_size_t, c_char_p, c_void_p, ERR, OUT],
    "ap_plan_destroy": [None, c_void_p],
    "ap_plan_tensor": [c_bool, c_void_p, c_int64, POINTER(_TensorInfo)],
    "ap_plan_is_replicated": [c_bool, c_void_p, c_int64],
    "ap_plan_learning_rate": [c_double, c_void_p],
    "ap_plan_warning": [c_char_p, c_void_p, c_int64],
    "ap_plan_explain": [c_int, c_void_p, c_char_p, c_int64, ERR, OUT],
    "ap_plan_report": [c_int, c_void_p, c_int64, c_double, ERR, OUT],
    "ap_options_share_state": [c_int, c_void_p, c_void_p, ERR],
    "ap_session_open_on": [c_int, c_void_p, POINTER(_SessionConfig), c_void_p, ERR, OUT],
    "ap_session_data_rank": [c_int64, c_void_p],
    "ap_session_data_ranks": [c_int64, c_void_p],
    "ap_session_feed_rows": [c_int, c_void_p, c_int64, c_void_p, c_int64, ERR],
    "ap_session_fetch_rows": [c_int, c_void_p, c_int64, c_void_p, c_int64, ERR],
    "ap_session_feed_stored": [c_int, c_void_p, c_int64, c_char_p, c_char_p, c_void_p, ERR],
    "ap_session_gradient_norm": [c_double, c_void_p],
    "ap_session_close": [None, c_void_p],
    "ap_session_first_rank": [c_int64, c_void_p],
    "ap_session_warning": [c_char_p, c_void_p, c_int64],
    "ap_session_feed": [c_int, c_void_p, c_int64, c_void_p, c_int64, ERR],
    "ap_session_fetch_everywhere": [c_int, c_void_p, c_int64, c_void_p, c_int64, ERR],
    "ap_session_feed_dlpack": [c_int, c_void_p, c_int64, c_void_p, ERR],
    "ap_session_fetch_dlpack": [c_int, c_void_p, c_int64, c_void_p, ERR],
    "ap_session_fetch_slice": [c_int, c_void_p, c_int64, c_int64, c_int64, c_void_p, ERR],
    "ap_session_fetch_local": [c_int, c_void_p, c_int64, c_void_p, c_int64, ERR],
    "ap_session_use_plan": [c_int, c_void_p, c_void_p, ERR],
    "ap_session_drop_plan": [c_int, c_void_p, c_void_p, ERR],
    "ap_session_processes": [c_int64, c_void_p],
    "ap_session_all_gather": [c_int, c_void_p, c_void_p, c_int64, c_void_p, ERR],
    "ap_session_from_first": [c_int, c_void_p, c_void_p, c_int64, ERR],
    "ap_session_skipped": [c_bool, c_void_p],
    "ap_session_steps_done": [c_int64, c_void_p],
    "ap_session_set_steps_done": [c_int, c_void_p, c_int64, ERR],
    "ap_session_step": [c_int, c_void_p, c_double, ERR, POINTER(c_double)],
    "ap_session_report": [c_int, c_void_p, c_int64, c_double, ERR, OUT],
    "ap_session_save": [c_int, c_void_p, c_char_p, ERR],
    "ap_session_overwrite": [c_int, c_void_p, c_char_p, ERR],
    "ap_session_load": [c_int, c_void_p, c_char_p, ERR],
    "ap_session_set_note": [c_int, c_void_p, c_char_p, c_char_p, ERR],
    "ap_checksum": [c_int64, c_void_p, c_size_t],
    "free": [None, c_void_p],
}


def declare(signatures: Mapping[str, list[Any]]) -> None:
    """For the modules that wrap another header."""
    _SIGNATURES.update(signatures)


@functools.cache
def _library() -> ctypes.CDLL:
    """The compiler's library, through which the loader also finds the runtime's names."""
    folder = os.environ.get("AUTOPAR_LIBRARY_DIR") or Path(__file__).parent / "lib"
    try:
        return ctypes.CDLL(os.path.join(folder, "libautopar.so.0"))
    except OSError as error:
        raise Error(f"cannot load autopar's library: {error}") from error


@functools.cache
def _function(name: str) -> Any:
    function = _library()[name]
    function.restype, *parameters = _SIGNATURES[name]
    function.argtypes = parameters
    return function


def call(name: str, *arguments: Any) -> Any:
    """Leave out the ap_error, which becomes an exception."""
    function = _function(name)
    if ERR not in function.argtypes:
        return function(*arguments)
    message, place = Message(), function.argtypes.index(ERR)
    if function(*arguments[:place], byref(message), *arguments[place:]):
        raise Error(message.text.decode(errors="replace"))
    return None


@functools.cache
def _spinning_openmp() -> ctypes.CDLL | None:
    library = ctypes.CDLL(torch._C.__file__)  # a name is also looked up in its dependencies
    names = ("kmp_get_blocktime", "omp_pause_resource_all")
    return library if all(hasattr(library, x) for x in names) else None


def _rest_pytorchs_threads() -> None:
    """After an op, those of LLVM's and Intel's OpenMP spin for 200 ms, on the ranks' cores."""
    if library := _spinning_openmp():
        library.omp_pause_resource_all(OMP_PAUSE_SOFT)


def made_by(name: str, *arguments: Any) -> c_void_p:
    made = c_void_p()
    call(name, *arguments, byref(made))
    return made


def text_from(name: str, *arguments: Any) -> str:
    text = made_by(name, *arguments)
    try:
        return ctypes.string_at(text).decode(errors="replace")
    finally:
        call("free", text)


def to_bytes(text: str | os.PathLike[str]) -> bytes:
    data = os.fsencode(text)
    if b"\0" in data:
        raise ValueError(f"{text!r} holds a null character")
    return data


def option_names() -> list[str]:
    infos = itertools.takewhile(bool, (call("ap_option_info_at", i) for i in itertools.count()))
    return [info.contents.name.decode() for info in infos]


def dense(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def checksum(tensor: Tensor) -> str:
    """Of its type and its values. Checkpoints store these, so the form is fixed."""
    data = dense(tensor.detach().cpu())
    number = call("ap_checksum", data.data_ptr(), data.nbytes) % 2**64
    return f"{str(data.dtype).removeprefix('torch.')}{list(data.shape)}:{number:016x}"


@contextmanager
def options(settings: Iterable[tuple[str, str]]) -> Iterator[c_void_p]:
    made = made_by("ap_options_create")
    try:
        for option, value in settings:
            call("ap_options_set", made, to_bytes(option), to_bytes(value))
        yield made
    finally:
        call("ap_options_destroy", made)


def check_settings(settings: Iterable[tuple[str, str]]) -> None:
    with options(settings):
        pass


class Plan:
    def __init__(
        self,
        source: str,
        name: str,
        settings: Sequence[tuple[str, str]],
        sibling: "Plan | None" = None,
    ) -> None:
        """It holds its state where `sibling` does."""
        self.name, self.is_for_gpus = name, ("target", "cuda") in settings
        text = source.encode()
        with options(settings) as given:
            if sibling:
                call("ap_options_share_state", given, sibling.handle)
            self.handle: c_void_p = made_by("ap_compile", text, len(text), to_bytes(name), given)
        weakref.finalize(self, call, "ap_plan_destroy", self.handle)

        self.tensors: dict[tuple[int, str], tuple[int, _TensorInfo]] = {}  # by role and name
        while call("ap_plan_tensor", self.handle, len(self.tensors), info := _TensorInfo()):
            self.tensors[info.role, info.name.decode()] = len(self.tensors), info

    @property
    def learning_rate(self) -> float:
        return float(call("ap_plan_learning_rate", self.handle))

    def warnings(self) -> list[str]:
        texts = (call("ap_plan_warning", self.handle, i) for i in itertools.count())
        return [text.decode(errors="replace") for text in itertools.takewhile(bool, texts)]

    def explain(self, rank: int) -> str:
        return text_from("ap_plan_explain", self.handle, to_bytes(self.name), rank)

    def report(self, rank: int, compile_seconds: float) -> dict[str, Any]:
        return dict(json.loads(text_from("ap_plan_report", self.handle, rank, compile_seconds)))


def _close(session: c_void_p, borrowed: list[Any], process: int) -> None:
    """Holds on to the plans and the transport, which must outlive their session. A fork has none of
    its threads."""
    if os.getpid() == process:
        call("ap_session_close", session)
        borrowed.clear()


class Turns:
    """Threads take turns. A forked child gets none: a thread that it lacks may hold the lock."""

    def __init__(self) -> None:
        self._lock, self._process = threading.RLock(), os.getpid()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    def __enter__(self) -> None:
        if self.is_forked:
            raise Error(
                "a forked process has no ranks. Use the trainer in the process that made it; "
                "trainer.gather() before the fork gives the child the trained model"
            )
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


class Session:
    def __init__(
        self, plan: Plan, seed: int, timeout: float, transport: ctypes.Structure | None = None
    ) -> None:
        self.plan, self._warnings_taken = plan, 0
        self.votes = 0, False  # how many this process has begun, and whether it waits in the last
        self._plans: list[Any] = [plan, transport]
        table = byref(transport) if transport else None
        _rest_pytorchs_threads()
        self._open = made_by(
            "ap_session_open_on", plan.handle, _SessionConfig(seed, timeout), table
        )
        self.close = weakref.finalize(self, _close, self._open, self._plans, os.getpid())
        self.data_rank = int(call("ap_session_data_rank", self._open))
        self.data_ranks = int(call("ap_session_data_ranks", self._open))
        self.first_rank = int(call("ap_session_first_rank", self._open))
        self.processes = int(call("ap_session_processes", self._open))

    @property
    def handle(self) -> c_void_p:
        if not self.close.alive:
            raise Error("the trainer is closed")
        return self._open

    def use(self, plan: Plan) -> None:
        _rest_pytorchs_threads()
        call("ap_session_use_plan", self.handle, plan.handle)
        self.plan = plan
        if plan not in self._plans:
            self._plans.append(plan)

    def drop(self, plan: Plan) -> None:
        if plan in self._plans:
            call("ap_session_drop_plan", self.handle, plan.handle)
            self._plans.remove(plan)

    def all_gather(self, own: Sequence[int]) -> list[list[int]]:
        """Each process's numbers."""
        count = len(own)
        given, got = (c_int64 * count)(*own), (c_int64 * (count * self.processes))()
        call("ap_session_all_gather", self.handle, given, count, got)
        return [got[rank * count : (rank + 1) * count] for rank in range(self.processes)]

    def from_first(self, tensor: Tensor) -> Tensor:
        """Rank 0's tensor, which has the same shape and dtype."""
        data = dense(tensor.detach().to("cpu", copy=True))
        call("ap_session_from_first", self.handle, data.data_ptr(), data.nbytes)
        return data

    def new_warnings(self) -> list[str]:
        texts = []
        while text := call("ap_session_warning", self.handle, self._warnings_taken):
            texts.append(text.decode(errors="replace"))
            self._warnings_taken += 1
        return texts

    def needs_others(self, role: int, name: str) -> bool:
        """Whether some process cannot fetch it alone."""
        index = self.plan.tensors[role, name][0]
        return self.processes > 1 and not call("ap_plan_is_replicated", self.plan.handle, index)

    def stays_on(self, device: torch.device | str) -> bool:
        """Under a launcher a fetch passes through the host, so that every process gets it."""
        is_gpu = torch.device(device).type == "cuda"
        return is_gpu and self.plan.is_for_gpus and self.processes == 1

    def feed(self, role: int, name: str, tensor: Tensor) -> None:
        index, info = self.plan.tensors[role, name]
        stays = tensor.is_cuda and self.plan.is_for_gpus
        data = dense(tensor.detach().to(tensor.device if stays else "cpu", DTYPES[info.dtype]))
        if not stays:
            call("ap_session_feed", self.handle, index, data.data_ptr(), data.nbytes)
            return
        with dlpack.lent(data) as buffer:
            call("ap_session_feed_dlpack", self.handle, index, buffer)

    def feed_rows(self, name: str, rows: Tensor) -> None:
        index, info = self.plan.tensors[INPUT, name]
        data = dense(rows.detach().to("cpu", DTYPES[info.dtype]))
        call("ap_session_feed_rows", self.handle, index, data.data_ptr(), len(data))

    def feed_stored(self, role: Any, name: str, path: Path, key: str, start: Sequence[int]) -> None:
        index, place = self.plan.tensors[role, name][0], (c_int64 * len(start))(*start)
        call("ap_session_feed_stored", self.handle, index, to_bytes(path), to_bytes(key), place)

    def fetch_rows(self, name: str, count: int) -> Tensor:
        index, info = self.plan.tensors[RESULT, name]
        shape = count, *info.shape[1 : info.rank]
        rows = torch.empty(shape, dtype=DTYPES[info.dtype], device="cpu")
        call("ap_session_fetch_rows", self.handle, index, rows.data_ptr(), count)
        return rows

    def fetch_slice(self, role: int, name: str, first: int, count: int) -> Tensor:
        """Only rank 0 gets the rows. The other processes get none."""
        index, info = self.plan.tensors[role, name]
        shape = 0 if self.first_rank else count, *info.shape[1 : info.rank]
        rows = torch.empty(shape, dtype=DTYPES[info.dtype], device="cpu")
        call("ap_session_fetch_slice", self.handle, index, first, count, rows.data_ptr())
        return rows

    def fetch(
        self, role: int, name: str, device: torch.device | str = "cpu", alone: bool = False
    ) -> Tensor:
        """A process that fetches alone is refused unless its rank has the whole tensor."""
        index, info = self.plan.tensors[role, name]
        stays = self.stays_on(device)
        shape, dtype = info.shape[: info.rank], DTYPES[info.dtype]
        tensor = torch.empty(shape, dtype=dtype, device=device if stays else "cpu")
        if stays:
            with dlpack.lent(tensor) as buffer:
                call("ap_session_fetch_dlpack", self.handle, index, buffer)
            return tensor
        function = "ap_session_fetch_local" if alone else "ap_session_fetch_everywhere"
        call(function, self.handle, index, tensor.data_ptr(), tensor.nbytes)
        return tensor.to(device)

    def step(self, learning_rate: float) -> float:
        loss = c_double()
        _rest_pytorchs_threads()
        call("ap_session_step", self.handle, learning_rate, byref(loss))
        return loss.value

    @property
    def gradient_norm(self) -> float:
        return float(call("ap_session_gradient_norm", self.handle))

    @property
    def skipped(self) -> bool:
        return bool(call("ap_session_skipped", self.handle))

    @property
    def steps_done(self) -> int:
        return int(call("ap_session_steps_done", self.handle))

    @steps_done.setter
    def steps_done(self, steps: int) -> None:
        call("ap_session_set_steps_done", self.handle, steps)

    def report(self, rank: int, compile_seconds: float) -> dict[str, Any]:
        text = text_from("ap_session_report", self.handle, rank, compile_seconds)
        return dict(json.loads(text))

    def save(self, path: str | os.PathLike[str], overwrite: bool) -> None:
        function = "ap_session_overwrite" if overwrite else "ap_session_save"
        call(function, self.handle, to_bytes(path))

    def load(self, path: str | os.PathLike[str]) -> None:
        call("ap_session_load", self.handle, to_bytes(path))

    def set_note(self, name: str, text: str | None) -> None:
        value = None if text is None else to_bytes(text)
        call("ap_session_set_note", self.handle, to_bytes(name), value)
