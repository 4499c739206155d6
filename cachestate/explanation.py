"""What `explain` gives its caller."""

import json
from dataclasses import dataclass
from typing import Any

from cachestate.analysis.explain_page import explain_page
from cachestate.analysis.findings import Findings, Studied, analyse
from cachestate.base.budget import Budget
from cachestate.base.files import PathLike, write_whole
from cachestate.base.pools import evaluating
from cachestate.question.runner import Reference
from cachestate.result import Result
from cachestate.run import Run
from cachestate.transformer.model import Transformer


@dataclass(frozen=True, repr=False)
class Explanation:
    result: Result
    _studied: Studied
    _findings: Findings
    _capped: bool

    @property
    def report(self) -> dict[str, Any]:
        """The extraction's report, with `summaries`, `level_sets`, `swap`, `probes`, `separation` and `left_out`."""
        report = self.result.report | json.loads(json.dumps(self._findings.report))
        return report | {"capped": report["capped"] or self._capped}

    def save(self, path: PathLike) -> None:
        """Write the page."""
        with evaluating():
            write_whole(path, explain_page(self._studied, self._findings))


def explain_run(model: Transformer, run: Run, result: Result, budget: Budget) -> Explanation:
    assert isinstance(run.runner, Reference)
    studied = Studied(model, run.runner, run.survey, result.automaton, run.extracted.standing, result.statement)
    findings = analyse(studied, run.options.seed, budget)
    return Explanation(result, studied, findings, budget.capped)
