"""A model, compiled for a mesh, with its weights on the ranks.

A step does what the plain PyTorch loop would do with the live model and optimizer, or raises.
"""

import gc
import os
import warnings
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import native
from .checkpoints import Checkpoints, Scheduler
from .compiling import Recipe, Step, tensors_of
from .errors import Error
from .importer import identity_of
from .layouts import TENSOR_AXIS, Layout
from .optimizers import GROUP_TABLE
from .peers import meet, refuse_torchrun, take_first_buffers
from .ranks import Fit, Ranks

# Aliases that last this long, and are this large, get a warning.
ALIASED_STEPS, ALIASED_BYTES = 10, 1 << 20
MAX_NAMED = 3
CLOSED = "the trainer is closed"


class Trainer:
    """Made by `parallelize`. Under a launcher, every process makes the same calls in order."""

    def __init__(self, recipe: Recipe, seed: int, timeout: float) -> None:
        self._recipe, self._optimizer, self._turns = recipe, recipe.optimizer, native.Turns()
        self._checkpoints = Checkpoints(recipe)
        self._aliased_steps = 0
        self._named_unrun: set[str] = set()
        self._open_ranks: Ranks | None = None
        self._why_closed = "the model is on the meta device, so only explain() and report() work"
        is_meta = any(x.is_meta for x in tensors_of(recipe.model).values())
        if not is_meta:
            refuse_torchrun()
        if self._optimizer:
            self._optimizer.read(recipe.model)
        self._last_step = Step(recipe, set())
        if not is_meta:
            self._open_ranks = self._open(seed, timeout)
            self._open_ranks.follow("parallelize", Fit.STEP)

    def _open(self, seed: int, timeout: float) -> Ranks:
        recipe, step = self._recipe, self._last_step
        try:
            return Ranks(recipe, step, self._turns, seed, timeout)
        except Error as error:
            if "has a different plan" not in str(error):
                raise
            ranks = len(step.plan.report(native.ALL_RANKS, 0)["ranks"])
            target = recipe.setting("target") or "cpu"
            if not take_first_buffers(recipe.model, ranks, target, timeout):
                raise
        return Ranks(recipe, Step(recipe, set()), self._turns, seed, timeout)

    @property
    def _ranks(self) -> Ranks:
        if self._open_ranks is None:
            raise Error(self._why_closed)
        return self._open_ranks

    @property
    def _step(self) -> Step:
        return self._open_ranks.step if self._open_ranks else self._last_step

    @property
    def rank(self) -> int:
        """The rank of this process under mpirun or srun, and otherwise 0."""
        return self._ranks.session.first_rank

    @property
    def steps(self) -> int:
        """The steps done, skipped and loaded ones included."""
        with self._turns:
            return self._ranks.session.steps_done

    def step(self, /, **batch: Any) -> float:
        """Trains on a whole batch like the example, and gives its loss before the update."""
        with self._turns:
            ranks, optimizer = self._ranks, self._optimizer
            aliased = ranks.follow("step", Fit.STEP, lambda: self._feed(batch))
            session = ranks.session
            rate = optimizer.learning_rate if optimizer else ranks.step.plan.learning_rate
            before = session.steps_done
            with ranks.mirror.changing(aliased):
                try:
                    loss = session.step(rate)
                finally:  # Ctrl-C is raised only when the step has ended
                    if optimizer and session.steps_done > before:
                        optimizer.count_step(session.skipped)
                        for new in () if session.skipped else optimizer.new_states():
                            ranks.mirror.add(*new, is_behind=True)
            if ranks.step.side_effects.writes:
                ranks.step.side_effects.write(ranks.step.inputs.match(batch))
            notes = session.new_warnings() + self._alias_notes(aliased) + self._unrun_notes()
            if session.skipped:
                notes.append(
                    f"step {session.steps_done} changed nothing, because its gradients are not "
                    f"finite; its loss is {loss:.6g}"
                )
        for note in notes:
            warnings.warn(note, RuntimeWarning, stacklevel=2)
        return loss

    def _check_context(self) -> None:
        if self._recipe.trains and not torch.is_grad_enabled():
            raise Error(
                "step() trains, so it cannot run under no_grad or inference_mode. For a loss with "
                "no update, call the model, or a trainer that has no optimizer"
            )
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            dtype = torch.get_autocast_dtype(device)
            if dtype is not torch.bfloat16 or not self._recipe.setting("amp"):
                raise Error(
                    f"step() is called under an autocast to {dtype}, but it is compiled. Leave the "
                    "autocast out; parallelize() takes amp='bf16'"
                )

    def _feed(self, batch: Mapping[str, Any]) -> None:
        self._check_context()
        ranks, step = self._ranks, self._step
        tensors = step.inputs.match(batch)
        for name in step.differentiated if self._recipe.trains else ():
            if tensors[name].requires_grad:
                raise Error(
                    f"'{name}' requires a gradient, but a step gives none to its batch. Detach it, "
                    "or make what computes it a part of the model"
                )
        for limit in step.limits:
            limit.check(tensors, self._recipe.model)
        step.side_effects.check(tensors)
        if self._optimizer and (native.INPUT, GROUP_TABLE) in step.plan.tensors:
            tensors[GROUP_TABLE] = self._optimizer.table(ranks.leaders)
        for name, tensor in tensors.items():
            ranks.session.feed(native.INPUT, name, tensor)

    def _alias_notes(self, aliased: list[str]) -> list[str]:
        size = sum(self._ranks.mirror[key].tensor.nbytes for key in aliased)
        self._aliased_steps = self._aliased_steps + 1 if size >= ALIASED_BYTES else 0
        if self._aliased_steps == ALIASED_STEPS // 2:
            gc.collect()  # the aliases may be garbage
        if self._aliased_steps != ALIASED_STEPS:
            return []
        return [
            f"other tensors share the memory of '{aliased[0]}' and {len(aliased) - 1} more, so "
            f"each step must copy or compare {size / 1e6:.0f} MB. Delete or clone what you keep "
            "from model.state_dict(), .data or .detach()"
        ]

    def _unrun_notes(self) -> list[str]:
        if not (new := [x for x in self._step.unrun if x not in self._named_unrun]):
            return []
        self._named_unrun.update(new)
        more = f" and {len(new) - MAX_NAMED} more" if len(new) > MAX_NAMED else ""
        return [
            f"a step runs no Python, so it leaves out {', '.join(new[:MAX_NAMED])}{more}. The "
            "training is the same. To log a value, write it to a buffer, or call the model"
        ]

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
            if self._why_closed != CLOSED:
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
        with self._turns:
            self._checkpoints.save(self._ranks, path, scheduler, overwrite)

    def load(self, path: str | os.PathLike[str], *, scheduler: Scheduler | None = None) -> None:
        """Goes on from a checkpoint, with its optimizer's settings. A refusal changes nothing."""
        with self._turns:
            self._checkpoints.load(self._ranks, path, scheduler)

    def close(self) -> None:
        """Brings the trained values into the model and the optimizer, and frees the ranks."""
        self._close(gathers=True)

    def _close(self, gathers: bool) -> None:
        if self._turns.is_forked:
            return
        with self._turns:
            if (ranks := self._open_ranks) is None:
                return
            try:
                if gathers:
                    self._gather("close")
            except Error:
                pass  # reading a tensor that could not be fetched raises instead
            ranks.mirror.release()
            ranks.session.close()
            self._last_step = ranks.step
            self._open_ranks, self._why_closed = None, CLOSED

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        # After an exception, the other processes may be anywhere.
        self._close(gathers=kind is None)


