"""An imported model."""

from dataclasses import dataclass, field
from enum import Enum, auto

from torch import Tensor

from .graph import Value
from .inputs import Inputs
from .outputs import LOSS, Output
from .side_effects import SideEffects


class Kind(Enum):
    BATCH = auto()  # an input whose dim 0 is the batch
    INPUT = auto()
    PARAMETER = auto()
    BUFFER = auto()  # one that the model writes, or whose values are unknown; others are constants


@dataclass(eq=False)
class Source:
    """A tensor of the model or of its example."""

    names: list[str]  # several for tied weights
    kind: Kind
    tensor: Tensor
    is_trained: bool = False
    next: Value | None = None  # of a buffer that the model writes
    update: str | None = None  # the name of its optimizer's function
    group: int | None = None  # the row that has that function's numbers
    # The arguments that hold it, side by side along `dim`. Only a fused weight has several.
    parts: dict[str, Value] = field(default_factory=dict)
    dim: int = 0

    @property
    def name(self) -> str:
        return self.names[0]

    def split(self, whole: Tensor) -> dict[str, Tensor]:
        """A tensor of this shape, by argument."""
        if len(self.parts) == 1:
            return {self.name: whole}
        sizes = [part.shape[self.dim] for part in self.parts.values()]
        return dict(zip(self.parts, whole.split(sizes, self.dim), strict=True))


@dataclass
class Program:
    inputs: Inputs
    sources: list[Source]
    results: dict[str, Value]  # the loss comes first, if there is one
    checkpointed: list[str]
    outside: list[Tensor]  # constants that it read, and that are neither parameters nor buffers
    side_effects: SideEffects = field(default_factory=SideEffects)
    output: Output = field(default_factory=Output)

    @property
    def loss(self) -> Value | None:
        return self.results.get(LOSS)

    @property
    def outputs(self) -> list[Value]:
        """All that a step must compute."""
        return [*self.results.values(), *(x.next for x in self.sources if x.next is not None)]

    def of_kind(self, *kinds: Kind) -> list[Source]:
        return [source for source in self.sources if source.kind in kinds]
