"""Check a certificate that `extract --certificate` wrote."""

from argparse import ArgumentParser, Namespace

from cachestate.cli import flags
from cachestate.cli.exit_codes import DIFFERS, DONE
from cachestate.util.errors import as_flags


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `cachestate check`."""
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    parser.add_argument("certificate", metavar="CERTIFICATE", help="the file that --certificate wrote")
    parser.add_argument("--vocab", type=flags.name_list, metavar="LIST", help="token names, if `extract` was given any")
    parser.add_argument("--config", metavar="FILE|JSON", help=flags.CONFIG)


def run(arguments: Namespace) -> int:
    """Check the certificate against the model, print whether it is accepted, and return the exit code.

    A certificate is a saved proof that the model computes an automaton on all words up to some length.
    """
    from cachestate.api import check, load_model

    outcome = check(load_model(arguments.model, vocab=arguments.vocab, config=arguments.config), arguments.certificate)
    # The message names Python arguments, such as `vocab=`, which `as_flags` rewrites as flags.
    print(f"{'accepted' if outcome.ok else 'rejected'}: {as_flags(outcome.message)}")
    return DONE if outcome.ok else DIFFERS  # 0 or 1
