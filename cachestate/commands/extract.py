"""Find the minimal automaton that a model computes."""

from argparse import ArgumentParser, Namespace

from cachestate.commands import DONE, EXIT, UNSETTLED, flags, outputs, text


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    flags.add_results(parser)
    flags.add_extraction(parser)
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="share the words out among this Dask scheduler's workers"
    )


def run(arguments: Namespace) -> int:
    options = flags.extraction_options(arguments)
    outputs.check_results(arguments)
    from cachestate.api import extract

    result = extract(arguments.model, expect=arguments.expect, **options)
    verdicts = [] if result.expect is None else [(arguments.expect, result.expect)]
    said = text.with_statement(text.summary(result, verdicts, with_moves=not arguments.out), result)
    outputs.write_results(result, arguments, said)
    if result.expect is None:
        return DONE if result.fits else UNSETTLED
    return EXIT[result.expect.status]
