"""Models whose masks import as structure, with a split sequence and logits in chunks."""

import copy
import math
import re

import autopar
import pytest
import torch
import transformers
from eager import Loss, adamw, assert_trains_alike, exported_ops
from hugging_face import SIZES, SPREAD, VOCABULARY, bert, gpt2, llama
from torch import nn
from torch.nn import functional

LENGTH = 19
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4}
LATENT |= {"v_head_dim": 16, "first_k_dense_replace": 2, "num_key_value_heads": 4}


def decoder(kind, attention=None, **changes):
    settings = SIZES | SPREAD | {"vocab_size": VOCABULARY, "num_key_value_heads": 2} | changes
    config = transformers.AutoConfig.for_model(kind, use_cache=False, pad_token_id=0, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def packed(rows=2):
    ids, places = torch.randint(1, VOCABULARY, (rows, LENGTH)), torch.arange(LENGTH)
    starts = (places * (torch.rand(rows, LENGTH) < 0.2)).cummax(1).values
    return {"input_ids": ids, "position_ids": places - starts, "labels": ids}


def padded(rows=2):
    """The first row is padded on the left, where queries see no key, and its labels count."""
    is_token = torch.arange(LENGTH) < torch.randint(3, LENGTH - 5, (rows, 1))
    is_token[0] = is_token[0].flip(0)
    ids = torch.randint(1, VOCABULARY, (rows, LENGTH))
    return {"input_ids": ids, "attention_mask": is_token.long(), "labels": ids}


def gemma2():
    caps = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}
    return decoder("gemma2", "eager", head_dim=8, sliding_window=5, **caps)


# The model, its batch, its method, and the attributes of its first attention.
MODELS = {
    "mistral": (lambda: decoder("mistral", sliding_window=5), packed, "ring", "documents window"),
    "gemma2": (gemma2, padded, "heads", "softcap window"),
    "gpt-oss": (
        lambda: decoder("gpt_oss", head_dim=8, sliding_window=5, **EXPERTS),
        padded,
        "ring",
        "sinks window",
    ),
    "deepseek": (lambda: decoder("deepseek_v3", **LATENT), packed, "gather", "documents"),
}


def assert_has_no_square(ops):
    assert not [line for lines in ops.values() for line in lines if f"{LENGTH}x{LENGTH}x" in line]


def test_an_eager_mask_has_structure_on_the_meta_device(tmp_path):
    with torch.device("meta"):
        model = gemma2()
    assert_has_no_square(exported_ops(tmp_path, model, padded()))


@pytest.mark.filterwarnings("error::autopar.LayoutWarning")  # no rank repeats another's work
@pytest.mark.parametrize("name", MODELS)
def test_a_decoder_has_no_scores_and_trains_on_a_split_sequence(tmp_path, name):
    make, batch, method, attributes = MODELS[name]
    model = make()
    ops = exported_ops(tmp_path, model, batch())
    assert_has_no_square(ops)
    assert {"causal", *attributes.split()} <= set(re.findall(r"\w+", ops["attention"][0]))
    strategy = {"mesh": {"cp": 3}, "context_method": method, "loss_chunks": 2}
    assert_trains_alike(model, [batch(), batch()], **strategy)


def test_an_encoder_and_its_logits_come_in_their_true_order():
    model, batch = bert(), padded()
    twin = copy.deepcopy(model)
    with autopar.parallelize(model, batch, optimizer=adamw(model), mesh={"cp": 2}) as trainer:
        wanted = twin.eval()(**batch).logits
        torch.testing.assert_close(trainer.evaluate(**batch).logits, wanted, atol=1e-4, rtol=0)


def test_dropout_draws_the_masks_of_one_rank():
    ids, model = torch.randint(VOCABULARY, (2, 13)), gpt2(dropout=0.3)
    batch = {"input_ids": ids, "labels": ids}

    def losses(**strategy):
        own = copy.deepcopy(model)
        with autopar.parallelize(own, batch, optimizer=adamw(own), seed=1, **strategy) as trainer:
            return [trainer.step(**batch) for _ in range(2)]

    assert losses(mesh={"cp": 3}, context_method="ring") == pytest.approx(losses(), abs=1e-5)


def preference_loss(m, input_ids):
    logits = m.model(input_ids=input_ids, use_cache=False).logits[:, :-1]
    chances = logits.log_softmax(-1).gather(2, input_ids[:, 1:, None]).sum((1, 2))
    chosen, rejected = chances.chunk(2)
    return -functional.logsigmoid(0.1 * (chosen - rejected)).mean()


def test_dpo_gathers_no_logits_and_cuts_its_head():
    model = Loss(preference_loss, model=llama(vocab_size=2000, num_hidden_layers=1))
    batches = [{"input_ids": torch.randint(2000, (4, 64))} for _ in range(2)]
    trainer = assert_trains_alike(model, batches, mesh={"cp": 2}, loss_chunks=8)
    weights, logits = 4 * sum(x.numel() for x in model.parameters()), 4 * 4 * 32 * 2000
    for rank in trainer.report()["ranks"]:
        assert rank["received_bytes"] < weights + logits / 4
        assert rank["library_calls"]["matmul"] >= 8 * 4


def masks_by_hand(m, x):
    q, places = x * m.weight, torch.arange(LENGTH)
    ones = torch.ones(LENGTH, LENGTH, dtype=torch.bool)
    masks = [
        ones.tril() & ~ones.tril(-3),
        (places[:, None] - places).abs() <= 4,
        torch.full((LENGTH, LENGTH), -math.inf).triu(1),
    ]
    results = [functional.scaled_dot_product_attention(q, q, q, mask) for mask in masks]
    results.append((q @ q.mT).masked_fill(places > places[:, None], -1e9).softmax(-1) @ q)
    return sum(results).square().mean()


def test_masks_that_are_written_by_hand(tmp_path):
    model = Loss(masks_by_hand, weight=nn.Parameter(torch.rand(8)))
    batches = [{"x": torch.randn(2, 2, LENGTH, 8)}]
    ops = exported_ops(tmp_path, model, batches[0])
    assert_has_no_square(ops)
    assert [re.findall(r"causal|window = \d+", line) for line in ops["attention"]] == [
        ["causal", "window = 3"],
        ["window = 5"],
        ["causal"],
        ["causal"],
    ]
    assert_trains_alike(model, batches)


def test_a_mask_that_is_no_window_stays_a_mask():
    def loss(m, x):
        q, places = x * m.weight, torch.arange(LENGTH)
        ahead = places - places[:, None]
        masks = [(ahead <= 2) & (ahead > -5), (ahead <= 0) & (ahead % 2 == 0), ahead < 0]
        results = (functional.scaled_dot_product_attention(q, q, q, mask) for mask in masks)
        return sum(results).square().mean()

    model = Loss(loss, weight=nn.Parameter(torch.rand(8)))
    assert_trains_alike(model, [{"x": torch.randn(2, 2, LENGTH, 8)}], mesh={"cp": 2})
