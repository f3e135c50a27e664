"""Attention and convolution on the stand-ins: cuDNN, its fallback, and the two mixed."""

import json

import numpy as np
import pytest
from harness import Autopar, Run, assert_close, assert_same_bits, each_rank, load, save
from padded import CONVNET, PACKED, PROGRAM, SPLITS, TRAIN

TOLERANCE = 0.01  # two roundings to bf16


def train(folder, *flags, hidden=-1e9):
    """The first sequence is all padding, the second has some, and the third none."""
    random = np.random.default_rng(0)
    heads = {"q": 4, "k": 2, "v": 2, "weights": 4}
    inputs = {name: random.normal(size=(3, 21, count, 16)) for name, count in heads.items()}
    is_padding = np.arange(21) < np.array([21, 8, 0]).reshape(3, 1, 1, 1)
    inputs["mask"] = np.where(is_padding, hidden, 0)
    output = folder / "output"
    _, messages = Autopar(folder).succeed(
        *("run", PROGRAM, *TRAIN, *flags, "--grads", "--output", output),
        *("--input", save(folder / "input", inputs), "--report", folder / "report"),
    )
    tensors = load(output)
    del tensors["loss"]  # a sum that nearly cancels
    return Run(tensors, json.loads((folder / "report").read_text()), messages)


def attention_calls(run):
    return {calls["attention"] for calls in each_rank(run.report, "library_calls")}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("hidden", [-np.inf, -1e9])
def test_cudnn_agrees_with_the_cpu(tmp_path, split, hidden):
    found = train(tmp_path, "--target=cuda", *SPLITS[split], hidden=hidden)
    assert attention_calls(found) == {2}
    assert "cuDNN" not in found.messages
    assert_close(found.tensors, train(tmp_path, hidden=hidden).tensors, TOLERANCE)


@pytest.mark.parametrize("hidden", [-np.inf, -1e9])
def test_the_generated_backward_pass_follows_cudnns_forward_pass(tmp_path, hidden):
    flags = ["--target=cuda", "--deterministic"]
    found = train(tmp_path, *flags, hidden=hidden)
    assert attention_calls(found) == {1}
    assert_close(found.tensors, train(tmp_path, hidden=hidden).tensors, TOLERANCE)
    assert_same_bits(train(tmp_path, *flags, hidden=hidden).tensors, found.tensors)


@pytest.mark.parametrize(
    ("variable", "value", "note"),
    [
        ("AUTOPAR_CUDNN", "/no/libcudnn.so.9", "found no cuDNN"),
        ("FAKE_CUDNN_VERSION", "91000", "found cuDNN 9.10.0"),
        ("FAKE_CUDNN_VERSION", "91400", "the backward pass of cuDNN 9.14.0"),
    ],
)
def test_a_missing_or_old_cudnn_gets_one_note(tmp_path, monkeypatch, variable, value, note):
    monkeypatch.setenv(variable, value)
    found = train(tmp_path, "--target=cuda", *SPLITS["uneven-batch"])
    assert found.messages.count(note) == 1, found.messages
    assert_close(found.tensors, train(tmp_path).tensors, TOLERANCE)


@pytest.mark.parametrize("split", SPLITS)
def test_the_generated_kernels_take_the_calls_arguments(tmp_path, monkeypatch, split):
    monkeypatch.setenv("FAKE_CUDNN_ENGINES", "0")
    found = train(tmp_path, "--target=cuda", *SPLITS[split])
    assert attention_calls(found) == {0}
    assert_close(found.tensors, train(tmp_path).tensors, TOLERANCE)


def train_packed(folder, *flags):
    """Its documents are on either side of the 64 tokens from which cuDNN gets one."""
    ids = np.stack([np.repeat([0, 1, 2, 3], x) for x in ([110, 1, 25, 64], [63, 65, 2, 70])])
    random, of_queries, of_keys = np.random.default_rng(0), (2, 4, 200, 16), (2, 200, 2, 16)
    shapes = {"q": of_queries, "k": of_keys, "v": of_keys, "sinks": 4, "weights": of_queries}
    inputs = {name: random.normal(size=x) for name, x in shapes.items()} | {"ids": ids}
    flags += ("--input", save(folder / "input", inputs), "--grads", "--output=output", "--json")
    report, messages = Autopar(folder).succeed("run", PACKED, *TRAIN, *flags)
    tensors = load(folder / "output")
    del tensors["loss"]
    return Run(tensors, json.loads(report), messages)


@pytest.mark.parametrize(
    ("capability", "flags", "calls"),
    [
        ("90", [], 2),
        ("90", ["--mesh=x=4", "--shard=q=_,x,_,_"], 2),
        ("90", ["--deterministic"], 1),
        ("80", [], 0),
    ],
)
def test_documents_agree_with_the_cpu(tmp_path, monkeypatch, capability, flags, calls):
    monkeypatch.setenv("FAKE_GPU_CAPABILITY", capability)
    found = train_packed(tmp_path, "--target=cuda", *flags)
    assert attention_calls(found) == {calls}
    assert_close(found.tensors, train_packed(tmp_path).tensors, TOLERANCE)


def convolve(folder, *flags):
    flags += ("--optimizer=none", "--mesh=dp=2", "--grads", "--output=output", "--json")
    report, messages = Autopar(folder).succeed("run", CONVNET, *flags)
    calls = {x["convolution"] for x in each_rank(json.loads(report), "library_calls")}
    return load(folder / "output"), calls, messages


def test_convolutions_keep_all_bits_of_f32_unless_tf32_is_allowed(tmp_path):
    wanted = convolve(tmp_path)[0]
    found, calls, messages = convolve(tmp_path, "--target=cuda")
    assert calls == {11} and "cuDNN" not in messages
    assert_close(found, wanted, 1e-5)
    rounded = convolve(tmp_path, "--target=cuda", "--tf32")[0]
    assert_close(rounded, wanted, TOLERANCE)
    assert not np.isclose(rounded["loss"], wanted["loss"], rtol=1e-4, atol=0)


def test_a_convolution_takes_no_engine_that_sums_atomically(tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_CUDNN_ENGINES", "2")
    found, calls, messages = convolve(tmp_path, "--target=cuda", "--tf32")
    assert calls == {0} and "repeats bit for bit" in messages
    assert_close(found, convolve(tmp_path)[0], 1e-5)
