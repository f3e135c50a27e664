"""A session that follows the model and the optimizer as they change."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import IntEnum, IntFlag, auto
from typing import Any

from torch import Tensor

from . import native
from .batches import Batch
from .compiling import Request, Step, Trace
from .deadlocks import watch_for_deadlocks
from .errors import Error
from .importer import tensors_of
from .importer.gradients import is_hooked
from .launchers import open_session, say_farewell_at_exit
from .library import Library
from .mirror import Bound, Mirror
from .optimizers import SKIPPED_STEPS, States, Update
from .peers import together
from .recipe import Recipe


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
    ANOTHER_PLAN = auto()  # for the batch's shape, or for what the optimizer does now


class Ranks:
    def __init__(
        self,
        recipe: Recipe,
        library: Library,
        step: Step,
        batch: Batch,
        turns: native.Turns,
        seed: int,
        timeout: float,
    ) -> None:
        self.step, self.seed = step, seed  # the one that trains, which is in use between calls
        self.kept: set[str] = set()  # see Trace
        self.earlier_steps: list[Any] = []  # in the reports of sessions before this one
        self._recipe, self._library, self._turns, self._timeout = recipe, library, turns, timeout
        self._batch = batch  # that the step is for
        self.asked = step.request, batch  # by the call that needs Fit.STEP
        self._fit = Fit.NOTHING
        self._unreached_steps = itertools.count(1 << 30)
        self._wished: set[str] = set()  # kept too, if the model allows it
        self._expected: Mapping[str, States] | None = None  # during a load
        self._bound: dict[str, Bound] = {}  # the model's part of the mirror
        self._frozen: dict[str, str | None] = {}  # the checksums of frozen weights, as last fed
        self._open(step)
        library.use(step, step)

    def _open(self, step: Step) -> None:
        self.session = open_session(step.plan, self.seed, self._timeout)
        recipe, session = self._recipe, self.session
        is_split = recipe.is_lazy or any(session.needs_others(*key) for key in step.state)
        # Whether another process may still wait for this one when it ends.
        self.says_farewell = session.processes > 1 and (recipe.local_batches or is_split)
        if self.says_farewell:
            say_farewell_at_exit(session)
        watch_for_deadlocks(session)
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
        is_first, is_fed, optimizer = True, False, self._recipe.optimizer
        if optimizer:
            optimizer.forget_rehearsal()
        while True:
            with together(self.session, call) as ballot:
                edited = set() if is_fed else self.mirror.edited()
                if is_first and self._has_changed(bool(edited)):
                    self.doubt()
                aliased = self.mirror.aliased()
                ballot.flags = _Found.OUTDATED * (self._fit < need) | _Found.EDITED * bool(edited)
                if need is Fit.STEP and not ballot.flags and not self._does_as_asked(self.step):
                    ballot.flags = _Found.ANOTHER_PLAN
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
            elif ballot.flags & _Found.ANOTHER_PLAN:
                is_fed = not self._choose(call, need)
            else:
                return self.mirror.anywhere(aliased) if ballot.flags else []

    def _has_changed(self, is_edited: bool) -> bool:
        """An edit may have changed a tensor's shape or dtype."""
        recipe, snapshot = self._recipe, self.step.trace.snapshot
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
            before = self._frozen.get(key, None if self._recipe.is_lazy else checksum)
            if before != checksum and self.session.steps_done:
                self._wished.add(key)
                self.doubt()
            self._frozen[key] = checksum

    def _updates(self, need: Fit) -> Mapping[str, Update]:
        """Outside a step, any will do that have the right state."""
        if (optimizer := self._recipe.optimizer) is None:
            return {}
        return optimizer.rehearse() if need is Fit.STEP else optimizer.keeping(self._expected)

    def _does_as_asked(self, step: Step) -> bool:
        return step.request.is_same(self.asked[0]) and step.rows.fit(self._updates(Fit.STEP))

    def _is_current(self, trace: Trace) -> bool:
        recipe = self._recipe
        if trace is self.step.trace and self._fit is Fit.STEP:
            return True
        if trace.trained != recipe.trained() or trace.snapshot.difference():
            return False
        return self.kept | self._wished <= trace.holds and not trace.refolded(recipe.model)

    def _fits(self, step: Step, need: Fit) -> bool:
        recipe = self._recipe
        if need is Fit.STEP:
            return self._does_as_asked(step) and self._is_current(step.trace)
        if step.request.wanted.whole or not step.holds(recipe.model, self.kept | self._wished):
            return False
        if need is Fit.LOAD and step.trace.trained != recipe.trained():
            return False
        if self._expected is not None:
            return step.rows.states == {name: self._expected.get(name, ()) for name in step.updated}
        return not recipe.optimizer or recipe.optimizer.has_room_in(step.rows)

    def _refresh(self, call: str, need: Fit) -> None:
        recipe = self._recipe
        self.doubt()
        with together(self.session, call):
            if recipe.optimizer:
                recipe.optimizer.read(recipe.model)
            # What this run has changed can come from no other place than its checkpoints.
            if self.session.steps_done:
                self.kept |= {name for name, x in self.step.held.items() if x.slot.changes}
                refolded = self.step.trace.refolded(recipe.model)
                self._wished |= dict(recipe.model.named_buffers()).keys() & refolded
        self._choose(call, need)

    def _step_for(
        self,
        call: str,
        request: Request,
        batch: Batch,
        fits: Callable[[Step], bool],
        make: Callable[[Trace], Step],
        is_current: Callable[[Trace], bool],
    ) -> Step:
        """The processes take a plan into their session together, so all compile if one must."""
        library = self._library
        with together(self.session, call) as ballot:
            place = next((i for i, x in enumerate(library.steps) if fits(x)), None)
            trace = library.find_trace(request, is_current) if place is None else None
            ballot.choice = -1 if place is None else place
            ballot.flags = place is None and trace is None
        if place is not None and ballot.is_unanimous:
            return library.steps[place]
        is_checked = request.wanted.has_gradients and not self._recipe.is_lazy
        kept, wished = (
            (self.step.buffers, set()) if request.wanted.whole else (self.kept, self._wished)
        )
        if ballot.flags or not ballot.is_unanimous:
            trace = None
            if is_checked:
                self.mirror.gather(only_model=True)
        with together(self.session, call) as ballot:
            step = make(trace or library.trace(request, batch, kept, wished, is_checked))
            ballot.terms = step.terms
        return step

    def _choose(self, call: str, need: Fit) -> bool:
        """Returns whether the mirror may have new tensors."""
        recipe, old = self._recipe, self.step
        request, batch = self.asked if need is Fit.STEP else (old.request, self._batch)

        def make(trace: Trace) -> Step:
            return self._library.compile(trace, request, self._updates(need), old)

        step = self._step_for(
            call, request, batch, lambda x: self._fits(x, need), make, self._is_current
        )
        if (
            self._fit is Fit.STEP
            and step.trace is old.trace
            and (step.held, step.state) == (old.held, old.state)
        ):
            self._switch(step, batch)
            if self.mirror.is_bound:
                return False
        with together(self.session, call) as ballot:
            own = step.bindings(recipe.model)
            bound = own | (
                recipe.optimizer.bindings(step.updated, step.rows) if recipe.optimizer else {}
            )
            self._check_named_optimizer(step)
            ballot.terms = f"{step.terms}{sorted(bound)}"
            ballot.flags = self.mirror.would_drop(bound)
        if ballot.flags:
            self.mirror.gather()
        if step is not self.step:
            self._switch(step, batch)
        self.mirror.bind(bound)
        self._bound, self._fit = own, need
        return True

    def _check_named_optimizer(self, step: Step) -> None:
        added = [name for role, name in step.state - self.step.state if role == native.STATE]
        is_named_adam = not self._recipe.optimizer and self._recipe.optimizer_kind == "adamw"
        if added and is_named_adam and self.session.steps_done:
            raise Error(
                f"'{min(added).rpartition('.')[0]}' joins the training late, and optimizer='adamw' "
                "has one count of steps for all parameters. Use torch.optim.AdamW"
            )

    def _switch(self, step: Step, batch: Batch) -> None:
        if not self._try_in_session(step):
            self._reopen(step)
        self.step, self._batch = step, batch
        self._remember(step)

    def _remember(self, step: Step) -> None:
        for old in self._library.use(step, self.step):
            self.session.drop(old.plan)

    def _try_in_session(self, step: Step) -> bool:
        """Plans share the state only if they have the same. The optimizer's may grow."""
        added = step.state - self.step.state
        if self.step.state - step.state or any(role != native.STATE for role, _ in added):
            return False
        try:
            self.session.use(step.plan)
        except Error as error:
            if not str(error).startswith("the session holds"):
                raise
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
        self._library.steps = [x for x in self._library.steps if not x.request.wanted.whole]
        self._open(step)
        self.session.steps_done = steps_done
        for name, tensor in carried.items():
            self.session.feed(native.STATE, name, tensor)

    def _unmirrored_state(self, step: Step) -> dict[str, Tensor]:
        names = sorted(name for role, name in self.step.state & step.state if role == native.STATE)
        names = [name for name in names if name == SKIPPED_STEPS or not self._recipe.optimizer]
        return {name: self.session.fetch(native.STATE, name) for name in names}

    def evaluation(self, request: Request, batch: Batch) -> Step | None:
        """For the model as it is now. None if the ranks must first hold a buffer that it writes."""
        recipe, kept = self._recipe, self.step.buffers

        def is_current(trace: Trace) -> bool:
            if trace.trained != self.step.trace.trained or trace.kept != kept:
                return False
            is_same = trace.snapshot.is_untouched() or not trace.snapshot.difference()
            return is_same and not trace.refolded(recipe.model)

        def fits(step: Step) -> bool:
            return step.request.is_same(request) and is_current(step.trace)

        def make(trace: Trace) -> Step:
            return self._library.compile(trace, request, {}, self.step)

        step = self._step_for("evaluate", request, batch, fits, make, is_current)
        if step.buffers <= kept:
            return step
        self.kept |= step.buffers
        self.doubt()
        return None

    def take_edits(self, call: str) -> None:
        with together(self.session, call) as ballot:
            edited = self.mirror.edited()
            ballot.flags = bool(edited)
        if ballot.flags:
            self._feed(self.mirror.anywhere(edited))

    @contextmanager
    def using(self, step: Step) -> Iterator[None]:
        """A plan that does not train. Its steps do not count."""
        session, steps_done = self.session, self.session.steps_done
        session.use(step.plan)
        if not self._recipe.trains:  # then the session takes it for a step, whose draws it has
            session.steps_done = next(self._unreached_steps)
        try:
            self._feed_constants(step)
            yield
        except BaseException:
            with suppress(Error):  # the session may have failed
                self._return_from(step, steps_done)
            raise
        self._return_from(step, steps_done)

    def _return_from(self, step: Step, steps_done: int) -> None:
        self.session.use(self.step.plan)
        self._feed_constants(self.step)
        self._remember(step)
        if self.session.steps_done != steps_done:
            self.session.steps_done = steps_done

    @contextmanager
    def making_room(self, buffers: set[str], states: Mapping[str, States] | None) -> Iterator[None]:
        """Around a load: the step must hold these buffers as state, and just these `states`."""
        before = set(self.kept)
        self.kept |= buffers & tensors_of(self._recipe.model).keys()
        self._expected = states
        self.doubt()
        try:
            yield
        except Error:
            self.kept = before
            raise
        finally:
            self._expected = None
            self.doubt()

    def frozen_checksums(self) -> dict[str, str]:
        """Of the weights that are the step's inputs. All processes call this."""
        names = [name for name, x in self.step.held.items() if x.slot.role == native.INPUT]
        for name in (x for x in names if not self._frozen.get(x)):
            self._frozen[name] = native.checksum(self.mirror.read(name))
        return {name: str(self._frozen[name]) for name in names}

    def updates_done(self) -> int:
        has_skips = (native.STATE, SKIPPED_STEPS) in self.step.state
        skips = int(self.session.fetch(native.STATE, SKIPPED_STEPS)) if has_skips else 0
        return self.session.steps_done - skips
