"""A model, compiled for a mesh, with its weights on the ranks.

A step does what the plain PyTorch loop would do with the live model and optimizer, or raises.
"""

import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from . import native
from .batches import Batch
from .checkpoints import Checkpoints, Scheduler
from .compiling import Step
from .errors import Error
from .importer import identity_of, tensors_of
from .launchers import say_farewell
from .layouts import TENSOR_AXIS, Layout
from .library import Library, request_for
from .lobby import common_example, open_lobby, take_first_buffers
from .optimizers import Update
from .peers import meet, together
from .pretrained import Filling, save_pretrained
from .ranks import Fit, Ranks
from .recipe import AnyOptimizer, Recipe
from .running import BATCHES_DIFFER, Runner
from .stale import Stale

CLOSED = "the trainer is closed"


class Trainer:
    """Made by `parallelize`. Under a launcher, every process makes the same calls in order."""

    def __init__(
        self,
        recipe: Recipe,
        weights: str | os.PathLike[str] | None,
        seed: int,
        timeout: float,
    ) -> None:
        self._recipe, self._optimizer, self._turns = recipe, recipe.optimizer, native.Turns()
        self._local_batches, self._seed, self._timeout = recipe.local_batches, seed, timeout
        self._example = Batch(recipe.example, recipe.example, recipe.pad)
        self._checkpoints = Checkpoints(recipe)
        self._saved_steps, self._stale = 0, Stale()
        self._open_ranks: Ranks | None = None
        self._is_closed = False
        self.outputs: dict[str, Any] = {}
        """The fields that `outputs=` names, of the last step's output."""
        self.grad_norm = math.nan
        """The global norm of the last step's gradients, before clipping."""
        # A model on the meta device may be there only for explain() or report().
        if weights is None and self._is_on_meta():
            self._last_step = self._compile_example()[1]
        else:
            self._start(weights)

    def _is_on_meta(self) -> bool:
        return any(x.is_meta for x in tensors_of(self._recipe.model).values())

    def _compile_example(self) -> tuple[Library, Step, Batch]:
        recipe, library = self._recipe, Library(self._recipe)
        batch = self._example
        if self._optimizer:
            self._optimizer.read(recipe.model)
        updates: Mapping[str, Update] = self._optimizer.rehearse() if self._optimizer else {}
        request = request_for(recipe, batch, recipe.wanted)
        trace = library.trace(request, batch, set(), set(), is_checked=not recipe.is_lazy)
        return library, library.compile(trace, request, updates, None), batch

    def _start(self, weights: str | os.PathLike[str] | None) -> None:
        recipe = self._recipe
        if weights is None and not self._is_on_meta():
            ranks = self._open()
        else:
            filling = Filling(recipe.model, weights)
            recipe.is_lazy = self._is_on_meta()
            with filling.off_meta(self._optimizer.torch if self._optimizer else []):
                ranks = self._open()
                filling.feed(ranks.session, ranks.mirror, ranks.step.held)
        ranks.follow("parallelize", Fit.STEP)
        self._open_ranks, self._runner = ranks, Runner(recipe, ranks, self._example, self._stale)

    def _open(self) -> Ranks:
        recipe, arguments = self._recipe, (self._turns, self._seed, self._timeout)
        if self._local_batches:
            self._example = common_example(recipe, self._timeout)
        library, step, batch = self._compile_example()
        try:
            return Ranks(recipe, library, step, batch, *arguments)
        except Error as error:
            if "has a different plan" not in str(error):
                raise
            with closing(open_lobby(recipe, self._timeout)) as session:
                with together(session, "parallelize") as ballot:
                    ballot.terms = f"{recipe.example.form}{recipe.example.shapes}"
                    ballot.difference = BATCHES_DIFFER
                if not take_first_buffers(recipe.model, session):
                    raise
        return Ranks(recipe, *self._compile_example(), *arguments)

    @property
    def _ranks(self) -> Ranks:
        if self._open_ranks is None and not self._is_closed:
            self._start(None)
        if self._open_ranks is None:
            raise Error(CLOSED)
        return self._open_ranks

    @property
    def _step(self) -> Step:
        return self._open_ranks.step if self._open_ranks else self._last_step

    @property
    def rank(self) -> int:
        """The rank of this process under a launcher, and otherwise 0."""
        return self._ranks.session.first_rank

    @property
    def data_rank(self) -> int:
        """Which rows this process gives under `local_batches`. Those with one give the same."""
        return self._ranks.session.data_rank if self._local_batches else 0

    @property
    def data_ranks(self) -> int:
        """How many different ones there are."""
        return self._ranks.session.data_ranks if self._local_batches else 1

    @property
    def steps(self) -> int:
        """The steps done, skipped and loaded ones included."""
        with self._turns:
            return self._ranks.session.steps_done

    @contextmanager
    def _following(self) -> Iterator[Ranks]:
        """Around a call that compares the model with its trace."""
        with self._turns, self._stale.lifted():
            yield self._ranks

    def step(self, /, **batch: Any) -> float:
        """Trains on a batch of any size and length, and gives its loss before the update."""
        return self._train(batch)

    def _train(self, keywords: Mapping[str, Any]) -> float:
        with self._following():
            loss, self.grad_norm, self.outputs, notes = self._runner.train(keywords)
        for note in notes:
            warnings.warn(note, RuntimeWarning, stacklevel=3)
        return loss

    def evaluate(self, /, **batch: Any) -> Any:
        """The model's own output in eval mode. Nothing is trained, and the batch may lack labels.
        Its tensors are whole, or have this process's rows under `local_batches`."""
        return self._evaluate(batch)

    def _evaluate(self, keywords: Mapping[str, Any], fields: tuple[str, ...] = ()) -> Any:
        with self._following():
            return self._runner.evaluate(keywords, fields)

    def _meet(self, call: str) -> Ranks:
        meet(self._ranks.session, call)
        return self._ranks

    def _gather(self, call: str, only_model: bool = False) -> None:
        mirror = self._ranks.mirror
        if mirror.needs_others(only_model):
            self._meet(call)
        mirror.gather(only_model)

    def gather(self) -> None:
        """Brings all trained values into the model and the optimizer now, rather than on their use.
        Under a launcher, any process can then read them alone until the next step."""
        with self._turns:
            self._gather("gather")

    def state_dict(self, device: torch.device | str = "cpu") -> dict[str, Tensor]:
        """A copy of the model's `state_dict()`, which later steps leave alone."""
        with self._turns:
            if not self._is_closed:
                self._gather("state_dict", only_model=True)
            state: dict[str, Tensor] = self._recipe.model.state_dict()
            copies: dict[Any, Tensor] = {}  # tied weights stay one tensor
            for name, x in state.items():
                if isinstance(x, Tensor):
                    key = identity_of(x) if x.layout is torch.strided else name
                    if key not in copies:
                        copies[key] = x.to(device, copy=True)
                    state[name] = copies[key]
            return state

    def gradients(self, device: torch.device | str = "cpu") -> dict[str, Tensor]:
        """Those of the last step, before clipping, for each parameter that has one."""
        with self._turns:
            session = self._meet("gradients").session
            return {
                name: held.gradient.fetch(session, device).to(held.dtype)
                for name, held in self._step.held.items()
                if held.has_gradient
            }

    def explain(self, rank: int | None = None) -> str:
        """What a step does and costs: the text of `autopar explain`."""
        return self._step.plan.explain(native.ALL_RANKS if rank is None else rank)

    @property
    def ranking(self) -> str | None:
        """After a search, the text of `autopar search`. The trainer runs its first row."""
        return self._recipe.choice.ranking if self._recipe.choice else None

    def report(self, rank: int | None = None) -> dict[str, Any]:
        """What `autopar run --report` writes. Before the first step its figures are predicted."""
        which = native.ALL_RANKS if rank is None else rank
        with self._turns:
            ranks, step = self._open_ranks, self._step
            report = ranks.session.report(which, step.compile_seconds) if ranks else {}
            if not report.get("steps"):
                report = step.plan.report(which, step.compile_seconds) | {"steps": []}
            if ranks and ranks.earlier_steps:
                report["steps"] = ranks.earlier_steps + report["steps"]
                report.pop("steps_before", None)
                if before := self.steps - len(report["steps"]):
                    report["steps_before"] = before
        wholes = {part: name for name, held in step.held.items() for part, _ in held.slot.parts}
        for figures in report["ranks"]:
            figures["params"] = list(dict.fromkeys(wholes[name] for name in figures["params"]))
        return report

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        scheduler: Scheduler | None = None,
        overwrite: bool = False,
    ) -> None:
        """Writes a checkpoint folder, which a trainer with any other strategy can load.

        A checkpoint that this trainer neither wrote nor loaded is replaced only with `overwrite`.
        """
        with self._following() as ranks:
            self._checkpoints.save(ranks, path, scheduler, overwrite)
            self._saved_steps = self.steps

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes what `from_pretrained` reads, a slice at a time. Of a peft model, its adapter."""
        with self._following() as ranks:
            meet(ranks.session, "save_pretrained")
            ranks.follow("save_pretrained", Fit.SAVE)
            tensors = tensors_of(self._recipe.model)
            keys = {
                id(tensors[x]): name for name, held in ranks.step.held.items() for x in held.names
            }

            def read(x: Tensor) -> Iterator[Tensor]:
                key = keys.get(id(x))
                return ranks.mirror.read_slices(key) if key else iter([x.detach()])

            save_pretrained(self._recipe.model, ranks.session, folder, read)
            self._saved_steps = self.steps

    def load(self, path: str | os.PathLike[str], *, scheduler: Scheduler | None = None) -> None:
        """Goes on from a checkpoint, with its optimizer's settings. A refusal changes nothing."""
        with self._following() as ranks:
            self._checkpoints.load(ranks, path, scheduler)
            self._saved_steps = self.steps

    def close(self) -> None:
        """Brings the trained values into the model and the optimizer, and frees the ranks.

        Under a launcher, a model from the meta device stays empty if its last step has been saved.
        """
        self._close(gathers=True)

    def _close(self, gathers: bool) -> None:
        if self._turns.is_forked:
            return
        with self._turns:
            self._is_closed = True
            if (ranks := self._open_ranks) is None:
                return
            session = ranks.session
            is_saved = self._saved_steps == session.steps_done
            stays_empty = self._recipe.is_lazy and session.processes > 1 and is_saved
            try:
                if gathers and ranks.says_farewell:
                    gathers = say_farewell(session, "close")
                if gathers and not stays_empty:
                    with suppress(Error):  # reading a tensor that could not be fetched raises
                        ranks.mirror.gather()
            finally:
                ranks.mirror.release(fetches=not stays_empty)
                session.close()
                self._last_step, self._open_ranks = ranks.step, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        # After an exception, the other processes may be anywhere.
        self._close(gathers=kind is None)


