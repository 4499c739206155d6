"""Extract from many checkpoints, or evaluate them, one row of a table for each."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial

from cachestate.cli import flags, outputs
from cachestate.cli.exit_codes import DONE
from cachestate.cli.plots import check_kind, plot_accuracy_curves, plot_sweep
from cachestate.pipeline.statement import counted
from cachestate.tasks.evaluation_options import EvaluationOptions
from cachestate.tasks.options import Options
from cachestate.util.errors import Error, warn


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `cachestate sweep`."""
    parser.add_argument("models", nargs="+", metavar="MODEL", help=flags.MODEL)
    parser.add_argument(
        "--out",
        required=True,
        metavar="FILE",
        help="the CSV table to write; checkpoints that are already finished in it are skipped",
    )
    parser.add_argument("--scheduler", metavar="ADDRESS", help="a Dask scheduler (default: a local cluster)")
    parser.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="the number of local Dask workers (default: one for each core; 0 runs without Dask)",
    )
    parser.add_argument(
        "--plot",
        metavar="FILE",
        help="plot each checkpoint's states and exact_length or, with --expect, its accuracy (.svg, .png or .pdf)",
    )
    parser.add_argument("--expect", metavar="SOURCE", help="evaluate each checkpoint against this specification")
    flags.add_measures(parser)  # what an evaluation measures; these flags need --expect
    flags.add_extraction(parser)


def run(arguments: Namespace) -> int:
    """Extract each checkpoint's automaton into a CSV table, plot it if asked, and return the exit code.

    The plot shows the number of states, and the `exact_length` up to which model and automaton agree on every word.
    With `--expect`, both show accuracy instead, against a specification of the right answers, such as an automaton.
    Checkpoints that fail give a warning, or an error if all of them do.
    """
    options_class = Options if arguments.expect is None else EvaluationOptions
    for name in ("lengths", "samples", "myhill_nerode", "pairs"):  # the flags of `add_measures`, absent unless given
        if arguments.expect is None and name in arguments:
            raise Error(f"`{name}=` needs --expect")
    # Here the Dask scheduler distributes whole checkpoints, so no extraction may use it to distribute its own words.
    options = replace(options_class(**flags.extraction_options(arguments, options_class)), scheduler=None)
    if (arguments.workers or 0) < 0:
        raise Error("--workers cannot be negative")
    if arguments.plot:
        check_kind(arguments.plot)  # raises on an unknown file extension
    outputs.check_outputs(arguments, arguments.out, arguments.plot)  # raises if they cannot safely be written
    from cachestate.cli.sweep import run_sweep

    rows = run_sweep(arguments.models, arguments.out, options, arguments.scheduler, arguments.workers, arguments.expect)
    if failed := [row for row in rows if row["error"]]:
        first = f"the first is {failed[0]['model']}: {failed[0]['error']}"
        if len(failed) == len(rows):
            raise Error(f"every checkpoint failed, as {arguments.out} records; {first}")
        warn(f"{counted(len(failed), 'checkpoint')} failed; {first}")
    plot = partial(plot_sweep if arguments.expect is None else plot_accuracy_curves, rows)
    plots: list[outputs.Output] = [(arguments.plot, plot)] if arguments.plot else []
    # Draw any plot into its file, and then print the summary.
    outputs.write_each(plots, f"wrote {arguments.out}: {counted(len(rows), 'row')}")
    return DONE
