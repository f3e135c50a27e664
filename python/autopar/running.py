"""Takes a batch through the ranks: checks it, feeds it, runs its plan, and fetches the results."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from . import native
from .batches import Batch, like_example
from .compiling import Step
from .errors import Error
from .importer import Wanted
from .library import request_for
from .optimizers import GROUP_TABLE
from .peers import together
from .ranks import Fit, Ranks
from .recipe import Recipe
from .stale import Stale

# Aliases that last this long, and are this large, get a warning.
ALIASED_STEPS, ALIASED_BYTES = 10, 1 << 20
BATCHES_DIFFER = (
    "the names, types or shapes of their batches. Each must give the same whole batch, unless "
    "parallelize() has local_batches=True"
)


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {x: x.training for x in model.modules()}
    model.eval()
    try:
        yield
    finally:
        model.train(modes[model])
        for module, mode in modes.items():
            module.training = mode


class Outcome(NamedTuple):
    loss: float
    gradient_norm: float
    outputs: dict[str, Any]
    warnings: list[str]


class Runner:
    def __init__(self, recipe: Recipe, ranks: Ranks, example: Batch, stale: Stale) -> None:
        self._recipe, self._ranks, self._example, self._stale = recipe, ranks, example, stale
        self._aliased_steps = 0

    def _batch_of(self, call: str, keywords: Mapping[str, Any]) -> Batch:
        recipe, session = self._recipe, self._ranks.session
        with together(session, call) as ballot:
            self._check_context(call)
            batch = Batch(
                like_example(keywords, recipe.keywords), self._example.outline, recipe.pad
            )
            ballot.terms = batch.given.form + ("" if recipe.local_batches else str(batch.shapes))
            ballot.difference = (
                "the names or types of their inputs" if recipe.local_batches else BATCHES_DIFFER
            )
        if recipe.local_batches and session.processes > 1:
            batch.join(session)
        if any(not batch.shapes[name][0] for name in batch.outline.batched):
            raise Error("the batch has no rows")
        return batch

    def _prepare(self, batch: Batch) -> list[str]:
        ranks = self._ranks
        ranks.asked = request_for(self._recipe, batch, self._recipe.wanted), batch
        return ranks.follow("step", Fit.STEP, lambda: self._check(ranks.step, batch))

    def train(self, keywords: Mapping[str, Any]) -> Outcome:
        ranks, optimizer = self._ranks, self._recipe.optimizer
        exact = self._batch_of("step", keywords)
        # An output would have to be cut back, and its dims do not say which is the length.
        batch = exact.rounded() if self._recipe.pad and not self._recipe.outputs else exact
        try:
            aliased = self._prepare(batch)
        except Error:
            if not batch.is_rounded:
                raise
            aliased = self._prepare(batch := exact)  # the model may take no longer one
        session, step = ranks.session, ranks.step
        self._feed(batch)
        if optimizer and (native.INPUT, GROUP_TABLE) in step.plan.tensors:
            session.feed(native.INPUT, GROUP_TABLE, step.rows.table(optimizer.rehearse()))
        rate = optimizer.learning_rate if optimizer else step.plan.learning_rate
        before = session.steps_done
        with ranks.mirror.changing(aliased):
            try:
                loss = self._run(rate)
            finally:  # Ctrl-C is raised only when the step has ended
                if optimizer and session.steps_done > before:
                    optimizer.note_step()
                    for new in () if session.skipped else optimizer.commit():
                        ranks.mirror.add(*new, is_behind=True)
        outputs = self._output(step, batch) if self._recipe.outputs else {}
        self._write_effects(step, batch)
        notes = session.new_warnings() + self._alias_notes(aliased)
        if session.skipped:
            notes.append(
                f"step {session.steps_done} changed nothing, because its gradients are not "
                f"finite; its loss is {loss:.6g}"
            )
        return Outcome(loss, session.gradient_norm, outputs, notes)

    def evaluate(self, keywords: Mapping[str, Any], fields: tuple[str, ...]) -> Any:
        ranks, batch, step = self._ranks, self._batch_of("evaluate", keywords), None
        request = request_for(self._recipe, batch, Wanted(False, fields, whole=True))
        while step is None:
            aliased = ranks.follow("evaluate", Fit.LOAD)
            ranks.mirror.settle(aliased)
            with _in_eval_mode(self._recipe.model):
                ranks.take_edits("evaluate")  # eval() may merge weights
                step = ranks.evaluation(request, batch)
                with together(ranks.session, "evaluate"):
                    if step:
                        self._check(step, batch)
                if step is None:
                    continue
                with ranks.using(step):
                    self._feed(batch)
                    self._run(0)
                    output = self._output(step, batch)
                ranks.mirror.outdate([k for k, x in step.held.items() if x.slot.changes])
        self._write_effects(step, batch)
        return output

    def _write_effects(self, step: Step, batch: Batch) -> None:
        step.side_effects.write(batch, batch.given.tensors, batch.part_of)
        self._stale.add(step.trace.stored)

    def _check_context(self, call: str) -> None:
        if call == "step" and self._recipe.trains and not torch.is_grad_enabled():
            raise Error(
                "step() trains, so it cannot run under no_grad or inference_mode. For a loss with "
                "no update, call evaluate()"
            )
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            dtype = torch.get_autocast_dtype(device)
            if dtype is not torch.bfloat16 or not self._recipe.setting("amp"):
                raise Error(
                    f"{call}() is called under an autocast to {dtype}, but it is compiled. Leave "
                    "the autocast out; parallelize() takes amp='bf16'"
                )

    def _check(self, step: Step, batch: Batch) -> None:
        given = batch.given.tensors
        for name in (
            step.differentiated if self._recipe.trains and not step.request.wanted.whole else ()
        ):
            if given[name].requires_grad:
                raise Error(
                    f"'{name}' requires a gradient, but a step gives none to its batch. Detach it, "
                    "or make what computes it a part of the model"
                )
        for part in batch.parts(step.request.inputs) if batch.rows or not batch.local else ():
            for limit in step.limits:
                limit.check(part, self._recipe.model)
            step.side_effects.check(part, given)

    def _feed(self, batch: Batch) -> None:
        session = self._ranks.session
        for name in batch:
            if name in batch.local:
                session.feed_rows(name, batch.own(name))
            else:
                session.feed(native.INPUT, name, batch.own(name))

    def _run(self, rate: float) -> float:
        try:
            return self._ranks.session.step(rate)
        except Error as error:
            if f"'{GROUP_TABLE}' differs" in str(error):
                raise Error(
                    "the optimizer's settings or counts differ between the processes"
                ) from None
            if " differs between rank " in str(error) and not self._recipe.local_batches:
                raise Error(f"{error}. With local_batches=True, each gives its own rows") from None
            raise

    def _output(self, step: Step, batch: Batch) -> Any:
        session, results = self._ranks.session, {}
        device = next((x.device for x in batch.given.tensors.values()), "cpu")
        for name in step.output.types:
            if name in step.output.batched and batch.local:
                x = session.fetch_rows(name, len(batch.rows)).to(device)
            else:
                x = session.fetch(native.RESULT, name, device)
            results[name] = batch.unpadded(x) if name in step.output.batched else x
        return step.output.build(results)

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
