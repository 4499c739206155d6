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
    """Compile the source unless `--model` is given, extract, compare the two, and return the verdict's exit code."""
    options = flags.extraction_options(arguments)
    outputs.check_results(arguments)
    from cachestate.api import verify
    from cachestate.cli.summary import summary, with_statement

    verification = verify(
        arguments.source,
        strategy=arguments.strategy,
        expect=arguments.expect,
        model=arguments.model,
        schedule=arguments.schedule,
        **options,
    )
    text = with_statement(summary(verification.result), verification.result)
    outputs.write_results(verification.result, arguments, text)
    return EXIT[verification.status]