def parallelize(
    model: nn.Module,
    example: Mapping[str, Any],
    *,
    optimizer: AnyOptimizer = None,
    mesh: Mapping[str, int] | str | None = None,
    shard: Mapping[str, Layout] | str | None = None,
    ranks: int | None = None,
    memory: int | str | None = None,
    tp_axis: str = TENSOR_AXIS,
    weights: str | os.PathLike[str] | None = None,
    outputs: Sequence[str] = (),
    local_batches: bool = False,
    pad: Mapping[str, float] | None = None,
    seed: int = 0,
    timeout: float | None = None,
    **strategy: Any,
) -> Trainer:
    """Compiles the model's training step for a mesh, and copies its weights to the ranks.

    The model's output, or the output's `.loss`, is the loss. The model and the optimizer stay live:
    changes to them reach the next step, and reading them gives the trained values.

    Args:
        example: keyword arguments of the model, like those of a step.
        optimizer: any of PyTorch's or your own, or a list of them; or a value of `--optimizer`,
            with `lr` and the like as keywords; or None to only compute the loss.
        mesh: the size of each axis, such as `{"dp": 2, "tp": 2}`; or "auto", to search for it and
            for all else that is not given.
        shard: layouts by glob, such as `{"*q_proj.weight": ("tp", None)}`, or a `tp_plan`; or
            "auto", to search for all but the mesh.
        ranks: for a search; by default the mesh's, or the launcher's.
        memory: for a search, what a rank has, such as "70GB"; by default the cluster's.
        tp_axis: the axis that a `tp_plan` splits over.
        weights: a folder or a name on the Hugging Face hub, which fills a model on the meta device.
        outputs: the fields of the model's output that each step keeps in `Trainer.outputs`.
        local_batches: under a launcher, each process gives only its own rows.
        pad: for each input, a value with which it may be lengthened without changing the loss.
        seed: of dropout.
        timeout: the most seconds that a rank waits for another.
        strategy: any strategy flag of the `autopar` command, such as `zero=3` or `amp="bf16"`.
    """
    recipe = Recipe(
        model,
        example,
        optimizer,
        mesh,
        shard,
        tp_axis,
        outputs,
        local_batches,
        pad,
        ranks,
        memory,
        strategy,
    )
    return Trainer(recipe, weights, seed, timeout or 0)
