"""Compile, save, load and extract, and compare the answer with the source."""

from argparse import ArgumentParser, Namespace

from cachestate.commands import EXIT, flags, text


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=flags.SOURCE)
    flags.add_strategy(parser)
    parser.add_argument("--model", metavar="FILE", help="take this model instead of compiling one")
    flags.add_results(parser)
    flags.add_extraction(parser)


def run(arguments: Namespace) -> int:
    options = flags.extraction_options(arguments)
    flags.check_results(arguments)
    from cachestate.api import verify

    found = verify(
        arguments.source, strategy=arguments.strategy, expect=arguments.expect, model=arguments.model, **options
    )
    flags.write_results(found.result, arguments)
    verdicts = [(arguments.source, found.source), *([(arguments.expect, found.expect)] if found.expect else [])]
    print(text.with_statement(text.summary(found.result, verdicts), found.result))
    return EXIT[found.status]
