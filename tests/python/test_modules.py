"""Models made of torch.nn, and what a trainer does beside steps."""

import copy
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import autopar
import pytest
import torch
from eager import (
    Loss,
    adamw,
    assert_same_state,
    assert_trains_alike,
    eager_step,
    regression,
    regression_batches,
)
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("error::autopar.LayoutWarning")


def run_command(*words):
    """Prefers the commands that came with the package."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    return subprocess.check_output(words, env=os.environ | {"PATH": path}, text=True, timeout=300)


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_transformer_splits_by_batch_and_heads_without_a_gather(batch_first):
    def loss(model, x, memory, is_padding):
        x, memory = (x, memory) if batch_first else (x.transpose(0, 1), memory.transpose(0, 1))
        memory = model.encoder(memory, src_key_padding_mask=is_padding)
        future = nn.Transformer.generate_square_subsequent_mask(5)
        return model.decoder(x, memory, future, memory_key_padding_mask=is_padding)[..., 0].mean()

    sizes = {
        "d_model": 8,
        "nhead": 2,
        "dim_feedforward": 12,
        "dropout": 0,
        "batch_first": batch_first,
    }
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(**sizes), 1, None, False)
    model = Loss(loss, encoder=encoder, decoder=nn.TransformerDecoderLayer(**sizes))
    is_padding = torch.arange(3) >= torch.tensor([[3], [1], [2], [3]])
    batch = {"x": torch.randn(4, 5, 8), "memory": torch.randn(4, 3, 8), "is_padding": is_padding}
    shard = {"*in_proj_weight": ("tp", None), "*.linear1": "colwise", "*.linear2": "rowwise"}
    shard |= {"*.out_proj": "rowwise"}
    trainer = assert_trains_alike(
        model, [batch] * 3, mesh={"dp": 2, "tp": 2}, shard=shard, micro_batches=2
    )
    calls = trainer.report()["ranks"][0]["collectives"]
    assert {kind for kind, count in calls.items() if count} == {"all_reduce"}


def test_a_stack_of_layers_takes_a_mask_without_being_told_that_it_is_causal():
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, None, False)
    model = Loss(lambda m, x, mask: m.encoder(x, mask)[..., 0].mean(), encoder=encoder)
    masks = nn.Transformer.generate_square_subsequent_mask(5), torch.randn(5, 5)
    assert_trains_alike(model, [{"x": torch.randn(2, 5, 8), "mask": mask} for mask in masks])


def test_a_first_input_that_all_rows_share_is_not_the_batch():
    model = Loss(lambda m, shift, x, y: F.mse_loss(m.net(x + shift), y), net=nn.Linear(6, 3))
    batches = [{"shift": torch.randn(1, 6)} | batch for batch in regression_batches(2)]
    assert_trains_alike(model, batches, mesh={"dp": 2}, micro_batches=2)


def test_the_state_dict_is_trained_also_where_a_wrapper_renames_its_keys():
    model = regression(checkpoint_wrapper(nn.Linear(6, 3)))
    assert_trains_alike(model, regression_batches(2))


def test_a_constant_is_reshaped_whatever_its_strides():
    def loss(model, x):
        table = torch.arange(6.0).reshape(2, 3).expand(2, 2, 3).transpose(0, 1) * 0.1
        return (model.net(x) * table.reshape(4, 3)).sum()

    assert_trains_alike(Loss(loss, net=nn.Linear(6, 3)), [{"x": torch.randn(4, 6)}])


def test_buffers_change_with_each_step_and_are_in_a_checkpoint(tmp_path):
    layers = (
        nn.Conv2d(1, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
    )
    model = regression(*layers, nn.Flatten(), nn.Linear(16, 3), nn.BatchNorm1d(3).eval())
    batches = [{"x": torch.randn(4, 1, 6, 6), "y": torch.randn(4, 3)} for _ in range(3)]
    trainer = assert_trains_alike(model, batches, mesh={"dp": 2})
    trainer.save(tmp_path)
    saved, loss = trainer.state_dict(), trainer.step(**batches[0])
    trainer.load(tmp_path)
    assert_same_state(trainer.state_dict(), saved, tolerance=0)
    assert trainer.step(**batches[0]) == loss


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))
        self.register_buffer("average", torch.zeros(2))

    def forward(self, x):
        self.average = self.average / 2 + (x * self.weight).detach() / 2
        return (x * self.weight - 3 * self.average).square().sum()


def test_a_stored_checkpoint_of_version_1_goes_on():
    """It was saved after two steps in PyTorch, and then one in a trainer."""
    model, batch = Averaging(), {"x": torch.tensor([1.0, -2.0])}
    optimizer = adamw(model)
    trainer = autopar.parallelize(model, batch, optimizer=optimizer)
    trainer.load(Path(__file__).parent / "data/checkpoint-1")
    optimizer = adamw(model := Averaging())
    wanted = [eager_step(model, optimizer, batch) for _ in range(5)]
    assert [trainer.step(**batch) for _ in range(2)] == pytest.approx(wanted[3:], rel=1e-5)
    assert_same_state(trainer.state_dict(), model.state_dict(), tolerance=1e-6)


def test_dropout_keeps_the_mean_and_drops_whole_channels():
    def loss(model, x):
        return (F.dropout(x, 0.25) * model.elements + F.dropout1d(x, 0.5) * model.channels).sum()

    x = torch.ones(20, 50, 4)
    model = Loss(loss, elements=nn.Parameter(x.clone()), channels=nn.Parameter(x.clone()))
    trainer = autopar.parallelize(model, {"x": x}, optimizer="none")
    trainer.step(x=x)
    elements, channels = trainer.gradients().values()
    assert elements.unique().tolist() == pytest.approx([0, 4 / 3])
    assert channels.sum(2).unique().tolist() == [0, 8]
    assert [elements.mean(), channels.mean()] == pytest.approx([1, 1], abs=0.1)


def test_a_checkpointed_module_is_recomputed():
    def loss(model, x, y):
        return F.mse_loss(checkpoint(model.net, x, use_reentrant=False), y)

    batches = regression_batches(2)
    plain, recomputed = (
        assert_trains_alike(model, batches).report()["ranks"][0]["matmul_flops"]
        for model in (regression(), Loss(loss, net=regression().net))
    )
    assert recomputed > plain


def test_inputs_may_be_nested_or_no_tensors_and_the_model_gets_only_the_weights():
    def loss(model, pair, scale, unused):
        if torch.rand([]) < 0.0:  # a LayerDrop that is switched off
            return None
        return {"loss": (model.net(pair[0]) - pair[1]["y"]).abs().mean()[None] * scale}

    model, (batch,) = Loss(loss, net=nn.Linear(6, 3)), regression_batches(1)
    example = {"pair": [batch["x"], {"y": batch["y"]}], "scale": 2.0, "unused": None}
    before = {name: x.clone() for name, x in model.state_dict().items()}
    with autopar.parallelize(model, example, optimizer=adamw(model), mesh={"dp": 3}) as trainer:
        assert trainer.report()["steps"] == []
        wanted = model(**example)["loss"].item()
        assert trainer.step(**example) == pytest.approx(wanted, abs=1e-6)
        assert len(trainer.report()["steps"]) == 1 and trainer.report(2)["ranks"][0]["rank"] == 2
        assert "all_reduce" in trainer.explain() and "test_modules.py:" in trainer.explain()
        trained = trainer.state_dict()
        assert not trained["net.bias"].equal(before["net.bias"])
    assert_same_state(model.state_dict(), trained, tolerance=0)
    assert not model.net._forward_pre_hooks and model.net.weight.grad is None
    with pytest.raises(autopar.Error, match="closed"):
        trainer.step(**example)


def test_a_model_in_bf16():
    model, (batch,) = regression().bfloat16(), regression_batches(1)
    batch = {name: x.bfloat16() for name, x in batch.items()}
    trainer = autopar.parallelize(model, batch, optimizer=adamw(model), mesh={"dp": 2})
    model = copy.deepcopy(model)
    optimizer = adamw(model)
    for _ in range(3):
        assert trainer.step(**batch) == pytest.approx(eager_step(model, optimizer, batch), rel=2e-2)
    assert_same_state(trainer.state_dict(), model.state_dict(), tolerance=1e-2)


def test_the_command_trains_an_exported_model(tmp_path):
    def loss(model, ids, labels):
        x = (
            model.table(ids)
            + model.small
            + model.large[:, :4].sum(0)
            + (model.large * model.gain).mean()
        )
        return F.cross_entropy(model.head(x).transpose(1, 2), labels)

    model = Loss(loss, table=nn.Embedding(7, 4), head=nn.Linear(4, 7), small=torch.randn(3, 4))
    model.head.weight, model.gain = model.table.weight, nn.Parameter(torch.ones(()))
    model.head.bias.requires_grad_(False)
    model.register_buffer("large", torch.rand(200, 100) / 100)
    ids = torch.randint(7, (4, 3))
    program, weights, output = (tmp_path / name for name in ("model.mlir", "in", "out"))
    autopar.export(model, {"ids": ids, "labels": ids}, program, weights=weights)

    assert "ap.cross_entropy" in run_command("autopar-opt", program, "--ap-propagate")
    flags = ["--optimizer=adamw", "--lr=0.01", "--eps=1e-4", "--mesh=dp=2", "--shard=ids=dp,_"]
    flags += ["--steps=2", "--json", "--input", weights, "--output", output]
    steps = json.loads(run_command("autopar", "run", program, *flags))["steps"]
    optimizer = adamw(model)
    wanted = [eager_step(model, optimizer, {"ids": ids, "labels": ids}) for _ in steps]
    assert [step["loss"] for step in steps] == pytest.approx(wanted, abs=1e-5)
    assert load_file(output).keys() == {"loss", "gain", "table.weight"}
    torch.testing.assert_close(load_file(output)["table.weight"], model.head.weight)


def test_under_mpirun_every_process_gets_the_weights():
    script = """
import torch, eager
torch.manual_seed(0)
model, batches = eager.regression(), eager.regression_batches(2)
trainer = eager.assert_trains_alike(model, batches, mesh={"dp": 2}, zero=3)
print(f"<rank {trainer.rank}>")
"""
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--wdir", Path(__file__).parent]
    output = run_command(*launcher, "-np", "2", sys.executable, "-B", "-c", script)
    assert "<rank 0>" in output and "<rank 1>" in output
