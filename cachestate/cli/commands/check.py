"""Check a certificate that `extract --certificate` wrote."""

from argparse import ArgumentParser, Namespace

from cachestate.cli import flags
from cachestate.cli.exit_codes import DIFFERS, DONE
from cachestate.util.errors import as_flags


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    parser.add_argument("certificate", metavar="CERTIFICATE")
    parser.add_argument("--vocab", type=flags.name_list, metavar="LIST", help="token names, if `extract` was given any")
    parser.add_argument("--config", metavar="FILE|JSON", help=flags.CONFIG)


def run(arguments: Namespace) -> int:
    from cachestate.api import check, load_model

    found = check(load_model(arguments.model, vocab=arguments.vocab, config=arguments.config), arguments.certificate)
    print(f"{'accepted' if found.ok else 'rejected'}: {as_flags(found.message)}")
    return DONE if found.ok else DIFFERS
