"""The command line: one line for bad input, warnings on standard error, and the exit codes."""

import argparse
import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from cachestate.cli.commands import COMMANDS
from cachestate.cli.exit_codes import BAD_INPUT, BROKEN_PIPE, INTERRUPTED
from cachestate.cli.flags import with_values_joined
from cachestate.util.compilation import announcing
from cachestate.util.errors import Error, Notice, as_flags, first_line
from cachestate.verification.schedule import DEFAULT_SCHEDULE, Schedule

EXITS = "Exit codes: 0 done, or they agree; 1 they differ; 2 bad input; 3 not settled, or no small automaton fits."
YOUNG_OBJECTS = 50_000  # between collections; at Python's 700, collecting takes a tenth of the time of importing torch


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="cachestate", description="Which automaton does this transformer compute?", epilog=EXITS)
    parser.add_argument("--version", action="version", version=f"cachestate {version('cachestate')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"cachestate.cli.commands.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, epilog=EXITS)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None, schedule: Schedule = DEFAULT_SCHEDULE) -> int:
    """Run one command, and return its exit code."""
    if sys.stdout is None:
        return _fail("standard output is closed; to discard it, send it to /dev/null", BAD_INPUT)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with announcing(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Notice)
            parsed = _parser().parse_args(with_values_joined(sys.argv[1:] if arguments is None else arguments))
            parsed.schedule = schedule
            code = parsed.run(parsed)
            sys.stdout.flush()
    except Error as error:
        return _fail(str(error), BAD_INPUT)
    except MemoryError:
        return _fail("out of memory; try a smaller --max-length or --memory", BAD_INPUT)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)
    except BrokenPipeError:
        return BROKEN_PIPE
    except OSError as error:
        return _fail(": ".join(map(str, filter(None, [error.filename, error.strerror or error]))), BAD_INPUT)
    except Exception as error:  # Python's own exit code, 1, would say that model and automaton differ
        if sys.flags.dev_mode:
            raise
        cause = f"{type(error).__name__}: {first_line(error)}"
        return _fail(f"a fault in cachestate ({cause}); PYTHONDEVMODE=1 shows where, for a report", BAD_INPUT)
    for message in dict.fromkeys(str(warning.message) for warning in caught if warning.category is Notice):
        _say("warning", message)
    return code


def program(*command: str) -> int:
    """`main`, in a process of its own."""
    gc.set_threshold(YOUNG_OBJECTS)
    atexit.register(gc.freeze)  # or Python would spend half a second on looking for garbage as it ends
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    code = main([*command, *sys.argv[1:]])
    for stream in filter(None, [sys.stdout, sys.stderr]):
        try:
            stream.flush()
        except OSError:  # Python would try again as it ends, and change the exit code
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return code


def extract_main() -> int:
    return program("extract")


def _say(kind: str, message: str) -> None:
    with suppress(OSError):
        print(f"{kind}:", "".join(c if c.isprintable() else repr(c)[1:-1] for c in as_flags(message)), file=sys.stderr)


def _fail(message: str, code: int) -> int:
    _say("error", message)
    return code
