"""parallelize(target="cuda"). test_cuda.py runs this on the stand-ins, and gpu-check on GPUs."""

import copy
import ctypes
from unittest import mock

import autopar
import pytest
import torch
from eager import adamw, assert_trains_alike, regression, regression_batches

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")


def replayed(trainer):
    return [step.get("replayed", False) for step in trainer.report()["steps"]]


def test_f32_trains_as_in_pytorch():
    trainer = assert_trains_alike(regression(), regression_batches(), target="cuda")
    assert replayed(trainer) == [False, True, True, True, True]


@pytest.mark.parametrize("mesh", [None, {"dp": 2, "tp": 2}], ids=str)
def test_llama_trains_in_bf16_through_cudnn_and_a_graph(mesh):
    """It must be about as close to f32 as PyTorch's own autocast is."""
    pytest.importorskip("transformers")
    import hugging_face

    model = hugging_face.llama(initializer_range=0.05)
    start = copy.deepcopy(model.state_dict())
    batches = [hugging_face.text_batch() for _ in range(4)]

    def sgd(each):
        return torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9)

    def eager(casts):
        twin, losses = copy.deepcopy(model), []
        optimizer = sgd(twin)
        for batch in batches:
            with torch.autocast("cpu", torch.bfloat16, enabled=casts):
                loss = twin(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses, twin.state_dict()

    (losses, exact), (_, rounded) = eager(False), eager(True)
    shard = hugging_face.MODELS["llama"][2] | dict.fromkeys(batches[0], ("dp", None))
    shard["lm_head.weight"] = hugging_face.ROWS
    strategy = {"mesh": mesh, "shard": shard} if mesh else {}
    trainer = autopar.parallelize(
        model, batches[0], optimizer=sgd(model), target="cuda", amp="bf16", **strategy
    )
    assert [trainer.step(**batch) for batch in batches] == pytest.approx(losses, rel=2e-3)

    for name, trained in trainer.state_dict().items():
        change = (exact[name] - start[name]).norm()
        error, theirs = ((each - exact[name]).norm() for each in (trained, rounded[name]))
        assert error <= min(2 * theirs, 0.05 * change), name
    assert replayed(trainer) == [False, True, True, True]
    for rank in trainer.report()["ranks"]:
        assert rank["library_calls"]["attention"] == 2 * model.config.num_hidden_layers


@needs_cuda
def test_tensors_stay_on_their_gpu_in_the_order_of_the_current_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        model, twin = (model := regression()).cuda(), copy.deepcopy(model).cpu()
        batches = regression_batches()
        wanted = autopar.parallelize(twin, batches[0], optimizer=adamw(twin))
        on_gpu = {name: x.cuda() for name, x in batches[0].items()}
        trainer = autopar.parallelize(model, on_gpu, optimizer=adamw(model), target="cuda")
        for batch in batches:
            torch.cuda._sleep(10**7)
            # Strided, and not yet written when the step begins.
            on_gpu = {name: (x.cuda(non_blocking=True).T * 1).T for name, x in batch.items()}
            assert trainer.step(**on_gpu) == pytest.approx(wanted.step(**batch), abs=1e-4)
        for name, x in trainer.state_dict(device="cuda").items():
            assert x.is_cuda
            torch.testing.assert_close(x.cpu(), wanted.state_dict()[name], atol=1e-4, rtol=0)


class OnGpu(torch.Tensor):
    """What a PyTorch without CUDA can show of a GPU's tensor."""

    is_cuda = True


@pytest.fixture
def lend_from_gpu(monkeypatch):
    """Makes DLPack describe a copy on GPU 0, as if on GPU `lend_from_gpu.ordinal`."""
    driver, export = ctypes.CDLL("libcuda.so.1"), torch.utils.dlpack.to_dlpack

    def lend(tensor):
        context, copy = ctypes.c_void_p(), ctypes.c_uint64()
        data, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
        assert not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        assert not driver.cuCtxSetCurrent(context)
        assert not driver.cuMemAlloc_v2(ctypes.byref(copy), size)
        assert not driver.cuMemcpyHtoDAsync_v2(
            copy, data, size, ctypes.c_void_p(1)
        )  # the default stream
        capsule = export(tensor)
        address = autopar.dlpack._address_in(capsule, b"dltensor")
        ctypes.c_uint64.from_address(address).value = copy.value
        (ctypes.c_int * 2).from_address(address + 8)[:] = 2, lend.ordinal  # kDLCUDA
        lend.calls += 1
        return capsule

    lend.ordinal = lend.calls = 0
    monkeypatch.setattr(torch.utils.dlpack, "to_dlpack", lend)
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "default_stream", mock.Mock())
    return lend


@pytest.mark.skipif(torch.cuda.is_available(), reason="the test above has real tensors")
def test_a_batch_is_taken_by_dlpack_and_one_on_another_gpu_changes_nothing(lend_from_gpu):
    model, batches = regression(), regression_batches()
    twin = copy.deepcopy(model)
    wanted = autopar.parallelize(twin, batches[0], optimizer=adamw(twin))
    trainer = autopar.parallelize(model, batches[0], optimizer=adamw(model), target="cuda")
    for batch in batches:
        on_gpu = {name: x.as_subclass(OnGpu) for name, x in batch.items()}
        lend_from_gpu.ordinal = 1
        with pytest.raises(autopar.Error, match="'x': it is on GPU 1, but"):
            trainer.step(**on_gpu)
        lend_from_gpu.ordinal = lend_from_gpu.calls = 0
        assert trainer.step(**on_gpu) == pytest.approx(wanted.step(**batch), abs=1e-5)
        assert lend_from_gpu.calls == len(batch)
