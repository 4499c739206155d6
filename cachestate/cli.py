"""The command line: one line for bad input, warnings on standard error, and the exit codes."""

import argparse
import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from cachestate.base.compiling import announcing
from cachestate.base.errors import Error, Notice
from cachestate.commands import BAD_INPUT, COMMANDS
from cachestate.commands.flags import with_values_joined

INTERRUPTED, BROKEN_PIPE = 130, 141
YOUNG_OBJECTS = 50_000  # between collections; at Python's 700, collecting takes a tenth of the time of importing torch


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="cachestate", description="Which automaton does this transformer compute?")
    parser.add_argument("--version", action="version", version=f"cachestate {version('cachestate')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"cachestate.commands.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with announcing(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Notice)
            parsed = _parser().parse_args(with_values_joined(sys.argv[1:] if arguments is None else arguments))
            code = parsed.run(parsed)
            sys.stdout.flush()
    except Error as error:
        return _fail(str(error), BAD_INPUT)
    except MemoryError:
        return _fail("out of memory; try a smaller --max-length or --memory", BAD_INPUT)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    for message in dict.fromkeys(str(warning.message) for warning in caught if warning.category is Notice):
        print(f"warning: {message}", file=sys.stderr)
    return code


def program(*command: str) -> int:
    """`main`, in a process of its own."""
    gc.set_threshold(YOUNG_OBJECTS)
    atexit.register(gc.freeze)  # or Python would spend half a second on looking for garbage as it ends
    return main([*command, *sys.argv[1:]])


def extract_main() -> int:
    return program("extract")


def _fail(message: str, code: int) -> int:
    print("error:", "".join(c if c.isprintable() else repr(c)[1:-1] for c in message), file=sys.stderr)
    return code
