"""A session that computes nothing, in which processes agree on what their first plan depends on."""

from contextlib import closing

from torch import nn

from . import native
from .batches import Batch
from .launchers import open_session
from .peers import together
from .recipe import Recipe


def open_lobby(recipe: Recipe, timeout: float) -> native.Session:
    """Its batch is split as the recipe's, so it has the same data ranks."""
    mark = ", ap.batch" if recipe.row_axes else ""  # which an axis dp would split
    program = f"""func.func @main(%x: tensor<1xf32> {{ap.name = "x"{mark}}}) -> tensor<1xf32> {{
      return %x : tensor<1xf32>
    }}"""
    settings = [(name, text) for name in ("mesh", "target") if (text := recipe.setting(name))]
    settings.append(("shard", f"x={'+'.join(recipe.row_axes) or '_'}"))
    return open_session(native.Plan(program, "lobby", settings), 0, timeout)


def common_example(recipe: Recipe, timeout: float) -> Batch:
    """Under `local_batches`, each process has an example of its own."""
    batch = Batch(recipe.example, recipe.example, recipe.pad)
    with closing(open_lobby(recipe, timeout)) as session:
        with together(session, "parallelize") as ballot:
            ballot.terms, ballot.difference = batch.given.form, "the names or types of their inputs"
        if session.processes > 1:
            batch.join(session)
    return batch


def take_first_buffers(model: nn.Module, session: native.Session) -> bool:
    """Buffers are compiled into the step, so processes that differ in them cannot share a session.
    Gives them rank 0's, and returns whether any differed."""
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
