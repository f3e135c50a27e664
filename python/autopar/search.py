"""`mesh="auto"` and `shard="auto"`: the library's search, and its answer as settings."""

import json
from collections.abc import Collection, Sequence
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass

from . import native
from .launchers import launched_processes
from .native import ERR, OUT

AUTO = "auto"

native.declare(
    {
        "ap_search_strategies": [
            *(c_int, c_char_p, c_size_t, c_char_p, c_void_p, c_int64, c_int64, ERR, OUT)
        ],
        "ap_search_destroy": [None, c_void_p],
        "ap_search_report": [c_int, c_void_p, ERR, OUT],
        "ap_search_explain": [c_int, c_void_p, ERR, OUT],
        "ap_parse_bytes": [c_bool, c_char_p, POINTER(c_int64)],
        "fnmatch": [c_int, c_char_p, c_char_p, c_int],
    }
)


@dataclass(frozen=True)
class Choice:
    """What the best strategy adds to the settings that were given."""

    settings: list[tuple[str, str]]
    layouts: dict[str, str]  # by argument
    ranking: str


def _bytes_of(memory: int | str | None) -> int:
    amount = c_int64()
    text = f"{memory}B" if isinstance(memory, int | float) else str(memory)
    if memory is not None and not native.call("ap_parse_bytes", text.encode(), byref(amount)):
        raise ValueError(f"memory must be a number of bytes, or as in '70GB', not {memory!r}")
    return amount.value


class Search:
    def __init__(self, has_mesh: bool, ranks: int | None, memory: int | str | None) -> None:
        if ranks is not None and (not isinstance(ranks, int) or not 0 < ranks < 2**63):
            raise ValueError(f"ranks must be a whole number, 1 or more, not {ranks!r}")
        self._ranks, self._memory = ranks or launched_processes(), _bytes_of(memory)
        if not self._ranks and not has_mesh:
            raise TypeError("without a launcher, mesh='auto' needs a number of ranks: ranks=8")

    def run(
        self, source: str, name: str, given: Sequence[tuple[str, str]], arguments: Collection[str]
    ) -> Choice:
        text = source.encode()
        with native.options(given) as options:
            found = native.made_by(
                "ap_search_strategies",
                *(text, len(text), native.to_bytes(name), options, self._ranks, self._memory),
            )
        try:
            report = json.loads(native.text_from("ap_search_report", found))
            ranking = native.text_from("ap_search_explain", found)
        finally:
            native.call("ap_search_destroy", found)
        settings, fixed = [], dict(given)
        layouts: dict[str, str] = {}
        for word in report["candidates"][0]["strategy"]:
            option, _, value = word.removeprefix("--").partition("=")
            if option == "shard":
                # The library's globs have escapes that Python's lack.
                glob, _, dims = value.rpartition("=")
                layouts |= {
                    x: dims
                    for x in arguments
                    if native.call("fnmatch", glob.encode(), x.encode(), 0) == 0
                }
            elif option not in fixed:
                settings.append((option, value or "true"))
        return Choice(settings, layouts, ranking)
