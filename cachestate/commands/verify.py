"""Compile, save, load and extract, and compare the answer with the source."""

from argparse import ArgumentParser, Namespace

from cachestate.commands import EXIT, flags, outputs, text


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

    found = verify(
        arguments.source, strategy=arguments.strategy, expect=arguments.expect, model=arguments.model, **options
    )
    verdicts = [(arguments.source, found.source), *([(arguments.expect, found.expect)] if found.expect else [])]
    said = text.with_statement(text.summary(found.result, verdicts), found.result)
    outputs.write_results(found.result, arguments, said)
    return EXIT[found.status]
