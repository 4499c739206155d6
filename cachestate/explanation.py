"""The `Explanation` that `explain` returns, and the step that runs the interpretability analyses to make it.

The analyses are shown on an HTML *page*. A *belief* is a weighted automaton's state vector after a prefix: for a hidden
Markov model, its distribution over hidden states. A *backend* computes the model's logits and activations. A `Run` is a
finished extraction, and its `schedule` has the default budgets. What it `learned` is an automaton `fitted` to the
model's answers, or *labels*, on all short words (the `observations`), or else a machine that was learned from
next-symbol probabilities.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

from cachestate.automata.formats import PICTURES
from cachestate.automata.machine import Weighted
from cachestate.backends.backend import Backend
from cachestate.backends.reference import ReferenceBackend
from cachestate.interpret.beliefs import BeliefGeometry, probe_beliefs
from cachestate.interpret.explain_page import Overview, explain_page
from cachestate.interpret.findings import EMPTY_REPORT, AnalysisInputs, Comparison, analyse
from cachestate.interpret.probes import untrained_twin
from cachestate.interpret.process_page import process_page
from cachestate.models.transformer import Transformer
from cachestate.pipeline.claims import claim_of
from cachestate.pipeline.diagnosis import LOW_RANK
from cachestate.pipeline.learning import learn_weighted
from cachestate.pipeline.model_run import AnyModel
from cachestate.pipeline.run import Run
from cachestate.pipeline.statement import about_failures, about_fit
from cachestate.result import Result
from cachestate.util.budget import WORK_PER_SECOND, Budget, OutOfTime, generator, why_out_of_time
from cachestate.util.errors import LimitError, as_flags, warn
from cachestate.util.files import PathLike, write_atomically
from cachestate.util.thread_pools import evaluating

BELIEFS_SHARE = 0.4  # of the remaining time, for learning a weighted automaton and probing for its beliefs


@dataclass(frozen=True, repr=False)
class Explanation:
    """An extracted machine, with analyses of how the model computes it.

    It prints as the result's `statement`, a summary in a few sentences. A notebook shows its HTML page.

    Attributes:
        result: The extraction, as `extract` would return it.
    """

    result: Result
    _findings: dict[str, Any]
    _page: Callable[[], str]
    _capped: bool  # whether the time limit cut an analysis short

    def __repr__(self) -> str:
        return f"Explanation({self.result!r})"

    def __str__(self) -> str:
        return self.result.statement

    def _repr_html_(self) -> str:
        """Return the page inside an iframe, for a notebook."""
        with evaluating():
            page = escape(self._page())
        return f'<iframe srcdoc="{page}" sandbox="allow-scripts" style="width:100%;height:50rem;border:0"></iframe>'

    @property
    def report(self) -> dict[str, Any]:
        """The extraction's report and the findings of the analyses, as JSON data.

        The findings include `mechanism` (how the model computes its state, in words), `replacement` (whether prefixes
        of one state have interchangeable key-value caches), `summaries` (a formula for each head's output), `probes`
        (linear probes for the state) and `wrong_word` (activation patching on a counterexample). `left_out` says what
        could not be measured. docs/reference.md lists all the keys.
        """
        report = self.result.report | json.loads(json.dumps(self._findings))
        return report | {"capped": report["capped"] or self._capped}

    def save(self, path: PathLike) -> None:
        """Write the HTML page.

        Args:
            path: The file to write. It is replaced atomically.

        Raises:
            Error: If the file cannot be written.
        """
        if Path(path).suffix.lower() in PICTURES:
            warn(f"{path} will hold the page, which is HTML; `extract` draws the automaton")
        with evaluating():
            write_atomically(path, self._page())


@evaluating()
def explain_run(name: str, model: AnyModel, run: Run, result: Result, budget: Budget) -> Explanation:
    """Run the analyses on a finished extraction. `name` is the page's name for the model."""
    learned, backend = run.learned, run.backend.exact  # runs the weights in float64, or else calls the user's model
    singular_values, geometry, left_out = _beliefs(model, backend, run, budget.part(BELIEFS_SHARE))
    beliefs = {"beliefs": geometry.report if geometry else None}
    if learned.fitted is None or learned.observations is None:  # the machine was learned from probabilities
        page = partial(process_page, name, result.statement, learned.machine, singular_values, geometry, left_out)
        return Explanation(result, EMPTY_REPORT | beliefs | {"left_out": left_out}, page, budget.capped)
    # The verification of the model against an automaton, its `hypothesis`: the last one that the user gave as a
    # specification (`run.expected`), or else the learned one (`run.extracted`).
    checked = run.main_by_labels
    assert checked.hypothesis is not None
    expected = next((machine for machine, own in run.expected if own is checked), None)
    comparison = Comparison(checked.hypothesis.automaton, checked.result, expected is not None, checked.task)
    # `cover` is the smallest automaton for the observations. If they leave its transitions undetermined (not
    # `moves_fixed`) although they reach the maximum length, then it only memorises the observed words.
    only_lists_words = not learned.fitted.cover.moves_fixed and learned.observations.length == backend.task.max_length
    inputs = AnalysisInputs(
        model=model,
        backend=backend,
        definitive=run.backend.definitive,  # runs the model's own forward pass
        observations=learned.observations,
        automaton=result.automaton,
        fits=result.fits and not only_lists_words,
        hypothesis=comparison,
        asked_length=run.options.length_limit,
    )
    findings = analyse(inputs, run.schedule, run.options.seed, budget)
    findings.report |= beliefs | {"left_out": left_out + findings.report["left_out"]}
    # A claim records on which words the model agrees with an automaton. `fits` says that a small automaton was found.
    computes = about_fit(claim_of(run, run.extracted), result.automaton.states, result.fits)
    if expected is not None and result.expect is not None and result.expect.isomorphic:
        computes += f" That automaton is {expected.name}."
    claim = claim_of(run, checked, expected)
    fails = about_failures(claim, "the automaton" if expected is None else expected.name)
    overview = Overview(name, computes, fails, result.statement, claim.input_text)
    return Explanation(
        result, findings.report, partial(explain_page, overview, inputs, findings, geometry), budget.capped
    )


def _beliefs(
    model: AnyModel, backend: Backend, run: Run, budget: Budget
) -> tuple[list[float], BeliefGeometry | None, list[str]]:
    """Return the Hankel matrix's singular values, the geometry of the beliefs, and the reason if it is left out.

    The geometry says how well a linear map of the residual stream predicts the beliefs. The singular values and the
    geometry are computed only if the machine was learned from probabilities, if each label stands for a next-symbol
    distribution (`emissions`), or if the labels fit no small automaton although the Hankel matrix has a low rank.
    """
    learned, options = run.learned, run.options
    has_low_rank = run.diagnosis is not None and run.diagnosis.case == LOW_RANK
    if not (learned.fitted is None or backend.task.emissions or has_low_rank):
        return [], None, []
    try:
        if learned.fit != "hidden":  # "hidden" means that the run has already tried to learn a weighted automaton
            learning = budget.within(work=run.schedule.seconds * WORK_PER_SECOND)
            learned = learn_weighted(backend, options, run.schedule, learning)
        values = learned.spectrum.values.tolist() if learned.spectrum else []
        if not isinstance(backend, ReferenceBackend) or not isinstance(model, Transformer):
            return values, None, ["Beliefs are left out: they need weights that cachestate can convert."]
        if not isinstance(learned.machine, Weighted) or not backend.has_cache:
            return values, None, ["Beliefs are left out: they take a causal model whose probabilities have a low rank."]
        twin = untrained_twin(model, options.seed, backend.device)  # the control: the same architecture, untrained
        geometry = probe_beliefs(backend, twin, learned.machine, budget, generator(options.seed, "beliefs"))
        return (
            values,
            geometry,
            [] if geometry else ["Beliefs are left out, since too few prefixes have distinct ones."],
        )
    except OutOfTime:
        values = run.learned.spectrum.values.tolist() if run.learned.spectrum else []
        return values, None, [f"Beliefs are left out, since {why_out_of_time()}."]
    except LimitError as error:
        return [], None, [f"Beliefs are left out: {as_flags(str(error))}."]
