"""Reads the plan dialect far enough to see what each stream does, and when compute waits."""

import re
from dataclasses import dataclass, field

BUFFER = re.compile(r"(%\d+) = plan\.buffer .*bytes (\d+) .*: tensor<((?:\d+x)*)(\w+)")
OPERANDS = re.compile(r"reads\((.*?)\) writes\((.*?)\)")


@dataclass
class Buffer:
    size: int
    rank: int
    dtype: str


@dataclass
class Call:
    """A launch, a library call, or a bucket of collectives."""

    name: str
    job: int
    axes: str
    reads: list[str]
    writes: list[str]
    members: int = 1
    awaited: int | None = None  # compute waits for it before the call with this index

    @property
    def is_product(self) -> bool:
        return "gemm" in self.name

    @property
    def is_collective(self) -> bool:
        return self.name.startswith("plan.nccl.")


@dataclass
class Program:
    """Its calls as they are written: a job that repeats another adds none."""

    jobs: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    buffers: dict[str, Buffer] = field(default_factory=dict)

    def of_job(self, job: int) -> list[tuple[int, Call]]:
        return [(index, call) for index, call in enumerate(self.calls) if call.job == job]

    def first_read(self, index: int) -> int:
        """The index of the first call that reads what this one writes."""
        written = set(self.calls[index].writes)
        later = range(index + 1, len(self.calls))
        return next((i for i in later if written & set(self.calls[i].reads)), len(self.calls))


def read_program(lines: list[str]) -> Program:
    program, recorded, waited, joins = Program(), {}, 0, False
    calls = program.calls
    for line in lines:
        words = line.split()
        if buffer := BUFFER.search(line):
            program.buffers[buffer[1]] = Buffer(int(buffer[2]), buffer[3].count("x"), buffer[4])
        elif words[0] == "plan.job":
            program.jobs.append(words[1].strip('"'))
        elif "slots" in words:
            continue  # The event of a pipeline's transfer, which is of another micro-batch.
        elif words[0] == "plan.record" and words[4] == '"communication"':
            recorded[words[2]] = len(calls)
        elif words[0] == "plan.wait" and words[4] == '"compute"':
            for call in calls[waited : recorded.get(words[2], 0)]:
                call.awaited = len(calls)
            waited = max(waited, recorded.get(words[2], 0))
        elif operands := OPERANDS.search(line):
            reads, writes = (re.findall(r"%\d+", part) for part in operands.groups())
            if joins:
                calls[-1].reads += reads
                calls[-1].writes += writes
                calls[-1].members += 1
            else:
                axes = line[line.find("[") : line.find("]")] if words[1] == "over" else ""
                calls.append(Call(words[0], len(program.jobs) - 1, axes, reads, writes))
            joins = "joins_next" in line
    return program


def read_plan(text: str) -> list[Program]:
    parts = text.split("  plan.program ")[1:]
    return [read_program(part.strip().splitlines()[1:]) for part in parts]
