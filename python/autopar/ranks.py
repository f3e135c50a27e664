"""A session that follows the model and the optimizer as they change."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum, IntFlag, auto
from typing import Any

from torch import Tensor

from . import native
from .compiling import Recipe, Step, compile_step, tensors_of
from .errors import Error
from .importer.gradients import is_hooked
from .mirror import Bound, Mirror
from .optimizers import SKIPPED_STEPS
from .peers import together

MAX_STEPS = 4  # that stay compiled, as for train() and eval()
MANY_COMPILATIONS = 8


class Fit(IntEnum):
    """What the compiled step is known to be good for."""

    NOTHING = auto()
    SAVE = auto()  # it holds all of the state
    LOAD = auto()  # and trains the same parameters
    STEP = auto()  # and computes what the model does


class _Found(IntFlag):
    OUTDATED = auto()
    EDITED = auto()
    ALIASED = auto()


class Ranks:
    def __init__(
        self, recipe: Recipe, step: Step, turns: native.Turns, seed: int, timeout: float
    ) -> None:
        self.step, self.seed = step, seed
        self.kept: set[str] = set()  # see Step
        self.leaders: list[str | None] = []  # a parameter of each row of the optimizer's table
        self.earlier_steps: list[Any] = []  # in the reports of sessions before this one
        self._recipe, self._turns, self._timeout = recipe, turns, timeout
        self._steps, self._compilations, self._fit = [step], 1, Fit.NOTHING
        self._wished: set[str] = set()  # kept too, if the model allows it
        self._bound: dict[str, Bound] = {}  # the model's part of the mirror
        self._frozen: dict[str, str | None] = {}  # the checksums of frozen weights, as last fed
        self._open(step)

    def _open(self, step: Step) -> None:
        self.session = native.Session(step.plan, self.seed, self._timeout)
        self.mirror = Mirror(self.session, self._turns)
        self._feed_constants(step)

    def _feed_constants(self, step: Step) -> None:
        for name, tensor in step.constants.items():
            self.session.feed(native.INPUT, name, tensor)

    def doubt(self) -> None:
        self._fit = Fit.NOTHING

    def follow(self, call: str, need: Fit, check: Callable[[], None] = lambda: None) -> list[str]:
        """Takes in all that has changed. `check` then runs, and may refuse for all processes.
        Returns the keys of the tensors that have aliases."""
        is_first, is_fed = True, False
        while True:
            with together(self.session, call) as ballot:
                edited = set() if is_fed else self.mirror.edited()
                if is_first and self._has_changed(bool(edited)):
                    self.doubt()
                aliased = self.mirror.aliased()
                ballot.flags = _Found.OUTDATED * (self._fit < need) | _Found.EDITED * bool(edited)
                if not ballot.flags:
                    check()
                ballot.flags |= _Found.ALIASED * bool(aliased)
            is_first = False
            if ballot.flags & _Found.OUTDATED:
                self._refresh(call, need)
                is_fed = False
            elif ballot.flags & _Found.EDITED:
                self._feed(self.mirror.anywhere(edited))
                is_fed = True
            else:
                return self.mirror.anywhere(aliased) if ballot.flags else []

    def _has_changed(self, is_edited: bool) -> bool:
        """An edit may have changed a tensor's shape or dtype."""
        recipe, snapshot = self._recipe, self.step.snapshot
        if self._fit is Fit.NOTHING or (recipe.optimizer and not recipe.optimizer.is_untouched()):
            return True
        has_hooks = any(map(is_hooked, self.mirror.loose()))
        if not is_edited and not has_hooks and snapshot.is_untouched():
            return False
        if snapshot.difference():
            return True
        now = self.step.bindings(recipe.model)
        return any(now[key].tensor is not x.tensor for key, x in self._bound.items())

    def _feed(self, keys: list[str]) -> None:
        if self.mirror.feed(keys):
            self.doubt()
        for key in (key for key in keys if self.mirror[key].slot.role == native.INPUT):
            checksum = self.mirror.checksum(key)
            if self._frozen.get(key, checksum) != checksum and self.session.steps_done:
                self._wished.add(key)
                self.doubt()
            self._frozen[key] = checksum

    def _fits(self, step: Step, need: Fit) -> bool:
        recipe, optimizer = self._recipe, self._recipe.optimizer
        if optimizer and optimizer.has_momentum != step.has_momentum:
            return False
        if not step.holds(recipe.model, self.kept | self._wished):
            return False
        if need >= Fit.LOAD and step.trained != recipe.trained():
            return False
        return need < Fit.STEP or not (
            (optimizer and not optimizer.fits(step.rows))
            or step.snapshot.difference()
            or step.refolded(recipe.model)
        )

    def _note_own_values(self) -> None:
        """What this run has changed can come from no other place than its checkpoints."""
        if self.session.steps_done:
            self.kept |= {name for name, x in self.step.held.items() if x.slot.changes}
            refolded = self.step.refolded(self._recipe.model)
            self._wished |= dict(self._recipe.model.named_buffers()).keys() & refolded

    def _refresh(self, call: str, need: Fit) -> None:
        recipe, optimizer = self._recipe, self._recipe.optimizer
        self.doubt()
        with together(self.session, call) as ballot:
            if optimizer:
                optimizer.read(recipe.model)
            self._note_own_values()
            steps = [self.step, *(x for x in self._steps if x is not self.step)]
            place = next((i for i, x in enumerate(steps) if self._fits(x, need)), len(steps))
            ballot.flags = 1 << place
        # The processes take a new plan into their session together, so all compile if one must.
        compiles = ballot.flags != 1 << place or place == len(steps)
        if compiles:
            self.mirror.gather(only_model=True)
        with together(self.session, call) as ballot:
            step = self._compile() if compiles else steps[place]
            own = step.bindings(recipe.model)
            bound = own | (optimizer.bindings(step.updated) if optimizer else {})
            self._check_named_optimizer(step)
            counts = optimizer.counts.earlier if optimizer else None
            ballot.terms = f"{step.terms}{sorted(bound)}{counts}"
            ballot.flags = self.mirror.would_drop(bound)
        if ballot.flags:
            self.mirror.gather()
        is_another = step is not self.step
        if is_another:
            self._switch(step)
        self.mirror.bind(bound, feeds_inputs=is_another)
        self._bound, self._fit = own, need
        self.leaders = [row[0] if row else None for row in step.rows]

    def _compile(self) -> Step:
        self._compilations += 1
        if self._compilations == MANY_COMPILATIONS:
            model = self._recipe.model
            causes = [self.step.snapshot.difference(), *self.step.refolded(model)]
            warnings.warn(
                f"the step has been compiled {MANY_COMPILATIONS} times, lately because "
                f"{next(filter(None, causes), 'the optimizer')} changed. A number that changes "
                "often is faster in a buffer, or as a tensor of the batch",
                RuntimeWarning,
                stacklevel=5,
            )
        return compile_step(self._recipe, self.kept, self._wished)

    def _check_named_optimizer(self, step: Step) -> None:
        added = [name for role, name in step.state - self.step.state if role == native.STATE]
        is_named_adam = not self._recipe.optimizer and self._recipe.optimizer_kind == "adamw"
        if added and is_named_adam and self.session.steps_done:
            raise Error(
                f"'{min(added).rpartition('.')[0]}' joins the training late, and optimizer='adamw' "
                "has one count of steps for all parameters. Use torch.optim.AdamW"
            )

    def _switch(self, step: Step) -> None:
        if not self._try_in_session(step):
            self._reopen(step)
        self.step = step
        self._steps = [step, *(x for x in self._steps if x is not step)]
        if len(self._steps) > MAX_STEPS:
            self.session.drop(self._steps.pop().plan)

    def _try_in_session(self, step: Step) -> bool:
        """Plans share the state only if they have the same, in the same layouts."""
        if step.state != self.step.state:
            return False
        try:
            self.session.use(step.plan)
        except Error:
            return False
        self._feed_constants(step)
        return True

    def _reopen(self, step: Step) -> None:
        """The state moves through PyTorch's objects, so the ranks never need room for it twice."""
        old, carried = self.session, self._unmirrored_state(step)
        self.mirror.gather()
        self.mirror.release()
        steps_done = old.steps_done
        if steps_done:
            self.earlier_steps += old.report(0, 0).get("steps", [])
        old.close()
        self._open(step)
        self.session.steps_done = steps_done
        for name, tensor in carried.items():
            self.session.feed(native.STATE, name, tensor)

    def _unmirrored_state(self, step: Step) -> dict[str, Tensor]:
        names = sorted(name for role, name in self.step.state & step.state if role == native.STATE)
        names = [name for name in names if name == SKIPPED_STEPS or not self._recipe.optimizer]
        return {name: self.session.fetch(native.STATE, name) for name in names}

    @contextmanager
    def making_room(self, buffers: set[str], has_momentum: bool | None) -> Iterator[None]:
        """Around a load: the step must hold these buffers as state, and any momenta."""
        optimizer, before = self._recipe.optimizer, set(self.kept)
        self.kept |= buffers & tensors_of(self._recipe.model).keys()
        if optimizer and optimizer.kind == "sgd":
            optimizer.needs_momentum = has_momentum
        self.doubt()
        try:
            yield
        except Error:
            self.kept = before
            raise
        finally:
            if optimizer:
                optimizer.needs_momentum = None
            self.doubt()

    def resume(self, seed: int, earlier_steps: dict[str, int]) -> None:
        """After the session has loaded a checkpoint."""
        self.seed, self.earlier_steps = seed, []
        if (optimizer := self._recipe.optimizer) is None:
            return
        has_skips = (native.STATE, SKIPPED_STEPS) in self.step.state
        skips = int(self.session.fetch(native.STATE, SKIPPED_STEPS)) if has_skips else 0
        optimizer.counts.updates = self.session.steps_done - skips
        optimizer.counts.earlier = earlier_steps
        for new in optimizer.new_states(is_load=True):
            self.mirror.add(*new, is_behind=True)
