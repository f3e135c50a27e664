"""Weights as Hugging Face stores them: in folders, in shards, tied or quantized."""

import json

import numpy as np
import pytest
from harness import each_rank, save
from line import BASE, BATCH, HEAD, LOSS, PROGRAM, TENSORS

INDEX = "model.safetensors.index.json"


@pytest.fixture
def model(autopar):
    autopar.write(PROGRAM)
    save(autopar.folder / "batch", BATCH)
    (autopar.folder / "my [model]").mkdir()
    return autopar.folder / "my [model]"


def write_shards(folder, index=INDEX):
    save(folder / "1.safetensors", BASE)
    save(folder / "2.safetensors", HEAD)
    files = {"base.weight": "1.safetensors", "head.weight": "2.safetensors"}
    (folder / index).write_text(json.dumps({"weight_map": files}, indent=2), "utf-8-sig")


def edit_header(path, edit):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    edit(header)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[start:])


def assert_right_loss(autopar, weights, program="program.mlir"):
    run = autopar.run(autopar.folder / program, "--input", weights, "--input=batch")
    assert run.losses == pytest.approx([LOSS])


def refusal(autopar, weights, *flags, status=1):
    words = ["run", "program.mlir", "--input=batch", "--input", weights, *flags]
    return autopar.refuse(*words, status=status)


@pytest.mark.parametrize("index", [INDEX, "diffusion_pytorch_model.safetensors.index.json"])
def test_shards_are_read_by_their_folder_or_their_index(autopar, model, index):
    write_shards(model, index)
    save(model / "consolidated.safetensors", TENSORS)
    assert_right_loss(autopar, model)
    assert_right_loss(autopar, model / index)
    assert "the input's index" in refusal(autopar, model, "--report", model / index, status=2)
    assert "drop its" in refusal(autopar, model, "--output", model / "1.safetensors", status=2)


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_model.safetensors"])
def test_a_folder_with_one_file(autopar, model, name):
    save(model / name, BASE | HEAD)
    assert_right_loss(autopar, f"{model}/")


def test_what_a_folder_lacks_is_named(autopar, model):
    assert "has no safetensors" in refusal(autopar, model)
    (model / "pytorch_model.bin").touch()
    assert "pickles" in refusal(autopar, model)
    write_shards(model)
    save(model / "2.safetensors", {"other": np.ones(1)})
    assert "puts 'head.weight' in 2.safetensors, which lacks it" in refusal(autopar, model)
    (model / "2.safetensors").rename(model / "3.safetensors")
    assert "2.safetensors: cannot open it" in refusal(autopar, model)
    (model / INDEX).unlink()
    assert "several sets of weights" in refusal(autopar, model)


def test_a_name_in_two_files_is_refused(autopar, model):
    assert "'x' is in both batch and " in refusal(autopar, save(model / "all", TENSORS))


def test_a_tied_weight_is_found_under_either_name(autopar, model):
    twin = {"twin.weight": HEAD["head.weight"]}
    autopar.succeed("compile", "program.mlir", "-o", "a.plan")
    assert_right_loss(autopar, save(model / "one", BASE | twin), "a.plan")
    assert_right_loss(autopar, save(model / "both", BASE | HEAD | twin))
    untied = save(model / "untied", BASE | HEAD | {"twin.weight": HEAD["head.weight"] + 1})
    assert "'head.weight' and 'twin.weight' differ" in refusal(autopar, untied)


def test_a_tie_that_only_the_file_knows(autopar, model):
    path = save(model / "weights", BASE | {"kept": HEAD["head.weight"]})
    edit_header(path, lambda header: header.update(__metadata__={"head.weight": "kept"}))
    assert_right_loss(autopar, path)


@pytest.mark.parametrize(
    ("name", "dtype", "scale"),
    [
        ("head.weight", "I8", None),
        ("base.weight", "U8", None),
        ("head.weight", "F8_E4M3", "head.weight_scale_inv"),
        ("base.weight", "F8_E5M2", "base.scale_weight"),
    ],
)
def test_quantized_weights_are_refused(autopar, model, name, dtype, scale):
    more = {name: np.ones((3, 3), bool)} | ({scale: np.ones(1)} if scale else {})
    path = save(model / "weights", BASE | HEAD | more)
    edit_header(path, lambda header: header[name].update(dtype=dtype))
    assert f"'{name}' is quantized to {dtype}" in refusal(autopar, path)


def test_a_quantized_model_is_known_by_its_configuration(autopar, model):
    write_shards(model)
    (model / "config.json").write_text('{"quantization_config": null}')
    assert_right_loss(autopar, model)
    (model / "config.json").write_text('{"quantization_config": {"quant_method": "gptq"}}')
    assert "the model is quantized" in refusal(autopar, model)


def test_a_bare_dp_axis_splits_the_batch(autopar):
    program = autopar.write(PROGRAM)
    [whole] = each_rank(autopar.explain(program), "matmul_flops")
    run = autopar.run(program, "--mesh=dp=3", inputs=TENSORS)
    assert each_rank(run.report, "matmul_flops") == [whole // 3] * 3
    assert run.losses == pytest.approx([LOSS])
