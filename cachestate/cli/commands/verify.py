"""Compile, save, load and extract, and compare the answer with the source."""

from argparse import ArgumentParser, Namespace

from cachestate.cli import flags, outputs
from cachestate.cli.exit_codes import EXIT


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=flags.SOURCE)
    flags.add_strategy(parser)
    parser.add_argument("--model", metavar="FILE", help="take this model instead of compiling one")
    flags.add_results(parser)
    flags.add_extraction(parser)


def run(arguments: Namespace) -> int:
    options = flags.extraction_options(arguments)
    outputs.check_results(arguments)
    from cachestate.api import verify
    from cachestate.cli.summary import summary, with_statement

    found = verify(
        arguments.source,
        strategy=arguments.strategy,
        expect=arguments.expect,
        model=arguments.model,
        schedule=arguments.schedule,
        **options,
    )
    said = with_statement(summary(found.result), found.result)
    outputs.write_results(found.result, arguments, said)
    return EXIT[found.status]
