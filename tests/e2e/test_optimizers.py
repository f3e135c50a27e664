"""SGD, AdamW and clipping follow PyTorch's formulas over several steps."""

import pytest
from harness import assert_close, each_rank
from models import network
from reference import Training, evaluate

TRAININGS = [
    Training("none"),
    Training("sgd", lr=0.1),
    Training("sgd", lr=0.1, momentum=0.9, weight_decay=0.2),
    Training("sgd", lr=0.5, momentum=0.5, weight_decay=0.1, clip_norm=0.05),
    Training("adamw", lr=0.05),
    Training("adamw", lr=0.05, betas=(0.6, 0.8), eps=0.01, weight_decay=0.5, clip_norm=0.05),
    Training("adamw", lr=0.05, betas=(0, 0.5), weight_decay=0, clip_norm=1000),
]


@pytest.mark.parametrize("training", TRAININGS, ids=lambda training: " ".join(training.flags))
def test_five_steps(autopar, training):
    graph = network()
    flags = [*training.flags, "--steps=5", "--grads"]
    run = autopar.run(autopar.write(str(graph)), *flags, inputs=graph.inputs)
    assert_close(run.tensors, evaluate(graph, training, steps=5), tolerance=1e-5)


def test_a_plan_takes_another_learning_rate(autopar):
    graph, plan = network(), autopar.folder / "network.plan"
    autopar.succeed("compile", autopar.write(str(graph)), "--optimizer=sgd", "--lr=9", "-o", plan)
    run = autopar.run(plan, "--lr=0.1", "--steps=2", "--grads", inputs=graph.inputs)
    assert_close(run.tensors, evaluate(graph, Training("sgd", lr=0.1), steps=2), tolerance=1e-5)


@pytest.mark.parametrize(
    ("flags", "states"),
    [
        (["--optimizer=sgd"], 0),
        (["--optimizer=sgd", "--momentum=0.9"], 1),
        (["--optimizer=adamw"], 2),
    ],
)
def test_only_weights_with_a_gradient_have_state(autopar, flags, states):
    report = autopar.explain(autopar.write(str(network())), *flags)
    trained, unused = 5 * 3 + 5 + 1, 3
    assert each_rank(report, "state_bytes")[0] == 4 * (trained * (1 + states) + unused)
