"""A model on the meta device is filled or initialised, and is saved a tensor at a time."""

import copy

import autopar
import peft
import pytest
import torch
import transformers
from eager import Loss, adamw, assert_same_state, eager_step, regression, regression_batches
from hugging_face import SIZES, VOCABULARY, gpt2, llama, text_batch
from safetensors.torch import load_file, save_file
from torch import nn


def on_meta(make):
    with torch.device("meta"):
        return make()


def small_llama():
    return llama(num_hidden_layers=1, tie_word_embeddings=True)


@pytest.mark.parametrize("make", [small_llama, gpt2])
def test_from_a_folder_and_back(make, tmp_path, monkeypatch):
    twin, model, batch = make(), on_meta(make), text_batch()
    twin.bfloat16().save_pretrained(tmp_path, max_shard_size="8KB")
    twin = type(twin).from_pretrained(tmp_path, dtype=torch.float32)
    mesh = {"dp": 2, "tp": 2}
    trainer = autopar.parallelize(
        model, batch, optimizer=adamw(model), mesh=mesh, zero=3, weights=tmp_path
    )
    assert trainer.step(**batch) == pytest.approx(eager_step(twin, adamw(twin), batch), abs=1e-5)
    monkeypatch.setattr(autopar.pretrained.saving, "SHARD_BYTES", 20000)
    monkeypatch.setattr(autopar.mirror, "SLICE_BYTES", 700)
    trainer.save_pretrained(tmp_path)
    inners = map(autopar.watching.inner, model.parameters())
    assert all(x.untyped_storage().nbytes() == 4 for x in inners)
    assert_same_state(type(twin).from_pretrained(tmp_path).state_dict(), twin.state_dict())
    assert_same_state(model.state_dict(), twin.state_dict())


def test_lora_trains_on_split_frozen_weights_and_resumes(tmp_path):
    def adapted(model):
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2))

    def start(**strategy):
        model = on_meta(lambda: adapted(small_llama()))
        return autopar.parallelize(
            model, batch, optimizer=adamw(model), weights=tmp_path, **strategy
        )

    base, batch = small_llama(), text_batch()
    base.save_pretrained(tmp_path)
    trainer = start(mesh={"dp": 4}, zero=3)
    assert trainer.step(**batch) == pytest.approx(base(**batch).loss.item(), abs=1e-5)
    trainer.save(tmp_path / "state")
    trainer.save_pretrained(tmp_path / "adapter")
    wanted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(**batch).loss.item()
    resumed = start()
    resumed.load(tmp_path / "state")
    assert [trainer.step(**batch), resumed.step(**batch)] == pytest.approx([wanted] * 2, abs=1e-5)
    split, whole = (
        x._step.plan.tensors[autopar.native.INPUT, "base_model.model.model.norm.weight"][0]
        for x in (trainer, resumed)
    )
    assert not autopar.native.call("ap_plan_is_replicated", trainer._step.plan.handle, split)
    assert autopar.native.call("ap_plan_is_replicated", resumed._step.plan.handle, whole)


def test_a_new_head_is_initialised_and_a_gap_is_named(tmp_path):
    config = transformers.BertConfig(vocab_size=VOCABULARY, **SIZES | {"num_hidden_layers": 1})
    source = transformers.BertForMaskedLM(config)
    source.save_pretrained(tmp_path)
    model = on_meta(lambda: transformers.BertForSequenceClassification(config))
    batch = {"input_ids": text_batch()["input_ids"], "labels": torch.tensor([0, 1, 1, 0])}
    tensors = load_file(path := tmp_path / "model.safetensors")
    name = "bert.encoder.layer.0.output.dense.weight"
    save_file({k: x for k, x in tensors.items() if k != name}, tmp_path / "gap.safetensors")
    with pytest.raises(autopar.Error, match=f"no tensor for '{name}'"):
        autopar.parallelize(model, batch, weights=tmp_path / "gap.safetensors")
    with pytest.warns(UserWarning, match="lacks bert.pooler.dense.weight.*classifier.bias"):
        state = autopar.parallelize(model, batch, weights=path).state_dict()
    assert state[name].equal(tensors[name]) and not state["classifier.bias"].any()
    assert state["classifier.weight"].std().item() == pytest.approx(
        config.initializer_range, rel=0.3
    )
    assert model.bert.embeddings.position_ids.equal(source.bert.embeddings.position_ids)


def test_stacked_experts_are_read_from_their_own_tensors(tmp_path):
    config = transformers.MixtralConfig(
        vocab_size=VOCABULARY, num_key_value_heads=2, num_local_experts=3, **SIZES
    )
    source = transformers.MixtralForCausalLM(config)
    source.save_pretrained(tmp_path)
    files = autopar.pretrained.files
    found = files.match(on_meta(lambda: type(source)(config)), files.list_tensors(tmp_path))
    assert any(isinstance(x, files.Converted) for x in found.values())
    assert_same_state({name: x.read() for name, x in found.items()}, source.state_dict(), 0)


def test_from_scratch():
    model = on_meta(lambda: regression(nn.Linear(6, 3), nn.BatchNorm1d(3)))
    batches = regression_batches(2)
    trainer = autopar.parallelize(
        model,
        batches[0],
        optimizer=torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.5),
        mesh={"dp": 2},
        zero=3,
    )
    assert trainer.explain() and model.net[0].weight.is_meta and trainer.steps == 0
    twin = copy.deepcopy(model)
    assert twin.net[1].running_var.eq(1).all() and 0 < twin.net[0].weight.abs().max() < 6**-0.5
    optimizer = torch.optim.Adagrad(twin.parameters(), initial_accumulator_value=0.5)
    for batch in batches:
        assert trainer.step(**batch) == pytest.approx(eager_step(twin, optimizer, batch), abs=1e-5)


def test_what_has_no_initialisation_is_named_and_stays_on_meta():
    model = on_meta(lambda: Loss(lambda m, x: (x * m.gain).sum(), gain=nn.Parameter(torch.ones(3))))
    trainer = autopar.parallelize(model, batch := {"x": torch.ones(2, 3)}, optimizer="sgd")
    with pytest.raises(autopar.Error, match="'gain' is on the meta device"):
        trainer.step(**batch)
    assert model.gain.is_meta


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda x: x[:2].clone(), r"'net.0.weight' has the shape \[2, 6\]"),
        (lambda x: x.to(torch.int8), "I8, as in a quantized model"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(change, message, tmp_path):
    tensors = dict(regression().state_dict())
    save_file(
        tensors | {"net.0.weight": change(tensors["net.0.weight"])}, tmp_path / "model.safetensors"
    )
    with pytest.raises(autopar.Error, match=message):
        autopar.parallelize(on_meta(regression), regression_batches(1)[0], weights=tmp_path)


def test_weights_that_are_not_finite_replace_no_folder(tmp_path):
    model, (batch,) = regression(), regression_batches(1)
    trainer = autopar.parallelize(model, batch, optimizer="sgd")
    trainer.save_pretrained(tmp_path)
    before = {x.name: x.read_bytes() for x in tmp_path.iterdir()}
    trainer.step(**batch | {"y": batch["y"] * torch.inf})
    with pytest.raises(autopar.Error, match="is not finite"):
        trainer.save_pretrained(tmp_path)
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == before
