"""Runs and trains a graph in float64: reverse mode, clipping, SGD and AdamW as PyTorch has them."""

import math
from dataclasses import dataclass

import numpy as np
from graph import Graph, Value
from harness import Tensors


@dataclass
class Training:
    optimizer: str = "none"
    lr: float = 1e-3
    momentum: float | None = None
    weight_decay: float | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    clip_norm: float | None = None

    @property
    def flags(self) -> list[str]:
        return [
            f"--{name.replace('_', '-')}=" + ",".join(map(str, np.atleast_1d(value)))
            for name, value in vars(self).items()
            if value is not None
        ]

    def clip(self, grads: Tensors) -> float:
        if self.clip_norm is None:
            return 1
        norm = math.sqrt(sum(np.sum(grad * grad) for grad in grads.values()))
        return min(1, self.clip_norm / (norm + 1e-6))

    def update(self, weight: np.ndarray, grad: np.ndarray, state: dict, step: int) -> np.ndarray:
        if self.optimizer == "sgd":
            grad = grad + (self.weight_decay or 0) * weight
            state["velocity"] = (self.momentum or 0) * state.get("velocity", 0) + grad
            return weight - self.lr * state["velocity"]
        if self.optimizer == "adamw":
            first, second = self.betas or (0.9, 0.999)
            decay = 0.01 if self.weight_decay is None else self.weight_decay
            state["mean"] = first * state.get("mean", 0) + (1 - first) * grad
            state["square"] = second * state.get("square", 0) + (1 - second) * grad * grad
            spread = np.sqrt(state["square"] / (1 - second**step)) + (self.eps or 1e-8)
            direction = state["mean"] / (1 - first**step) / spread
            return weight * (1 - self.lr * decay) - self.lr * direction
        return weight


class Arithmetic:
    """Sees every number of a run, and may change it. This one leaves them in float64."""

    def result(self, value: Value, operands: list[np.ndarray], data: np.ndarray) -> np.ndarray:
        return data

    def gradient(self, data: np.ndarray, source: np.ndarray) -> np.ndarray:
        return data

    def start_step(self, step: int) -> None:
        pass


def sum_to(grad: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    grad = np.asarray(grad)
    grad = grad.sum(tuple(range(grad.ndim - len(shape))))
    ones = tuple(dim for dim, size in enumerate(shape) if size == 1)
    return np.asarray(grad.sum(ones, keepdims=True))


def forward(graph: Graph, inputs: Tensors, step: int, arithmetic: Arithmetic):
    data, backwards = {}, {}
    arithmetic.start_step(step)
    for value in graph.values:
        operands = [data[operand] for operand in value.operands]
        if value.op == "argument":
            result = inputs[value.name]
        else:
            result, backwards[value] = value.compute(operands, graph.seed, step)
        data[value] = np.asarray(arithmetic.result(value, operands, result))
    return data, backwards


def backward(graph: Graph, backwards: dict, arithmetic: Arithmetic) -> Tensors:
    grads = {graph.results[0]: np.ones(())}
    for value in reversed(graph.values):
        if value not in grads or not backwards.get(value):
            continue
        for operand, grad in zip(value.operands, backwards[value](grads[value]), strict=True):
            if operand.is_float:
                grad = sum_to(arithmetic.gradient(grad, grads[value]), operand.shape)
                grads[operand] = np.asarray(grads.get(operand, 0) + grad)
    return {value.name: grad for value, grad in grads.items() if value.mark == "ap.param"}


def evaluate(
    graph: Graph,
    training: Training | None = None,
    steps: int = 1,
    arithmetic: Arithmetic | None = None,
) -> Tensors:
    """What `autopar run --grads --output` should write."""
    arithmetic = arithmetic or Arithmetic()
    inputs = graph.inputs
    params = [value.name for value in graph.arguments if training and value.mark == "ap.param"]
    states: dict[str, dict] = {name: {} for name in params}
    data, grads = {}, {}
    for step in range(1, steps + 1):
        data, backwards = forward(graph, inputs, step, arithmetic)
        if not training:
            continue
        grads = backward(graph, backwards, arithmetic)
        clip = training.clip(grads)
        for name, grad in grads.items():
            inputs[name] = np.asarray(
                training.update(inputs[name], grad * clip, states[name], step)
            )
    return (
        {f"out{index}": data[result] for index, result in enumerate(graph.results)}
        | {name: inputs[name] for name in params}
        | {f"{name}.grad": grad for name, grad in grads.items()}
    )
