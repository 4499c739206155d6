"""Find the minimal automaton that a model computes."""

from argparse import ArgumentParser, Namespace

from cachestate.cli import flags, outputs
from cachestate.cli.exit_codes import DONE, EXIT, UNSETTLED


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `cachestate extract`."""
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    flags.add_results(parser)  # `--expect`, and the flags that name output files
    flags.add_extraction(parser)  # the flags for the options of `api.extract`
    flags.add_scheduler(parser)  # `--scheduler`, the address of a Dask cluster


def run(arguments: Namespace) -> int:
    """Extract the automaton, print a summary, write the requested files, and return the exit code.

    With `--expect MACHINE`, the exit code says whether the model agrees with that machine, differs from it, or neither
    was established (`UNSETTLED`). Otherwise it is `DONE` if a small machine describes the model, and else `UNSETTLED`.
    """
    options = flags.extraction_options(arguments)
    outputs.check_results(arguments)  # fail now if an output file cannot be written
    from cachestate.api import extract
    from cachestate.cli.summary import summary, with_statement

    # `schedule` divides the computation among the steps of learning and checking the automaton. It is set by
    # `cli.main` rather than by a flag, and is unrelated to `--scheduler`.
    result = extract(arguments.model, expect=arguments.expect, schedule=arguments.schedule, **options)
    # `with_moves` includes the transition table, unless `--out` writes the automaton to a file. `with_statement`
    # appends a few sentences that state the result.
    text = with_statement(summary(result, with_moves=not arguments.out), result)
    outputs.write_results(result, arguments, text)
    if result.expect is None:
        return DONE if result.fits else UNSETTLED
    return EXIT[result.expect.status]
