"""autopar.hf.Trainer logs, evaluates, saves and resumes as transformers' own does."""

import copy

import autopar.hf
import pytest
import torch
import transformers
from eager import assert_same_state
from hugging_face import VOCABULARY, llama
from torch.nn.utils.rnn import pad_sequence


def collate(rows):
    ids = pad_sequence([x["input_ids"] for x in rows], batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.where(ids > 0, -100),
    }


def texts(count):
    draws = torch.Generator().manual_seed(1)
    return [
        {"input_ids": torch.randint(1, VOCABULARY, (4 + i % 3,), generator=draws)}
        for i in range(count)
    ]


def arguments(folder, **changes):
    settings = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 4,
        "max_steps": 3,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,
        "warmup_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return transformers.TrainingArguments(folder, **settings | changes)


def logged(trainer):
    return [
        x[key]
        for x in trainer.state.log_history
        for key in ("loss", "grad_norm", "eval_loss")
        if key in x
    ]


def assert_as_transformers(folder, processes=1, strategy=None, **changes):
    """Under a launcher, transformers' own runs as DistributedDataParallel."""
    twin = copy.deepcopy(model := llama(num_hidden_layers=1))
    data = {
        "train_dataset": texts(8 * processes),
        "eval_dataset": texts(8),
        "data_collator": collate,
    }
    own = autopar.hf.Trainer(model, arguments(folder, **changes), **data, strategy=strategy)
    plain = transformers.Trainer(twin, arguments(folder, use_cpu=True, **changes), **data)
    for trainer in own, plain:
        trainer.train()
        trainer.evaluate()
    assert len(logged(own)) == 7 and logged(own) == pytest.approx(logged(plain), rel=1e-4)
    own.engine.gather()
    assert_same_state(model.state_dict(), twin.state_dict())
    return own, plain


def test_accumulation_smoothing_and_predictions(tmp_path):
    strategy = {"mesh": {"dp": 2}, "zero": 2}
    trainers = assert_as_transformers(
        tmp_path, 1, strategy, gradient_accumulation_steps=2, label_smoothing_factor=0.1
    )
    own, plain = (torch.tensor(x.predict(texts(4)).predictions) for x in trainers)
    torch.testing.assert_close(own[:, :4], plain[:, :4], atol=1e-3, rtol=0)


def test_a_run_resumes(tmp_path):
    def run(model, checkpoint=None):
        settings = arguments(
            tmp_path,
            save_strategy="steps",
            save_steps=2,
            max_steps=4,
            per_device_train_batch_size=3,
        )
        trainer = autopar.hf.Trainer(model, settings, collate, texts(9))
        trainer.train(resume_from_checkpoint=checkpoint)
        return logged(trainer)

    first, second = llama(num_hidden_layers=1), llama(num_hidden_layers=1)
    assert run(first) == pytest.approx(run(second, str(tmp_path / "checkpoint-2")), rel=1e-5)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert_same_state(saved.state_dict(), first.state_dict(), 1e-6)


@pytest.mark.parametrize(
    "name, value",
    [("neftune_noise_alpha", 5), ("optim", "adamw_bnb_8bit"), ("auto_find_batch_size", True)],
)
def test_an_argument_is_refused_by_name(name, value, tmp_path):
    with pytest.raises(autopar.Error, match=f"cannot honour {name}="):
        autopar.hf.Trainer(llama(), arguments(tmp_path, **{name: value}))


def test_a_callback_that_wants_the_gradients_is_refused(tmp_path):
    class Watcher(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, **keywords):
            raise AssertionError("it would find no gradients")

    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 4
    own = autopar.hf.Trainer(llama(), arguments(tmp_path), train_dataset=rows, callbacks=[Watcher])
    with pytest.raises(autopar.Error, match="cannot honour Watcher.on_pre_optimizer_step"):
        own.train()
