"""Hugging Face's mixtures of experts, with their default settings."""

import autopar
import pytest
import torch
import transformers
from eager import assert_trains_alike
from hugging_face import SIZES, SPREAD, VOCABULARY, text_batch
from test_modules import run_command
from test_processes import LAUNCHERS


def mixture(kind="mixtral", dtype=torch.float32, **changes):
    settings = SIZES | SPREAD | {"vocab_size": VOCABULARY, "num_hidden_layers": 1}
    settings |= {"num_key_value_heads": 2, "num_local_experts": 3, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(kind, **settings | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def test_mixtral_with_its_auxiliary_loss_under_zero():
    model = mixture(output_router_logits=True, router_aux_loss_coef=0.5)
    assert_trains_alike(model, [text_batch(), text_batch()], mesh={"dp": 2, "ep": 2}, zero=3)


def test_experts_with_biases_and_their_own_gate_that_loop_in_eager():
    model = mixture("gpt_oss", head_dim=8, experts_implementation="eager")
    with torch.no_grad():
        model.model.layers[0].mlp.experts.gate_up_proj_bias.normal_()
    assert_trains_alike(model, [text_batch(), text_batch()], mesh={"ep": 2})


# Every token takes every expert, so that rounding changes no choice.
FAMILIES = {
    "mixtral": {},
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 16},
    "olmoe": {"num_experts": 3},
    "gpt_oss": {"head_dim": 8},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "n_routed_experts": 3,
        "first_k_dense_replace": 0,
        "moe_intermediate_size": 16,
        **dict.fromkeys(("n_group", "topk_group"), 1),
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "v_head_dim"), 8),
        **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim"), 4),
    },
}


@pytest.mark.parametrize(
    ("kind", "amp"), [*((kind, None) for kind in FAMILIES), ("mixtral", "bf16")]
)
def test_bf16(kind, amp):
    dtype = torch.float32 if amp else torch.bfloat16
    model, batch = mixture(kind, dtype, num_experts_per_tok=3, **FAMILIES[kind]), text_batch(3)
    (loss := model(**batch).loss).backward()
    wanted = model.model.layers[0].mlp.experts.down_proj.grad.float()
    trainer = autopar.parallelize(model, batch, optimizer="none", mesh={"ep": 3}, amp=amp)
    assert trainer.step(**batch) == pytest.approx(loss.item(), rel=0.02)
    found = trainer.gradients()["model.layers.0.mlp.experts.down_proj"]
    assert (found - wanted).norm() < 0.05 * wanted.norm()
    assert not (amp and found.equal(wanted))
    tokens = batch["input_ids"].numel()
    assert trainer.report()["expert_tokens"] == {"model.layers.0.mlp.experts": [tokens] * 3}


def test_the_auxiliary_loss_needs_independent_micro_batches():
    model, batch = mixture(output_router_logits=True, router_aux_loss_coef=0.5), text_batch()
    strategy = {"optimizer": "none", "mesh": {"ep": 2}, "micro_batches": 2}
    with pytest.raises(autopar.Error, match="independent.micro.batches"):
        autopar.parallelize(model, batch, **strategy)
    halves = batch["input_ids"].chunk(2)
    wanted = sum(model(input_ids=ids, labels=ids).loss.item() for ids in halves) / 2
    trainer = autopar.parallelize(model, batch, **strategy, independent_micro_batches=True)
    assert trainer.step(**batch) == pytest.approx(wanted, rel=1e-4)


def test_rows_travel_by_the_transport_of_torchrun():
    output = run_command(*LAUNCHERS["torchrun"], __file__)
    assert output.count("<exchanged>") == 2


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    batches = [text_batch(3), text_batch(3)]
    with assert_trains_alike(mixture(), batches, mesh={"ep": 2}, expert_capacity=1) as trainer:
        if trainer.report()["ranks"][0]["collectives"]["all_to_all"] > 0:
            print("<exchanged>")
