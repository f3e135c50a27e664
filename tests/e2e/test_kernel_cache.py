"""Runs that share the kernel cache, and a machine with no compiler."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import QUICK_COMPILER, Autopar
from models import network

RUNS = 6


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "a cache; $(of) 'kernels'"
    monkeypatch.setenv("AUTOPAR_CACHE_DIR", str(folder))
    return folder


def run_together(autopar):
    """Returns how many times the compiler ran."""
    script = f'#!/bin/sh\necho >>builds\nsleep 0.2\nexec {shutil.which(QUICK_COMPILER)} "$@"\n'
    compiler = autopar.write(script, "counting compiler")
    compiler.chmod(0o700)
    program, counted = autopar.write(str(network())), Autopar(autopar.folder, str(compiler))
    with ThreadPoolExecutor(RUNS) as pool:
        shown = list(pool.map(lambda _: counted.succeed("run", program), range(RUNS)))
    assert shown == shown[:1] * RUNS
    return len((autopar.folder / "builds").read_text())


def test_runs_that_start_together_build_each_library_once(autopar, cache):
    builds = run_together(autopar)
    assert [entry.suffix for entry in cache.iterdir()] == [".so"] * builds
    assert all(path.stat().st_mode & 0o077 == 0 for path in (cache, *cache.iterdir()))


def test_pruning_takes_nothing_from_a_run_that_is_starting(autopar, cache, monkeypatch):
    monkeypatch.setenv("AUTOPAR_CACHE_MB", "0")
    run_together(autopar)
    shutil.rmtree(cache)
    autopar.succeed("run", "program.mlir")
    assert not list(cache.iterdir())


def test_only_running_needs_a_compiler(autopar, cache):
    program, bare = autopar.write(str(network())), Autopar(autopar.folder, "absent-cc")
    bare.succeed("compile", program, "-o", "plan")
    bare.succeed("explain", "plan")
    assert "need a C compiler, but 'absent-cc' was not found" in bare.refuse("run", "plan")
    assert not cache.exists()
