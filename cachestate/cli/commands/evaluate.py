"""Measure a model against a given automaton or a game's rules, without extracting an automaton from it."""

from argparse import ArgumentParser, Namespace
from functools import partial

from cachestate.cli import flags, outputs
from cachestate.cli.exit_codes import EXIT
from cachestate.cli.plots import plot_agreement
from cachestate.tasks.evaluation_options import EvaluationOptions


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `cachestate evaluate`."""
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    parser.add_argument("--expect", required=True, metavar="SOURCE", help=f"the specification: {flags.SOURCE}")
    flags.add_reports(parser)
    measures = flags.add_measures(parser)
    measures.add_argument("--failures", default=None, metavar="FILE", help="write distinct wrong words as JSON Lines")
    measures.add_argument("--max-failures", type=int, metavar="N", help="the most wrong words to write (default: 1000)")
    flags.add_extraction(parser)
    flags.add_scheduler(parser)


def run(arguments: Namespace) -> int:
    """Evaluate the model, print a summary, write the requested files, and return the verdict's exit code."""
    # `options` has the flags that were given and are fields of `EvaluationOptions`.
    options = flags.extraction_options(arguments, EvaluationOptions) | {"failures": arguments.failures is not None}
    outputs.check_reports(arguments, arguments.failures)  # fail now if an output file cannot be written
    from cachestate.api import evaluate
    from cachestate.cli.evaluation_summary import evaluation_summary
    from cachestate.evaluation import run_of

    # `schedule` divides the computing budget among the checks, such as sampling and proving. `cli.main` sets it, and it
    # is unrelated to Dask's `--scheduler`.
    evaluation = evaluate(arguments.model, expect=arguments.expect, schedule=arguments.schedule, **options)
    # `files` pairs each requested path with the function that writes it. The plot shows agreement by word length.
    files = outputs.reports_of(evaluation, arguments, partial(plot_agreement, run_of(evaluation), evaluation.expect))
    files += [(arguments.failures, evaluation.save_failures)] if arguments.failures else []
    outputs.write_each(files, evaluation_summary(evaluation))
    return EXIT[evaluation.status]
