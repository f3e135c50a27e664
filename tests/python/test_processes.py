"""Under a launcher the processes agree or raise, and none waits in vain."""

import copy
import os
import sys
import time
from pathlib import Path
from unittest import mock

import autopar
import pytest
import torch
from eager import Loss, Twins, adamw, assert_same_state, eager_step, regression, regression_batches
from safetensors.torch import load_file, save_file
from test_modules import run_command
from torch import nn

LAUNCHERS = {
    "mpirun": [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "-np",
        "2",
        sys.executable,
        "-B",
    ],
    "torchrun": [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ],
}


@pytest.mark.parametrize("name", LAUNCHERS)
def test_two_processes(name, tmp_path):
    """One launch runs them all, since it takes seconds to start."""
    output = run_command(*LAUNCHERS[name], __file__, tmp_path, name)
    assert "<done 0>" in output and "<done 1>" in output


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


def a_call_that_the_others_await_in_a_barrier_raises(rank):
    twins = Twins(zero=3, timeout=60).step()
    (batch,) = regression_batches(1)
    for call in twins.trainer.state_dict, lambda: twins.trainer.step(**batch):
        if rank == 0:
            with pytest.raises(autopar.Error, match="rank 1 waits in torch.distributed"):
                call()
        torch.distributed.barrier()
    twins.step().trainer.close()
    twins.assert_alike()


def what_differs_is_refused_everywhere(rank):
    twins = Twins(regression(nn.Linear(6, 3), nn.Dropout()).eval()).step()
    trainer, batches = twins.trainer, regression_batches(2)
    with pytest.raises(autopar.Error, match="'x' differs between rank 1 and rank 0.*local_batches"):
        trainer.step(**batches[rank])
    with pytest.raises(autopar.Error, match="shapes of their batches.*local_batches"):
        trainer.step(**{name: x[rank:] for name, x in batches[0].items()})
    twins.optimizer.param_groups[0]["eps"] += rank
    with pytest.raises(autopar.Error, match="optimizer's settings or counts differ"):
        trainer.step(**batches[0])
    twins.optimizer.param_groups[0]["eps"] = twins.twin_optimizer.param_groups[0]["eps"]
    with pytest.raises(autopar.Error, match="is a ndarray" if rank else "process of rank 1"):
        trainer.step(**batches[0] | ({"x": batches[0]["x"].numpy()} if rank else {}))
    with pytest.raises(autopar.Error, match="in the same order"):
        trainer.step(**batches[0]) if rank else trainer.gradients()
    twins.model.train(rank == 0)
    with pytest.raises(autopar.Error, match="differ in their model's mode"):
        trainer.step(**batches[0])
    twins.model.eval()
    twins.step(2).assert_alike()
    trainer.close()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 5)

    def forward(self, ids, labels):
        logits = self.head(self.table(ids))
        return {"loss": nn.functional.cross_entropy(logits.mT, labels), "logits": logits}


def tagged(rows, length):
    return {"ids": torch.randint(9, (rows, length)), "labels": torch.randint(5, (rows, length))}


def each_process_gives_its_own_rows(rank):
    twin, pad = copy.deepcopy(model := Tagger()), {"ids": 0, "labels": -100}
    examples, optimizer = [tagged(2, 3), tagged(3, 4)], adamw(twin)
    trainer = autopar.parallelize(
        model,
        examples[rank],
        optimizer=adamw(model),
        mesh={"dp": 2},
        zero=3,
        local_batches=True,
        pad=pad,
        outputs=["logits"],
    )
    assert (trainer.data_rank, trainer.data_ranks) == (rank, 2)
    for shapes in [(3, 5), (3, 2)], [(1, 3), (4, 6)], [(0, 2), (2, 4)]:
        parts, length = [tagged(*x) for x in shapes], max(x[1] for x in shapes)
        whole = {
            name: torch.cat(
                [
                    nn.functional.pad(x[name], (0, length - x[name].shape[1]), value=value)
                    for x in parts
                ]
            )
            for name, value in pad.items()
        }
        logits = twin.head(twin.table(parts[rank]["ids"]))
        torch.testing.assert_close(trainer.evaluate(**parts[rank])["logits"], logits)
        wanted = eager_step(Loss(lambda m, **x: twin(**x)["loss"]), optimizer, whole)
        assert trainer.step(**parts[rank]) == pytest.approx(wanted, abs=1e-5)
        torch.testing.assert_close(trainer.outputs["logits"], logits)
    with pytest.raises(autopar.Error, match="rank 1 calls close.*ended early"):
        trainer.close() if rank else trainer.step(**tagged(2, 3))


def those_of_one_data_rank_give_the_same(rank):
    twins = Twins(mesh={"tp": 2}, shard={"net.0.weight": ("tp", None)}, local_batches=True).step()
    assert (twins.trainer.data_rank, twins.trainer.data_ranks) == (0, 1)
    with pytest.raises(autopar.Error, match="must give the same rows"):
        twins.trainer.step(**regression_batches(2)[rank])
    twins.step().trainer.close()
    twins.assert_alike()


def a_model_on_meta_is_never_whole(rank, folder):
    twin, (batch,) = regression(), regression_batches(1)
    save_file(twin.state_dict(), source := Path(folder) / f"{rank}.safetensors")
    with torch.device("meta"):
        model = regression()
    with autopar.parallelize(
        model, batch, optimizer=adamw(model), mesh={"dp": 2}, zero=3, weights=source
    ) as trainer:
        assert trainer.step(**batch) == pytest.approx(eager_step(twin, adamw(twin), batch))
        trainer.save_pretrained(Path(folder) / "saved")
    with pytest.raises(autopar.Error, match="cannot be had"):
        model.state_dict()
    saved = load_file(Path(folder) / "saved/model.safetensors")
    torch.testing.assert_close(saved, dict(twin.state_dict()))


def the_trainer_of_transformers_takes_all_their_batches(rank, folder):
    from test_hf_trainer import assert_as_transformers

    assert_as_transformers(Path(folder), processes=2, gradient_accumulation_steps=2)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    own = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["RANK"])
    a_split_weight_is_read_after_a_gather(own, sys.argv[1])
    what_differs_is_refused_everywhere(own)
    each_process_gives_its_own_rows(own)
    torch.manual_seed(0)
    if sys.argv[2] == "mpirun":
        weights_are_those_of_rank_0(own)
        a_read_that_waits_says_why(own, sys.argv[1])
        those_of_one_data_rank_give_the_same(own)
        a_model_on_meta_is_never_whole(own, sys.argv[1])
    else:
        # Both use the group that transformers makes. A second one would find the addresses of the
        # first in torchrun's store.
        the_trainer_of_transformers_takes_all_their_batches(own, sys.argv[1])
        a_call_that_the_others_await_in_a_barrier_raises(own)
        torch.distributed.destroy_process_group()
    print(f"<done {own}>")
