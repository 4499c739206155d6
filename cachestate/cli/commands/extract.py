"""Find the minimal automaton that a model computes."""

from argparse import ArgumentParser, Namespace

from cachestate.cli import flags, outputs
from cachestate.cli.exit_codes import DONE, EXIT, UNSETTLED


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `cachestate extract`."""
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    flags.add_results(parser)
    flags.add_extraction(parser)
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="distribute the words over this Dask scheduler's workers"
    )


def run(arguments: Namespace) -> int:
    """Extract the automaton, print a summary, write the requested files, and return the exit code.

    With `--expect`, the code says how the model compares with that machine. Without it, the code says whether a small
    machine fits the model.
    """
    options = flags.extraction_options(arguments)
    outputs.check_results(arguments)  # that the output files can be written
    from cachestate.api import extract
    from cachestate.cli.summary import summary, with_statement

    # `schedule` is not a flag: `main` sets it to the stages of the run and their budgets.
    result = extract(arguments.model, expect=arguments.expect, schedule=arguments.schedule, **options)
    # The transition table is printed unless it goes to a file. The statement is the result in a few sentences.
    text = with_statement(summary(result, with_moves=not arguments.out), result)
    outputs.write_results(result, arguments, text)
    if result.expect is None:
        return DONE if result.fits else UNSETTLED
    return EXIT[result.expect.status]
