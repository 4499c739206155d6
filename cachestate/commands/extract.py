"""Find the minimal automaton that a model computes."""

from argparse import ArgumentParser, Namespace

from cachestate.commands import DONE, EXIT, UNSETTLED, flags, text


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    flags.add_results(parser)
    flags.add_extraction(parser)


def run(arguments: Namespace) -> int:
    options = flags.extraction_options(arguments)
    flags.check_results(arguments)
    from cachestate.api import extract

    result = extract(arguments.model, expect=arguments.expect, **options)
    flags.write_results(result, arguments)
    print(text.summary(result))
    if not arguments.out:
        print(f"\n{text.transitions(result.automaton)}")
    if result.expect is None:
        return DONE if result.fits else UNSETTLED
    print(text.verdict(result.expect, arguments.expect))
    return EXIT[result.expect.status]