def parallelize(
    model: nn.Module,
    example: Mapping[str, Any],
    *,
    optimizer: torch.optim.Optimizer | str | None = None,
    mesh: Mapping[str, int] | None = None,
    shard: Mapping[str, Layout] | None = None,
    tp_axis: str = TENSOR_AXIS,
    seed: int = 0,
    timeout: float | None = None,
    **strategy: Any,
) -> Trainer:
    """Compiles the model's training step for a mesh, and copies its weights to the ranks.

    The model's output, or the output's `.loss`, is the loss. The model and the optimizer stay live:
    changes to them reach the next step, and reading them gives the trained values.

    Args:
        example: keyword arguments of the model, which fix the shapes.
        optimizer: torch's AdamW, Adam or SGD; or a value of `--optimizer`, with `lr` and the like
            as keywords; or None to only compute the loss.
        mesh: the size of each axis, such as `{"dp": 2, "tp": 2}`.
        shard: layouts by glob, such as `{"*q_proj.weight": ("tp", None)}`, or a `tp_plan`.
        tp_axis: the axis that a `tp_plan` splits over.
        seed: of dropout.
        timeout: the most seconds that a rank waits for another.
        strategy: any strategy flag of the `autopar` command, such as `zero=3` or `amp="bf16"`.
    """
    recipe = Recipe(model, example, optimizer, mesh, shard, tp_axis, strategy)
    return Trainer(recipe, seed, timeout or 0)
