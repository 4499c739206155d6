"""Compile an automaton into a transformer, extract one from the saved weights, and compare the two."""

from argparse import ArgumentParser, Namespace

from cachestate.cli import flags, outputs
from cachestate.cli.exit_codes import EXIT


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `cachestate verify`."""
    parser.add_argument("source", metavar="SOURCE", help=flags.SOURCE)
    flags.add_strategy(parser)  # how an automaton is compiled
    parser.add_argument("--model", metavar="FILE", help="use this model instead of compiling one")
    flags.add_results(parser)  # the output files, and `--expect`: a second source to compare the model with
    flags.add_extraction(parser)


def run(arguments: Namespace) -> int:
    """Compare a transformer with the *source*, which is an automaton or a RASP program, and return the exit code.

    RASP is a language that compiles to transformer weights. The source is compiled to a transformer, which is saved and
    loaded again, unless `--model` gives one. An automaton is then extracted from that transformer.
    """
    options = flags.extraction_options(arguments)
    outputs.check_results(arguments)  # that the output files can be written
    # Imported late, since torch takes seconds to load.
    from cachestate.api import verify
    from cachestate.cli.summary import summary, with_statement

    verification = verify(
        arguments.source,
        strategy=arguments.strategy,
        expect=arguments.expect,
        model=arguments.model,
        schedule=arguments.schedule,  # not a flag; it says which checks to run, and for how long
        **options,
    )
    # The statement, printed last, is the result in a few sentences.
    text = with_statement(summary(verification.result), verification.result)
    if arguments.model is None:
        text = text.replace("the model", f"the transformer compiled from {arguments.source}", 1)
    outputs.write_results(verification.result, arguments, text)
    return EXIT[verification.status]  # the status is "agrees", "differs", or "unsettled" if neither was shown
