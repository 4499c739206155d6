"""Budgets count work, so the clock changes nothing unless it is asked to. These tests use a clock of their own."""

import itertools
import json
from pathlib import Path

import numba
import pytest
from test_trained import RING

import cachestate as cs
from cachestate.util import clock
from cachestate.util.budget import Budget, generator
from cachestate.verification.schedule import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
TWO_BLOCKS = RING.parent / "two_blocks.pt"


def slow_clock(monkeypatch, step):
    """Each look at it takes `step` seconds."""
    ticks = itertools.count(0, step)
    monkeypatch.setattr(clock, "now", lambda: next(ticks))
    return ticks


@pytest.mark.parametrize("flags", [[], ["--expect", "zoo:ring", "--certificate", "c.json"]])
def test_a_busy_machine_gives_the_same_bytes(run, monkeypatch, flags):
    schedule, outputs = Schedule(seconds=0.3, certify_seconds=0.2, expect_seconds=0.2), []
    for step in 1e-9, 3600:
        slow_clock(monkeypatch, step)
        printed = run(
            "extract", RING, "--report", "r.json", "--out", "a.dot", "--plot", "p.svg", *flags, schedule=schedule
        )
        outputs.append([printed, *(path.read_bytes() for path in sorted(Path().iterdir()))])
    report = json.loads(Path("r.json").read_text())
    assert outputs[0] == outputs[1]
    assert report["stopped"] == "difference" and not report["capped"] and 0 < report["agreement"][-1]["samples"] < 2000


def test_more_seconds_buy_more_work(monkeypatch):
    slow_clock(monkeypatch, 1e-9)
    reports = [cs.extract(RING, seconds=seconds).report for seconds in (0.3, 2)]
    assert reports[0]["covered_length"] < reports[1]["covered_length"] and not any(r["capped"] for r in reports)


@pytest.mark.parametrize("command", [cs.extract, cs.explain])
def test_seconds_cap_the_whole_command(monkeypatch, command):
    """Once the clock has run out, no further batch goes through the model."""
    ticks, late_batches = slow_clock(monkeypatch, 1), []
    pay = Budget.spend
    monkeypatch.setattr(Budget, "spend", lambda *given: late_batches.append(next(ticks) > 42) or pay(*given))
    report = command(RING, expect="zoo:ring", seconds=40).report
    assert report["capped"] and late_batches and not any(late_batches) and report["expect"]["status"] != "agrees"
    assert command is cs.extract or any("the time limit was reached" in note for note in report["left_out"])


def test_compiling_is_not_charged(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(clock, "time", type("Time", (), {"monotonic": staticmethod(lambda: 1000 * next(ticks))}))
    monkeypatch.setattr(clock, "_PAUSES", type(clock._PAUSES)())
    numba.njit(lambda x: x + 1)(1)
    looks = next(ticks)
    assert looks >= 2 and clock.now() == 1000 * (looks + 1) - 1000 * (looks // 2)


def test_a_part_spends_from_the_whole_and_leaves_it_the_rest():
    whole = Budget(work=100)
    part = whole.part(0.3)
    part.spend(10)
    assert (part.work, whole.work, whole.part(0.5).work, part.is_spent()) == (20, 90, 45, False)
    part.spend(25)
    assert part.is_spent() and not whole.is_spent()


def test_each_stage_draws_its_own_numbers(monkeypatch):
    """The tree gets further with more seconds, and the sampled words stay the same."""
    slow_clock(monkeypatch, 1e-9)
    assert generator(0, "sampling").random() == generator(0, "sampling").random() != generator(0, "searching").random()
    sampled = [cs.extract(RING, max_length=12, seconds=seconds).agreement[-1] for seconds in (4, 8)]
    assert sampled[0] == sampled[1] and sampled[0].samples and sampled[0].share < 1


def test_the_exhaustive_test_gets_the_time_that_the_work_left(monkeypatch):
    def report(seconds, schedule):
        return cs.evaluate(TWO_BLOCKS, "zoo:even_pairs", max_length=23, seconds=seconds, schedule=schedule).report

    slow_clock(monkeypatch, 1e-9)  # a very fast machine
    monkeypatch.setattr("cachestate.verification.exhaustive.planner.MIN_TIMED_SECONDS", 0)
    schedule = Schedule().without("bounds")
    stages = tuple(stage for stage in schedule.label_stages if not stage.uses_spare_time)
    by_work, by_time = report(0.5, Schedule(label_stages=stages)), report(0.5, schedule)
    assert by_work["expect"]["exact_length"] < by_time["expect"]["exact_length"] == 23
    assert by_time["capped"] and not by_work["capped"] and not report(60, schedule)["capped"]
