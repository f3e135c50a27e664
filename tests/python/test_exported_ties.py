"""The command finds an exported model's tied weight under the name that a file has kept."""

import json

import autopar
import pytest
import torch
from safetensors.torch import save_file
from test_modules import run_command
from torch import nn


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 4)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return nn.functional.cross_entropy(self.head(self.table(ids)), ids)


def test_either_name_will_do(tmp_path):
    model, batch = Tied(), {"ids": torch.arange(5)}
    autopar.export(model, batch, tmp_path / "model.mlir")
    for name, weight in model.state_dict().items():
        save_file(batch | {name: weight}, tmp_path / name)
        words = ["autopar", "run", tmp_path / "model.mlir", "--input", tmp_path / name, "--json"]
        [step] = json.loads(run_command(*words))["steps"]
        assert step["loss"] == pytest.approx(model(**batch).item(), rel=1e-5)
