"""The command line's entry points.

They parse the arguments, run a subcommand and return its exit code. An error is printed as one line on standard error,
without a traceback. cachestate's own warnings (`Notice`) are collected, and printed there at the end, one line each,
unless the command ends in an error.
"""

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

EXIT_CODES_HELP = (
    "Exit codes: 0 done, or they agree; 1 they differ; 2 bad input; 3 not settled, or no small automaton fits."
)
# Allocations between garbage collections. At Python's default of 700, collecting takes a tenth of torch's import time.
GC_THRESHOLD = 50_000


class _Parser(argparse.ArgumentParser):
    """A parser that raises `Error` on bad arguments, instead of printing its usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise Error(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="cachestate", description="Which automaton does this transformer compute?", epilog=EXIT_CODES_HELP
    )
    parser.add_argument("--version", action="version", version=f"cachestate {version('cachestate')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"cachestate.cli.commands.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, epilog=EXIT_CODES_HELP)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None, schedule: Schedule = DEFAULT_SCHEDULE) -> int:
    """Run one command, and return its exit code.

    `schedule` divides the computation among the steps of learning an automaton from a model and checking the model
    against it. Tests may pass their own.
    """
    if sys.stdout is None:
        return _fail("standard output is closed; to discard it, send it to /dev/null", BAD_INPUT)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # `announcing` tells the user when numba starts compiling, which takes a while.
        with announcing(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Notice)
            # `with_values_joined` rewrites `--vocab -5,-4` as `--vocab=-5,-4`, lest argparse take the value for a flag.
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
        _print_message("warning", message)
    return code


def program(*command: str) -> int:
    """Run `main` as the whole process, with `command` put before the process's arguments, and return the exit code.

    Unlike `main`, this changes process-wide state: the garbage collector's settings and the standard streams.
    """
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # saves half a second of garbage collection at exit
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    code = main([*command, *sys.argv[1:]])
    for stream in filter(None, [sys.stdout, sys.stderr]):
        try:
            stream.flush()
        except OSError:  # Python would flush again at exit, and change the exit code
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return code


def extract_main() -> int:
    """Run `cachestate-extract`, which is the same as `cachestate extract`."""
    return program("extract")


def _print_message(kind: str, message: str) -> None:
    """Print one line on standard error, with unprintable characters escaped.

    Messages name Python arguments, such as `max_length=`, which `as_flags` rewrites as flags, such as --max-length.
    """
    with suppress(OSError):
        print(f"{kind}:", "".join(c if c.isprintable() else repr(c)[1:-1] for c in as_flags(message)), file=sys.stderr)


def _fail(message: str, code: int) -> int:
    _print_message("error", message)
    return code
