"""Formatting an `Evaluation`, the test of a model against a state machine that it should compute, for the terminal.

A word is *wrong* if the model's *label* (its answer) for it differs from the machine's. The verdict comes first, with
the words known to be right, the first wrong one, and the lengths that are undecided. The accuracy by length, the
Myhill-Nerode scores and the wrong words follow. Last comes the *statement*, the verdict in full sentences.

The Myhill-Nerode scores (Vafa et al., 2024) test whether the model accepts the same suffixes after two prefixes that
lead to one state (*compression*), and the right ones after prefixes that lead to different states (*distinction*). A
*witness* is two prefixes and a suffix on which the model fails such a test.
"""

import math
from collections.abc import Sequence

from cachestate.cli.summary import ANSWERS, agreement_table, failing_input, findings, how_read, interval, sampled_how
from cachestate.cli.text import columns
from cachestate.evaluation import Evaluation, run_of
from cachestate.pipeline.claims import claim_of
from cachestate.pipeline.evaluation import EvaluationRun
from cachestate.pipeline.statement import Claim, counted, percentage
from cachestate.verification.accuracy import Accuracy
from cachestate.verification.failures import Failure
from cachestate.verification.myhill_nerode.scores import Score, Witness

# About how many rows the accuracy table has, by default and if the user chose the lengths. The JSON report has all.
DEFAULT_ROWS, REQUESTED_ROWS = 10, 40
# The wording for a pair (holds after a witness's first prefix, holds after its second).
AFTER = {
    (True, True): "both prefixes",
    (False, False): "neither prefix",
    (True, False): "the first prefix only",
    (False, True): "the second prefix only",
}


def evaluation_summary(evaluation: Evaluation) -> str:
    """Return all that `cachestate evaluate` prints."""
    run, report = run_of(evaluation), evaluation.report
    expected, checked = run.expected[0]  # the machine, and its comparison with the model
    claim = claim_of(run, checked, expected)  # that comparison, with methods that format words and tokens
    lines = [ANSWERS[evaluation.status].format(expected.name), *findings(run, claim, expected.name)]
    if report["model"]["kind"] != "cachestate":  # not in cachestate's own file format
        lines.append(how_read(report["model"], report["settings"], run))
    blocks = ["\n".join(lines), *filter(None, [failing_input(claim)])]
    if run.accuracy:  # labels were compared
        blocks.append(
            _accuracy(run, run.accuracy, claim, REQUESTED_ROWS if report["settings"]["lengths"] else DEFAULT_ROWS)
        )
    elif evaluation.accuracy:  # probabilities were compared
        blocks.append(agreement_table(run))
    if evaluation.myhill_nerode is not None:
        blocks.append(_scores(evaluation.myhill_nerode, claim, report["settings"]["threshold"]))
    if evaluation.failures is not None:
        blocks.append(_failures(evaluation.failures))
    return "\n\n".join([*blocks, evaluation.statement])


def _accuracy(run: EvaluationRun, accuracy: Sequence[Accuracy], claim: Claim, most: int) -> str:
    """Return a table of the accuracy at about `most` evenly spaced lengths, and at the first two with a wrong word."""
    result, step = claim.result, math.ceil(len(accuracy) / most)
    first_wrong = [row for row in accuracy if row.length in result.differing][:2]  # lengths with a known wrong word
    rows = [["length", "accuracy", "95% interval", "best constant", "measured on"]]
    for row in sorted({*accuracy[step - 1 :: step], *first_wrong, accuracy[-1]}, key=lambda row: row.length):
        if row.samples is not None:
            words = counted(row.samples, "sampled word") + sampled_how(run)
        else:
            words = (
                "every word" if row.words is None else f"all {row.words:,} words" if row.words > 1 else "the one word"
            )
        words += f"; {row.wrong:,} wrong" if row.wrong else ""
        share = percentage(row.share)
        if row.share == 1 and row.length in result.differing:
            share, words = "under 100%", f"{words}; none wrong, but a wrong word is known"
        # The baseline is the accuracy (`constant`) of always giving the best single answer (`constant_label`).
        answer = claim.as_typed(row.constant_label or "nothing")
        about = "about " * (row.words is None)  # the accuracy is then proved, but the baseline is from a sample
        baseline = row.constant or 0
        constant = f"{about}{percentage(baseline if baseline > 0.999 else round(baseline, 3))} (always {answer})"
        rows.append([str(row.length), share, interval(row) if row.samples else "", constant, words])
    table = columns(rows if any(row[2] for row in rows[1:]) else [row[:2] + row[3:] for row in rows])
    if any(row[4].startswith("every word") for row in rows):
        table += '\nFor "every word", the accuracy is from the result above, and only the best constant is sampled.'
    return table


def _scores(scores: dict[str, Score], claim: Claim, threshold: float) -> str:
    """Return a table of the Myhill-Nerode scores, and then their witnesses."""
    rows = [["Myhill-Nerode score", "value", "95% interval", "pairs of prefixes"]]
    for name, score in scores.items():
        pairs = f"{score.pairs:,}" + f" ({score.dropped:,} more had no distinguishing suffix)" * bool(score.dropped)
        if score.value is None or score.low is None or score.high is None:
            rows.append([name.replace("_", " "), "none", "", pairs])
            continue
        ends = f"{math.floor(1000 * score.low) / 1000:.3f} to {math.ceil(1000 * score.high) / 1000:.3f}"
        value = score.value if score.value == 1 else min(score.value, 0.999)  # never rounded up to a perfect score
        rows.append([name.replace("_", " "), f"{value:.3f}", ends, pairs])
    lines = [columns(rows), f"The model accepts a suffix if each of its symbols has a probability above {threshold:g}."]
    for name, score in scores.items():
        if score.witness is not None:
            lines += [
                f"\n{name.replace('_', ' ')}: {_what_is_wrong(name, score.witness, threshold)}",
                *_witness(score.witness, claim),
            ]
    return "\n".join(lines)


def _what_is_wrong(name: str, witness: Witness, threshold: float) -> str:
    """Say how a witness costs the model points in the score of that name."""
    first, second = witness.probabilities
    accepted = AFTER[first > threshold, second > threshold]
    truth = "both lead to one state" if name == "compression" else f"it is legal after {AFTER[witness.legal]}"
    return f"the model accepts this suffix after {accepted}, but {truth}"


def _witness(witness: Witness, claim: Claim) -> list[str]:
    """Return indented lines with a witness's two prefixes and its suffix."""
    first, second = witness.probabilities
    rows = [
        ["first:", f"{claim.spell(witness.first)}, to the state {witness.states[0]}"],
        ["second:", f"{claim.spell(witness.second)}, to the state {witness.states[1]}"],
        ["suffix:", f"{claim.spell(witness.suffix)}"],
        ["", f"its least likely symbol gets {first:.3g} after the first prefix, and {second:.3g} after the second"],
    ]
    return [f"  {line}" for line in columns(rows).split("\n")]


def _failures(failures: Sequence[Failure]) -> str:
    if not failures:
        return "no wrong word was collected"
    shortest, longest = len(failures[0].word), len(failures[-1].word)
    lengths = f"{shortest} to " * (shortest < longest) + counted(longest, "symbol")
    return f"collected {counted(len(failures), 'wrong word')} of {lengths}, confirmed by the model's own forward pass"
