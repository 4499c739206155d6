"""What `explain` gives its caller."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

from cachestate.analysis.beliefs import Geometry, geometry_of
from cachestate.analysis.explain_page import explain_page
from cachestate.analysis.findings import NOTHING_FOUND, Studied, Subject, analyse
from cachestate.analysis.futures_page import futures_page
from cachestate.analysis.probes import untrained_twin
from cachestate.automata.formats import PICTURES
from cachestate.automata.machine import Weighted
from cachestate.base.budget import WORK_PER_SECOND, Budget, Late, generator, why_late
from cachestate.base.errors import LimitError, notify
from cachestate.base.files import PathLike, write_whole
from cachestate.base.pools import evaluating
from cachestate.diagnosis import LOW_RANK
from cachestate.futures_run import FuturesRun, fit_hidden
from cachestate.question.runner import Reference
from cachestate.result import Result
from cachestate.run import SECONDS, Run
from cachestate.transformer.model import Transformer

BELIEFS_SHARE = 0.4  # of what --seconds has left


@dataclass(frozen=True, repr=False)
class Explanation:
    result: Result
    _findings: dict[str, Any]
    _page: Callable[[], str]
    _capped: bool

    def __repr__(self) -> str:
        return f"Explanation({self.result!r})"

    def __str__(self) -> str:
        return self.result.statement

    def _repr_html_(self) -> str:
        """The page, in a frame of its own."""
        with evaluating():
            page = escape(self._page())
        return f'<iframe srcdoc="{page}" sandbox="allow-scripts" style="width:100%;height:50rem;border:0"></iframe>'

    @property
    def report(self) -> dict[str, Any]:
        """The extraction's report, and what the analyses found."""
        report = self.result.report | json.loads(json.dumps(self._findings))
        return report | {"capped": report["capped"] or self._capped}

    def save(self, path: PathLike) -> None:
        """Write the page."""
        if Path(path).suffix.lower() in PICTURES:
            notify(f"{path} will hold the page, which is HTML; `extract` draws the automaton")
        with evaluating():
            write_whole(path, self._page())


@evaluating()
def explain_run(name: str, model: Transformer, run: Run | FuturesRun, result: Result, budget: Budget) -> Explanation:
    assert isinstance(run.runner, Reference)
    values, geometry, left_out = _beliefs(model, run, result, budget.part(BELIEFS_SHARE))
    beliefs = {"beliefs": geometry.report if geometry else None}
    if isinstance(run, FuturesRun):
        page = partial(futures_page, name, result.statement, run.machine, values, geometry, left_out)
        return Explanation(result, NOTHING_FOUND | beliefs | {"left_out": left_out}, page, budget.capped)
    held = [run.extracted, *run.expected][-1]
    subject = Subject(held.subject.automaton, held.standing, bool(run.expected), held.question)
    is_a_list = not run.fitted.cover.moves_fixed and run.survey.length == result.max_length  # no word has tested it
    fits = result.fits and not is_a_list
    studied = Studied(model, run.runner, run.survey, result.automaton, fits, subject, run.options.max_length)
    findings = analyse(studied, run.options.seed, budget)
    findings = replace(
        findings, report=findings.report | beliefs | {"left_out": left_out + findings.report["left_out"]}
    )
    return Explanation(
        result,
        findings.report,
        partial(explain_page, name, result.statement, studied, findings, geometry),
        budget.capped,
    )


def _beliefs(
    model: Transformer, run: Run | FuturesRun, result: Result, budget: Budget
) -> tuple[list[float], Geometry | None, list[str]]:
    """The singular values, the geometry, and why that is left out. It is for a model that is read by its probabilities,
    or whose labels hide a low rank."""
    runner, options = run.runner, run.options
    is_low = result.diagnosis is not None and result.diagnosis.case == LOW_RANK
    if not (isinstance(runner, Reference) and (isinstance(run, FuturesRun) or runner.question.emissions or is_low)):
        return [], None, []
    try:
        if not isinstance(run, FuturesRun) or options.fit != "hidden":
            run = fit_hidden(run.scout, options, budget.within(work=SECONDS * WORK_PER_SECOND))
        values = run.spectrum.values.tolist() if run.spectrum else []
        if not isinstance(run.machine, Weighted) or not runner.has_cache:
            return values, None, ["Beliefs are left out: they take a causal model whose probabilities have a low rank."]
        twin = untrained_twin(model, options.seed, runner.device)
        geometry = geometry_of(runner, twin, run.machine, budget, generator(options.seed, "beliefs"))
        return values, geometry, [] if geometry else ["Beliefs are left out, since the prefixes have too few of them."]
    except Late:
        return result.singular_values, None, [f"Beliefs are left out, since {why_late()}."]
    except LimitError as error:
        return [], None, [f"Beliefs are left out: {error}."]
