"""`mesh="auto"` and `shard="auto"`."""

import autopar
import pytest
import torch
import transformers
from eager import assert_trains_alike, regression, regression_batches
from hugging_face import gpt2, llama, text_batch
from test_modules import run_command
from test_processes import LAUNCHERS


def flags_of(trainer):
    return trainer.report()["strategy"]


def test_the_mesh_is_chosen_and_serves_other_batches_and_evaluation():
    model, batches = llama(), [text_batch(8), text_batch(1), text_batch(5)]
    trainer = assert_trains_alike(model, batches, mesh="auto", ranks=4)
    assert len(trainer.report()["ranks"]) == 4
    assert "Predictions for 4 ranks" in trainer.ranking
    ids = batches[0]["input_ids"]
    found = trainer.evaluate(input_ids=ids).logits
    torch.testing.assert_close(found, model.eval()(input_ids=ids).logits, atol=1e-4, rtol=0)


def test_a_model_with_no_plan_and_fused_weights_gets_its_layouts():
    trainer = assert_trains_alike(
        gpt2(), [text_batch(), text_batch()], mesh={"tp": 2}, shard="auto"
    )
    split = [x for x in flags_of(trainer) if x.startswith("--shard=") and "tp" in x]
    assert sum("c_attn.weight" in x for x in split) == 6
    assert sum("c_proj.weight=tp,_" in x for x in split) == 4


def test_all_of_an_expert_is_split_and_its_router_is_not():
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_hidden_layers=1))
    ids = torch.ones(1, 2048, dtype=torch.long)
    strategy = {"mesh": {"tp": 4}, "shard": "auto", "cluster": "h100", "amp": "bf16"}
    trainer = autopar.parallelize(model, {"input_ids": ids, "labels": ids}, **strategy)
    rules = {x.rpartition(".mlp.")[2] for x in flags_of(trainer) if ".mlp." in x}
    assert rules == {"experts.gate_up_proj=_,tp,_", "experts.down_proj=_,_,tp"}


def test_what_is_given_stays_and_an_axis_of_any_name_finds_a_use():
    batches = regression_batches()
    trainer = assert_trains_alike(regression(), batches, mesh={"all": 2}, shard="auto", zero=3)
    assert {"--mesh=all=2", "--zero=3", "--shard=x=all,_"} <= {*flags_of(trainer)}
    shard = {"net.0.weight": ("wide", None)}
    trainer = assert_trains_alike(regression(), batches, mesh="auto", ranks=2, shard=shard)
    assert {"--mesh=wide=2", "--shard=net.0.weight=wide,_"} <= {*flags_of(trainer)}


def test_a_model_on_meta_is_planned_within_the_memory():
    with torch.device("meta"):
        model = llama(hidden_size=2048, intermediate_size=8192, num_attention_heads=16)
    strategy = {"optimizer": "adamw", "mesh": "auto", "ranks": 8, "cluster": "a100"}
    report = autopar.parallelize(model, text_batch(8), memory="2.4GB", **strategy).report()
    assert max(rank["peak_bytes"] for rank in report["ranks"]) <= 4e8
    assert report["predicted"]["fits"]
    with pytest.raises(autopar.Error, match="no strategy fits 8 ranks"):
        autopar.parallelize(model, text_batch(8), memory=2_100_000_000, **strategy)


@pytest.mark.parametrize(
    ("keywords", "kind", "cause"),
    [
        ({"mesh": "auto"}, TypeError, "needs a number of ranks"),
        ({"mesh": "all"}, TypeError, "must be 'auto'"),
        ({"ranks": 2}, TypeError, "are for mesh='auto'"),
        ({"mesh": "auto", "ranks": 0}, ValueError, "1 or more"),
        ({"mesh": "auto", "ranks": 2, "memory": "much"}, ValueError, "as in '70GB'"),
        ({"mesh": "auto", "ranks": 2, "local_batches": True}, TypeError, "so give it"),
        ({"mesh": "auto", "ranks": 2, "cluster": "h10"}, autopar.Error, "did you mean 'h100'"),
    ],
)
def test_wrong_keywords_say_why(keywords, kind, cause):
    with pytest.raises(kind, match=cause):
        autopar.parallelize(regression(), regression_batches()[0], optimizer="sgd", **keywords)


def test_the_processes_of_a_launcher_agree():
    assert run_command(*LAUNCHERS["torchrun"], __file__).count("<2 ranks>") == 2


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with assert_trains_alike(regression(), regression_batches(), mesh="auto") as trainer:
        print(f"<{len(trainer.report()['ranks'])} ranks>")
