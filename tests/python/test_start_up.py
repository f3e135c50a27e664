"""What keeps the first steps of a loop cheap: one trace, no decomposition, and few kernels."""

import ctypes
import os
import shutil
import sys
from unittest import mock

import autopar
import pytest
import torch
from autopar.importer import Inputs, trace_model
from autopar.importer.carried_state import are_same
from eager import Loss, Twins, assert_trains_alike
from hugging_face import bert, gpt2, llama, padded_batch
from test_loop import text
from torch import nn
from torch.export import ExportedProgram
from torch.nn import functional as F


def odds_and_ends():
    def loss(m, input_ids, attention_mask, labels):
        h = m.table(input_ids).to(torch.bfloat16).type_as(m.table.weight).transpose(-1, 1)
        is_kept = (attention_mask > 0) | (labels < 0) | input_ids.new_zeros((), dtype=torch.bool)
        with torch.autocast("cpu", enabled=False):
            h = F.dropout(h * is_kept[:, None], 0.5, False) * torch.tensor([2.0])
        return F.pad(h, (1, 2)).contiguous().reshape(-1).cumsum(0).mean()

    return Loss(loss, table=nn.Embedding(60, 4))


@pytest.mark.parametrize("make", [llama, lambda: bert(0.1), gpt2, odds_and_ends])
def test_renaming_gives_the_program_that_decomposition_does(make):
    model, inputs = make(), Inputs(padded_batch())
    with mock.patch.object(ExportedProgram, "run_decompositions", None):
        _, renamed = trace_model(model, inputs)
    with mock.patch.object(sys.modules["autopar.importer.capture"], "rename_ops", lambda _: False):
        _, decomposed = trace_model(model, inputs, is_checked=False)
    assert are_same(renamed, decomposed)


def test_padded_texts_take_one_trace_and_one_build_of_attention(monkeypatch, tmp_path):
    compiler, log = tmp_path / "cc", tmp_path / "log"
    real = shutil.which(os.environ["AUTOPAR_CC"])
    compiler.write_text(f'#!/bin/sh\ngrep -c "ap_attend(&" "$4" >> {log}\nexec {real} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("AUTOPAR_CC", os.fspath(compiler))
    monkeypatch.setenv("AUTOPAR_CACHE_DIR", os.fspath(tmp_path / "cache"))
    with mock.patch.object(torch.export, "export", wraps=torch.export.export) as export:
        assert_trains_alike(llama(num_hidden_layers=1), [text(4, n) for n in (17, 29)])
    assert export.call_count == 1
    assert sum(x != "0" for x in log.read_text().split()) == 1


def test_pytorchs_threads_do_not_spin_during_a_step():
    openmp = ctypes.CDLL(torch._C.__file__)
    if not hasattr(openmp, "kmp_get_blocktime"):
        pytest.skip("this OpenMP's threads fall asleep soon")
    twins = Twins()
    torch.set_num_threads(2)
    try:
        torch.ones(1 << 20).sum()
        twins.trainer.step(x=torch.ones(4, 6), y=torch.ones(4, 3))
        is_paused_already = openmp.omp_pause_resource_all(autopar.native.OMP_PAUSE_SOFT)
    finally:
        torch.set_num_threads(1)
    assert is_paused_already
