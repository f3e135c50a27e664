"""Runs the code blocks of the README and the tutorial as they are written.

A Python block that starts with `# NAME.py` is added to that file, and any other runs at once. The
model that the pages download is a tiny one here, in a folder of the same name.
"""

import math
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from hugging_face import llama

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("AUTOPAR_BUILD_DIR", ROOT / "build")).resolve()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# scripts/test is what runs this file, and scripts/test-wheel tests the wheel's build and install.
SET_UP = {"scripts/test", "scripts/wheel && pip install dist/*.whl transformers"}


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    Path("build").symlink_to(BUILD)
    Path("examples").symlink_to(ROOT / "examples")
    llama(num_hidden_layers=1, vocab_size=128).save_pretrained(MODEL)
    letters = tokenizers.models.BPE({chr(x): x for x in range(128)}, [], unk_token="?")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters))
    tokenizer.save_pretrained(MODEL)


def run_command(line):
    if line in SET_UP:
        return
    if line == "scripts/demo":  # what it does after the build
        line = "build=build" + (ROOT / line).read_text().split("set -x")[1]
    if script := re.fullmatch(r"python (\w+\.py)", line):  # here, which saves importing PyTorch
        runpy.run_path(script[1], run_name="__main__")
    else:
        subprocess.run(["sh", "-ec", line], check=True, timeout=300)


def run_page(path):
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", path.read_text(), re.M | re.S):
        if language == "sh":
            for line in code.splitlines():
                run_command(line.partition(" #")[0].strip())
        elif name := re.match(r"# (\w+\.py)", code):
            with Path(name[1]).open("a") as file:
                file.write(code)
        else:
            assert language == "python"
            exec(code, {})


def test_the_readme(capfd):
    run_page(ROOT / "README.md")
    printed = capfd.readouterr().out
    assert float(printed.split()[0]) == pytest.approx(math.log(128), rel=0.2)
    assert printed.count("check against one rank passed") == 2
    assert "#ap.dist" in printed


def test_the_tutorial_trains_as_pytorch_does(capfd):
    run_page(ROOT / "docs/tutorial.md")
    printed = capfd.readouterr().out
    assert "Predictions for 8 ranks" in printed
    steps = re.findall(r"^step (\d+): loss (\S+)", printed, re.M)
    assert [int(step) for step, _ in steps] == list(range(1, 11))

    plain = {}
    exec(Path("train.py").read_text().partition("# train.py, continued")[0], plain)
    model, optimizer = plain["model"], plain["optimizer"]
    for step, (_, found) in enumerate(steps):
        optimizer.zero_grad()
        loss = model(**plain["batch"](step)).loss
        loss.backward()
        optimizer.step()
        assert float(found) == pytest.approx(loss.item(), abs=1e-3)
    saved = transformers.AutoModelForCausalLM.from_pretrained("finetuned")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), atol=1e-4, rtol=0)
