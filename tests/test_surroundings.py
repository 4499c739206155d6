"""Runs go on, or say why not, whatever state the process and the machine are in."""

import logging
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from llvmlite import binding
from makers import untrained

import cachestate as cs
from cachestate.util import compilation as compiling
from cachestate.util import vector_code
from cachestate.util.budget import Budget

SIZES = {"steps": 3, "width": 4, "heads": 1, "blocks": 1, "max_length": 3}
COUNTER = """
import time, torch
time.sleep(0.1)
from helper import PERIOD
time.sleep(0.1)
vocab = ["0", "1", "<bos>"]
def model(ids):
    return ((ids == 1).cumsum(1) % PERIOD == 0) * 2.0 - 1
"""


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_needs_no_gradients_from_its_caller(mode):
    usual = cs.train("zoo:parity", **SIZES).weights
    with mode():
        found = cs.train("zoo:parity", **SIZES).weights
        assert not torch.is_grad_enabled()
    assert all(torch.equal(found[name], usual[name]) for name in usual)


def test_an_unknown_setting_of_training():
    with pytest.raises(cs.Error, match="no setting layers; the settings are .*blocks"):
        cs.train("zoo:parity", layers=2)


def test_each_script_gets_the_files_beside_it(tmp_path, monkeypatch):
    for period in 2, 3, 4:
        (tmp_path / str(period)).mkdir()
        (tmp_path / f"{period}/helper.py").write_text(f"PERIOD = {period}")
        (tmp_path / f"{period}/model.py").write_text(COUNTER)
    monkeypatch.syspath_prepend(tmp_path / "4")
    import helper

    try:
        with ThreadPoolExecutor(2) as pool:
            models = list(pool.map(cs.load_model, [tmp_path / "2/model.py", tmp_path / "3/model.py"]))
        assert [cs.extract(model, max_length=8).states for model in models] == [2, 3]
        assert sys.modules["helper"] is helper
    finally:
        del sys.modules["helper"]


def test_a_sweep_whose_workers_are_gone_says_so_and_keeps_its_rows(refused, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("cachestate.cli.sweep.DESERTED_SECONDS", 1)
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    local |= {"silence_logs": logging.CRITICAL}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **local) as workers:
        from cachestate.cli import sweep

        add_row = sweep.add_row

        def then_lose_them(*arguments):
            add_row(*arguments)
            workers.scale(0)

        monkeypatch.setattr(sweep, "add_row", then_lose_them)
        monkeypatch.setattr(sweep, "extract_row", lambda model, options: time.sleep(0.5) or {"states": "2"})
        line = refused("sweep", *"abcdefghij", "--out", "t.csv", "--scheduler", workers.scheduler_address)
    assert "no worker is left" in line and 2 <= len(Path("t.csv").read_text().splitlines()) < 11


def test_compiling_goes_on_without_its_helper(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    with compiling.helped_by("cachestate"):
        compiling.on_compiling()
        assert cs.verify("zoo:parity", max_length=4).ok


def test_the_kernel_is_compiled_without_a_list_of_the_processors_features(monkeypatch):
    def fails():
        raise RuntimeError("failed to get host cpu features.")

    model = untrained(0, width=14, normalization_type="LNPre", act_fn="silu")
    usual = cs.extract(model, fit="exact")
    monkeypatch.setattr(binding, "get_host_cpu_features", fails)
    monkeypatch.setattr("cachestate.backends.mixed_precision.SMALL_RANGE", 0)
    vector_code.registers.cache_clear()
    try:
        result = cs.extract(model, fit="exact")
    finally:
        vector_code.registers.cache_clear()
    assert result.automaton == usual.automaton and result.report["rechecked_below"]


def test_a_run_that_starts_again_keeps_to_its_budget(monkeypatch):
    from cachestate.pipeline import run as inquiry

    given, inquire = [], inquiry._inquiry

    def spends_half_and_fails_once(mixed, options, expected, budget, executor):
        given.append(budget.work)
        if len(given) == 1:
            budget.spend(budget.work / 2)
            raise inquiry.PrecisionError
        return inquire(mixed, options, expected, budget, executor)

    monkeypatch.setattr(inquiry, "_inquiry", spends_half_and_fails_once)
    with pytest.warns(cs.Notice, match="float32"):
        cs.extract(untrained(0, length=3))
    assert given[1] == given[0] / 2


def test_the_words_that_the_prover_runs_are_charged(monkeypatch):
    from makers import backend_for

    from cachestate.proof.prover import Prover
    from cachestate.tasks.conditions import conditions_of

    def spent():
        backend, budget = backend_for(untrained(0, blocks=1, outputs="uv")), Budget(1e13)
        Prover(backend, conditions_of(backend.task, cs.Automaton("01", [[0, 0]], ["u"])), 8).advance(8, budget)
        return 1e13 - budget.work

    usual = spent()
    monkeypatch.setattr("cachestate.proof.margins.passes_work", lambda *sizes: 1e11)
    assert spent() > usual + 1e11 / 2


def test_a_job_that_cannot_be_pickled_is_done_in_this_process():
    pytest.importorskip("distributed")
    from cachestate.util.dask_executor import DaskExecutor

    lock = threading.Lock()
    workers = DaskExecutor(SimpleNamespace(status="running"), 2)
    with pytest.warns(cs.Notice, match="cannot be sent to the workers"):
        assert list(workers.answers(lambda part: (part, lock.locked()), [1, 2], Budget())) == [(1, False), (2, False)]
