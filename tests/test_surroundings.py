"""Runs go on, or say why not, whatever state the process and the machine are in."""

import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from llvmlite import binding
from makers import backend_for, untrained

import cachestate as cs
from cachestate.backends.mixed_precision import MixedPrecisionBackend, PrecisionError
from cachestate.backends.reference import ReferenceBackend
from cachestate.pipeline.run import run_once, run_pipeline
from cachestate.tasks.options import Options
from cachestate.util import compilation, vector_code
from cachestate.util.budget import Budget
from cachestate.verification.schedule import Schedule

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
    monkeypatch.setattr("cachestate.util.dask_executor.NO_WORKER_SECONDS", 1)
    scripts = [Path(f"{name}.py") for name in "abcdefghij"]
    for script in scripts:
        script.write_text("import time\n\ntime.sleep(0.5)\n")
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    local |= {"silence_logs": logging.CRITICAL}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **local) as workers:
        monkeypatch.setattr("os.fsync", lambda file: workers.scale(0))  # as the first row is written
        line = refused("sweep", *scripts, "--out", "t.csv", "--scheduler", workers.scheduler_address)
    assert "no worker is left" in line and 2 <= len(Path("t.csv").read_text().splitlines()) < 11


def test_compiling_goes_on_without_its_helper(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    with compilation.precompiling("cachestate"):
        compilation.on_compiling()
        assert cs.verify("zoo:parity", max_length=4).ok


def test_the_kernel_is_compiled_without_a_list_of_the_processors_features(monkeypatch):
    def fails():
        raise RuntimeError("failed to get host cpu features.")

    model = untrained(0, width=14, normalization_type="LNPre", act_fn="silu")
    usual = cs.extract(model, fit="exact")
    monkeypatch.setattr(binding, "get_host_cpu_features", fails)
    vector_code.registers.cache_clear()
    try:
        result = cs.extract(model, fit="exact", schedule=Schedule(float32_from=0))
    finally:
        vector_code.registers.cache_clear()
    assert result.automaton == usual.automaton and result.report["rechecked_below"]


def test_a_run_that_starts_again_keeps_to_its_budget():
    whole, left = Budget(1e12), []

    class SpendsHalfAndFails(MixedPrecisionBackend):
        def trie_logits(self, prefixes, suffixes, budget):
            budget.spend(whole.work - 5e11)
            raise PrecisionError

        def without_float32(self):
            return NotesWhatIsLeft(self.exact)

    class NotesWhatIsLeft(MixedPrecisionBackend):
        def trie_logits(self, prefixes, suffixes, budget):
            of_run = budget
            while of_run.parent is not whole:
                of_run = of_run.parent
            left.append((of_run.work, whole.work))
            return super().trie_logits(prefixes, suffixes, budget)

    backend = SpendsHalfAndFails(backend_for(untrained(0, length=3)))
    with pytest.warns(cs.Notice, match="float32"):
        run_pipeline(run_once, backend, Options(engine="tree"), [], Schedule(extraction_share=1), whole)
    assert left[0][0] == left[0][1] == pytest.approx(5e11, rel=1e-3)  # the empty word has been run meanwhile


def test_the_words_that_the_prover_runs_are_charged():
    from cachestate.proof.prover import Prover
    from cachestate.tasks.conditions import conditions_of

    class WithCostlyWords(ReferenceBackend):
        def words_work(self, count, length):
            return 1e11

    def spent(kind):
        reference, budget = backend_for(untrained(0, blocks=1, outputs="uv")), Budget(1e13)
        backend = kind(**{field.name: getattr(reference, field.name) for field in fields(reference)})
        Prover(backend, conditions_of(backend.task, cs.Automaton("01", [[0, 0]], ["u"])), 8).advance(8, budget)
        return 1e13 - budget.work

    assert spent(WithCostlyWords) > spent(ReferenceBackend) + 1e11 / 2


def test_a_job_that_cannot_be_pickled_is_done_in_this_process():
    pytest.importorskip("distributed")
    from cachestate.util.dask_executor import DaskExecutor

    lock = threading.Lock()
    workers = DaskExecutor(SimpleNamespace(status="running"), 2)
    with pytest.warns(cs.Notice, match="cannot be sent to the workers"):
        assert list(workers.answers(lambda part: (part, lock.locked()), [1, 2], Budget())) == [(1, False), (2, False)]
