"""Under a launcher the processes agree or raise, and none waits in vain."""

import os
import sys
import time
from pathlib import Path
from unittest import mock

import autopar
import pytest
import torch
from eager import Twins, assert_same_state, regression, regression_batches
from test_modules import run_command
from torch import nn


def test_two_processes(tmp_path):
    """One launch runs them all, since it takes seconds to start."""
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--wdir", Path(__file__).parent]
    output = run_command(*launcher, "-np", "2", sys.executable, "-B", __file__, tmp_path)
    assert "<done 0>" in output and "<done 1>" in output


def test_torchrun_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(autopar.Error, match="torchrun is not supported"):
        Twins()


def weights_are_those_of_rank_0(rank):
    model = regression(nn.Linear(6, 3).requires_grad_(False), nn.BatchNorm1d(3).eval())
    twins = Twins(model)
    for tensor in model.state_dict().values() if rank else ():
        tensor.add_(1)
    twins.wrap()
    twins.step().assert_alike()
    nn.init.constant_(model.net[1].bias, 1 + rank)
    nn.init.ones_(twins.twin.net[1].bias)
    twins.step(2)
    if rank == 1:  # each process has all of this model, and so reads it alone
        assert_same_state(twins.trainer.state_dict(), twins.twin.state_dict())
    twins.step()
    if rank == 0:
        twins.trainer.close()
        twins.assert_alike()


def a_split_weight_is_read_after_a_gather(rank, folder):
    twins = Twins(zero=3).step()
    if rank == 0:
        with pytest.raises(autopar.Error, match=r"other processes hold.*trainer.gather\(\)"):
            twins.model.state_dict()
    twins.model.load_state_dict(twins.twin.state_dict())
    twins.step().trainer.gather()
    if rank == 0:
        twins.assert_alike()
    twins.change(lambda m, o: m.net[0].requires_grad_(False)).step()
    twins.trainer.save(folder)
    twins.trainer.load(folder)
    twins.change(lambda m, o: m.requires_grad_(True)).step(2).trainer.close()
    twins.assert_alike()


def a_read_that_waits_says_why(rank, folder):
    trainer, mark = Twins(zero=3).step().trainer, Path(folder) / "warned"
    autopar.peers.PATIENCE_SECONDS = 0
    if rank == 0:
        with mock.patch("warnings.warn", lambda text, _: mark.write_text(text)):
            trainer.state_dict()
        assert "rank 0 waits in state_dict() for the other processes" in mark.read_text()
    else:
        while not (mark.exists() and mark.read_text()):
            time.sleep(0.01)
        trainer.state_dict()
    autopar.peers.PATIENCE_SECONDS = 10
    trainer.close()


def what_differs_is_refused_everywhere(rank):
    twins = Twins(regression(nn.Linear(6, 3), nn.Dropout()).eval()).step()
    trainer, batches = twins.trainer, regression_batches(2)
    with pytest.raises(autopar.Error, match="'x' differs between rank 1 and rank 0"):
        trainer.step(**batches[rank])
    twins.optimizer.param_groups[0]["eps"] += rank
    with pytest.raises(autopar.Error, match="'optimizer.groups' differs"):
        trainer.step(**batches[0])
    twins.optimizer.param_groups[0]["eps"] = twins.twin_optimizer.param_groups[0]["eps"]
    with pytest.raises(autopar.Error, match="lacks the tensor" if rank else "process of rank 1"):
        trainer.step(**{} if rank else batches[0])
    with pytest.raises(autopar.Error, match="in the same order"):
        trainer.step(**batches[0]) if rank else trainer.gradients()
    twins.model.train(rank == 0)
    with pytest.raises(autopar.Error, match="differ in their model's mode"):
        trainer.step(**batches[0])
    twins.model.eval()
    twins.step(2).assert_alike()
    trainer.close()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    own = int(os.environ["OMPI_COMM_WORLD_RANK"])
    weights_are_those_of_rank_0(own)
    a_split_weight_is_read_after_a_gather(own, sys.argv[1])
    a_read_that_waits_says_why(own, sys.argv[1])
    what_differs_is_refused_everywhere(own)
    print(f"<done {own}>")
