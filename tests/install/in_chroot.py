"""What scripts/test-wheel runs beside the installed wheel, where there is only Python and gcc."""

import copy
import subprocess
from importlib.resources import files
from pathlib import Path

import autopar
import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(16, 32, 3), nn.Linear(32 * 14 * 14, 128)

    def forward(self, images, labels):
        logits = self.head(self.convolution(images).relu().flatten(1))
        return nn.functional.cross_entropy(logits, labels)


def trains_as_pytorch_does():
    torch.manual_seed(0)
    model = Classifier()
    eager = copy.deepcopy(model)
    batch = {"images": torch.randn(64, 16, 16, 16), "labels": torch.randint(128, (64,))}
    optimizer, eager_optimizer = (torch.optim.SGD(x.parameters(), lr=0.05) for x in (model, eager))
    with autopar.parallelize(model, batch, optimizer=optimizer, mesh={"dp": 2}) as trainer:
        for _ in range(5):
            eager_optimizer.zero_grad()
            wanted = eager(**batch)
            wanted.backward()
            eager_optimizer.step()
            loss = trainer.step(**batch)
            print(f"loss {loss:.5f}, in PyTorch {wanted.item():.5f}")
            assert abs(loss - wanted.item()) < 1e-3
        loaded = Path("/proc/self/maps").read_text()
    assert "autopar.libs/libdnnl" in loaded, "the wheel's oneDNN was not used"


def the_command_trains_and_finds_pytorchs_nvrtc():
    training = ["mlp.mlir", "--optimizer=adamw"]
    subprocess.run(["autopar", "run", *training, "--steps=3", "--check"], check=True)
    for_a_gpu = ["--target=cuda", "--arch=sm_90", "-o", "mlp.plan"]
    subprocess.run(["autopar", "compile", *training, *for_a_gpu], check=True)
    assert b"\x7fELF" in Path("mlp.plan").read_bytes(), "the plan holds no cubin"


assert (files("autopar") / "py.typed").is_file()
trains_as_pytorch_does()
the_command_trains_and_finds_pytorchs_nvrtc()
print("The wheel works.")
