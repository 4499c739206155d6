"""Compile, save, load and extract, and compare the answer with the source."""

from argparse import ArgumentParser, Namespace

from cachestate.cli import flags, outputs
from cachestate.cli.exit_codes import EXIT


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `cachestate verify`."""
    parser.add_argument("source", metavar="SOURCE", help=flags.SOURCE)
    flags.add_strategy(parser)
    parser.add_argument("--model", metavar="FILE", help="use this model instead of compiling one")
    flags.add_results(parser)
    flags.add_extraction(parser)


def run(arguments: Namespace) -> int:
    """Compare a model with the source, an automaton or a RASP program, and return the exit code for the outcome.

    The model is compiled from the source, unless `--model` gives one. Its own automaton is extracted along the way.
    """
    options = flags.extraction_options(arguments)
    outputs.check_results(arguments)  # that the output files can be written
    from cachestate.api import verify
    from cachestate.cli.summary import summary, with_statement

    verification = verify(
        arguments.source,
        strategy=arguments.strategy,
        expect=arguments.expect,
        model=arguments.model,
        schedule=arguments.schedule,  # not a flag: `main` sets it to the stages of the run and their budgets
        **options,
    )
    # The statement, printed last, is the result in a few sentences.
    text = with_statement(summary(verification.result), verification.result)
    outputs.write_results(verification.result, arguments, text)
    return EXIT[verification.status]
