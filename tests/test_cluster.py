"""One extraction on the workers of a Dask scheduler, all on this machine."""

import logging
import os
import signal
from dataclasses import replace

import numpy as np
import pytest
from makers import backend_for, nearly_tied
from schedules import AS_IF_LARGE

import cachestate as cs
from cachestate.proof.prover import Prover
from cachestate.tasks.conditions import conditions_of
from cachestate.util import dask_executor
from cachestate.util.budget import Budget
from cachestate.util.thread_pools import evaluating
from cachestate.verification.hypothesis import Hypothesis
from cachestate.verification.search.parallel import search

distributed = pytest.importorskip("distributed")
LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL, "memory_limit": 0}


@pytest.fixture
def small_parts(monkeypatch):
    """Gives the options with which the exhaustive test of a small model has many batches, each a task of its own."""
    monkeypatch.setattr(dask_executor.DaskExecutor, "part_work", 0)
    return {"memory": 0.001, "schedule": replace(AS_IF_LARGE, max_suffixes=2).without("bounds", "search")}


def before_submission(monkeypatch, number, action):
    """Gives a list that grows with each task."""
    submit, tasks = distributed.Client.submit, []

    def counted(client, *given, **settings):
        tasks.append(given)
        if len(tasks) == number:
            action(client)
        return submit(client, *given, **settings)

    monkeypatch.setattr(distributed.Client, "submit", counted)
    return tasks


def test_a_worker_is_killed_midway_and_the_answer_is_the_same(small_parts, monkeypatch, recwarn):
    model, options, automaton = nearly_tied(2, 13)
    options |= small_parts
    alone = cs.extract(model, **options, expect=automaton)
    assert alone.expect.exact_length >= 11

    def kill_one(client):
        os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)

    tasks = before_submission(monkeypatch, 20, kill_one)
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **LOCAL) as local:
        shared = cs.extract(model, **options, expect=automaton, scheduler=local.scheduler_address)
    assert len(tasks) > 25 and shared.report == alone.report
    assert not any("in this process" in str(warning.message) for warning in recwarn)


def test_without_any_worker_left_the_rest_is_done_here(small_parts, monkeypatch):
    model, options, automaton = nearly_tied(2, 11)
    options |= small_parts
    monkeypatch.setattr(dask_executor, "NO_WORKER_SECONDS", 0.5)
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, processes=False, protocol="tcp", **LOCAL) as local:
        before_submission(monkeypatch, 3, lambda client: local.sync(local.workers[0].close))
        with pytest.warns(cs.Notice, match="done in this process"):
            shared = cs.extract(model, **options, expect=automaton, scheduler=local.scheduler_address)
    assert shared.expect == cs.extract(model, **options, expect=automaton).expect


def test_a_search_is_shared_out_by_prefixes(monkeypatch):
    model, options, automaton = nearly_tied(2)
    wanted = cs.extract(model, **options, expect=automaton).expect.counterexample
    tasks = before_submission(monkeypatch, 0, None)
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=3, processes=False, protocol="tcp", **LOCAL) as local,
        dask_executor.executor_for(local.scheduler_address) as executor,
        evaluating(),
    ):
        backend = backend_for(model, **options)
        spec = Hypothesis.of(backend.task, automaton)
        found = search(backend, spec, (4, 9), None, executor, Budget(1e11), np.random.default_rng(0))
    assert min((refuted.word for refuted in found), key=len) == wanted
    shares = [prefixes.tolist() for _, _, (prefixes, _) in tasks[1:]]
    assert len(shares) == 3 and sorted(sum(shares, [])) == [[0, 0], [0, 1], [1, 0], [1, 1]]


def test_a_scheduler_that_is_of_no_use_is_named(refused, short_wait):
    nearly_tied(0)[0].save("m.pt")
    with distributed.LocalCluster(n_workers=0, processes=False, protocol="tcp", **LOCAL) as local:
        address = local.scheduler_address
        assert "has no workers" in refused("extract", "m.pt", "--scheduler", address)
    assert "cannot be reached" in refused("extract", "m.pt", "--scheduler", "no such:// address")


@pytest.mark.parametrize("seed", range(3))
def test_the_cases_of_a_proof_are_shared_out(seed, monkeypatch):
    """Every round is sent. A proof needs splits here, since the least margin is near 0."""
    model, options, automaton = nearly_tied(seed, 9)
    backend = backend_for(model, **options)
    conditions = conditions_of(backend.task, automaton)
    monkeypatch.setattr(dask_executor.DaskExecutor, "part_work", 1)
    tasks = before_submission(monkeypatch, 0, None)
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, processes=False, protocol="tcp", **LOCAL) as local,
        dask_executor.executor_for(local.scheduler_address) as executor,
        evaluating(),
    ):
        results = [Prover(backend, conditions, 9, where).advance(9, Budget(1e12)) for where in (executor, None)]
    shared, alone = results
    longest = len(alone.suspect) - 1 if alone.suspect else 9
    assert len(tasks) > 9 and len(shared.suspect or ()) == len(alone.suspect or ())
    assert all(shared.margins[length] == pytest.approx(alone.margins[length]) for length in range(1, longest + 1))
    assert shared.hints.up_to(longest).rounds[0].cases == alone.hints.up_to(longest).rounds[0].cases
