"""Fine-tune a copy of a model until it is proved to agree with an automaton."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cachestate.cli import flags, outputs
from cachestate.cli.exit_codes import DONE, UNSETTLED
from cachestate.cli.plots import plot_agreement
from cachestate.util.files import is_stream

if TYPE_CHECKING:
    from cachestate.repaired import Repair

WHY_UNPROVED = {
    "budget": "the budget ended; more time may help, unless its architecture cannot represent this automaton",
    "stalled": "it is often wrong and hardly learns, so it may be unable to represent this automaton at this length",
    "diverged": "the loss stopped being a finite number",
}


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `cachestate repair`."""
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    parser.add_argument("--expect", required=True, metavar="SOURCE", help=f"the specification: {flags.SOURCE}")
    out = (
        "the new model: a folder if MODEL is one of transformers, and else a file; PATH.resume holds an unfinished run"
    )
    parser.add_argument("--out", required=True, metavar="PATH", help=out)
    flags.add_reports(parser)
    flags.add_extraction(parser)
    flags.add_scheduler(parser)


def run(arguments: Namespace) -> int:
    """Repair the model, write it and the requested files, print a summary, and return the exit code."""
    options = flags.extraction_options(arguments)
    resume = None if is_stream(arguments.out) else f"{Path(arguments.out)}.resume"
    outputs.check_reports(arguments, resume, *outputs.files_of_model(arguments.model, arguments.out))
    from cachestate.api import repair

    repaired = repair(arguments.model, arguments.expect, checkpoint=resume, schedule=arguments.schedule, **options)
    return write_repair(repaired, arguments, resume)


def write_repair(repaired: "Repair", arguments: Namespace, *resume: str | None) -> int:
    """Write the model and the files that the flags ask for, print a summary, and return the exit code.

    The exit code is `UNSETTLED` unless the model was proved to agree with the automaton. The files in `resume`, from
    which an unfinished run would go on, are removed once the model is written.
    """
    from cachestate.cli.evaluation_summary import evaluation_summary
    from cachestate.evaluation import run_of

    result, changes, steps = repaired.result, repaired.changes, repaired.report["repair"]["steps"]
    lines = [
        f"wrote {arguments.out}, "
        + ("which is proved to agree with the specification" if repaired.proved else "the best model so far")
    ]
    if repaired.stopped is not None:
        lines.append(f"  not proved:  {WHY_UNPROVED[repaired.stopped]}")
        lines.append("  to go on:    run `cachestate repair` on it, with more --seconds or a lower --max-length")
    if changes.weights_moved:
        lines += [
            f"  weights:     moved by {changes.weights_moved:.0%} of their L2 norm; {steps:,} steps were taken",
            f"  test words:  {changes.right_before:.2%} right before, and {changes.right_after:.2%} now; where it was "
            f"right, its probabilities moved by a mean total variation of {changes.mean_tv:.2g}",
            "  side effect: on random sequences of any tokens, the top output is the same as before the repair at "
            f"{changes.other_inputs_kept:.0%} of the positions",
        ]
    else:
        lines.append("  weights:     unchanged")
    files = outputs.reports_of(repaired, arguments, partial(plot_agreement, run_of(result), result.expect))
    outputs.write_each([(arguments.out, repaired.save), *files], "\n".join([*lines, "", evaluation_summary(result)]))
    for path in filter(None, resume):
        Path(path).unlink(missing_ok=True)
    return DONE if repaired.proved else UNSETTLED
