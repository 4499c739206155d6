"""Checking and writing a command's output files.

Paths are checked before the command computes anything. If one file then cannot be written, the others still are.
"""

import json
import os
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

from cachestate.automata.formats import write_automaton, writer_for
from cachestate.cli.flags import Names
from cachestate.cli.plots import check_kind, plot_agreement
from cachestate.util.errors import Error, warn
from cachestate.util.files import check_writable, is_stream, write_atomically

if TYPE_CHECKING:
    from cachestate.evaluation import Evaluation
    from cachestate.repaired import Repair
    from cachestate.result import Result

# The command-line arguments that may name a file to read.
INPUT_ARGUMENTS = "model", "models", "source", "expect", "config", "words", "task"
# Files beside a model that may be read with it. Weights count only if the model is given as a folder, config or script.
COMPANION_PATTERNS = "*config.json", "tokenizer*", "vocab.*", "merges.txt", "*tokens*.json", "meta.pkl", "*.index.json"
WEIGHT_PATTERNS = "*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt"
Output = tuple[str, Callable[[str], None]]  # a path, and the function that writes to it


def check_outputs(arguments: Namespace, *given: str | None) -> None:
    """Raise if one of the paths is not writable, names the same file as another, or would overwrite an input."""
    paths = [path for path in given if path is not None]
    for path in paths:
        check_writable(path)
    files = [path for path in paths if not is_stream(path)]  # pipes and devices overwrite nothing
    for one, other in combinations(files, 2):
        if _is_same(one, other):
            raise Error(f"{other}: two outputs have this name; give each its own")
    for read in _inputs(arguments) if any(map(os.path.exists, files)) else ():
        for path in (path for path in files if _is_same(path, read)):
            raise Error(f"{path}: this is also an input, which would be overwritten; choose another name")


def files_of_model(model: str, out: str) -> list[str]:
    """Return the paths to check before a changed copy of a model is written to `out`.

    If `model` is not a single file, the copy is written as a folder. If that folder exists, it may hold an earlier
    copy, which is overwritten, but no other weights.
    """
    if os.path.isfile(model) or not os.path.exists(out):
        return [out]
    if not os.path.isdir(out):
        raise Error(f"{out}: this is a file, and the model is written as a folder; choose another name")
    written = [os.path.join(out, name) for name in ("config.json", "model.safetensors")]
    for path in (path for path in _companion_files(Path(out)) if path not in map(os.path.normpath, written)):
        if any(fnmatch(os.path.basename(path), pattern) for pattern in (*WEIGHT_PATTERNS, "adapter_config.json")):
            raise Error(
                f"{path}: the folder to write holds other weights, which might be loaded instead; choose another"
            )
    return written


def _is_same(one: str, other: str) -> bool:
    if os.path.exists(one) and os.path.exists(other):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


def _inputs(arguments: Namespace) -> Iterator[str]:
    """Yield the existing files and folders that the command may read."""
    for name, value in vars(arguments).items():
        if isinstance(value, Names):  # a list of names, such as an alphabet, which may have been read from a file
            yield from filter(os.path.isfile, [value.file])
        elif name in INPUT_ARGUMENTS and value is not None:
            for path in filter(os.path.exists, value if isinstance(value, list) else [value]):
                yield path
                yield from _companion_files(Path(path)) if name.startswith("model") else ()


def _companion_files(model: Path) -> Iterator[str]:
    """Yield the files that may be read along with a model, such as its config and its tokenizer."""
    has_separate_weights = model.is_dir() or model.suffix in (".json", ".py")
    folder, patterns = (
        model if model.is_dir() else model.parent,
        COMPANION_PATTERNS + WEIGHT_PATTERNS * has_separate_weights,
    )
    return (str(path) for path in folder.glob("*") if any(fnmatch(path.name, pattern) for pattern in patterns))


def write_each(outputs: Sequence[Output], text: str = "") -> None:
    """Write each output and print `text`, and then raise one error for all the writes that failed.

    The text is printed even after a failure, so that the command's result is not lost.
    """
    failures, written = [], []
    for path, write in outputs:
        try:
            write(path)
            written.append(path)
        except Error as error:
            failures.append(str(error))
    if text:
        print(text, flush=True)
    if failures:
        others = [f"{', '.join(written)} {'were' if len(written) > 1 else 'was'} written"] if written else []
        raise Error("; ".join(failures + others))


def check_results(arguments: Namespace) -> None:
    """Raise if --out, --report, --plot or --certificate asks for an unsupported format or an unusable path."""
    for path in arguments.out:
        # This raises if the path's format cannot hold the machine, which with --fit hidden is a weighted automaton.
        writer_for(path, getattr(arguments, "fit", None) == "hidden")
    check_reports(arguments, *arguments.out)


def check_reports(arguments: Namespace, *others: str | None) -> None:
    """Raise if --report, --plot, --certificate or one of the other paths cannot be written as asked."""
    if arguments.plot:
        check_kind(arguments.plot)  # raises unless a plot can be written in that file format
    # A certificate is a saved proof about discrete labels, and --labels is the rule that derives those from the logits.
    if arguments.certificate and getattr(arguments, "labels", None) == "distribution":
        raise Error("a certificate needs --labels argmax, legal or support")
    check_outputs(arguments, *others, arguments.report, arguments.plot, arguments.certificate)


def write_results(result: "Result", arguments: Namespace, text: str) -> None:
    """Write the automaton, certificate (the proof), JSON report and plot that the flags ask for, and print `text`."""
    from cachestate.result import run_of

    outputs: list[Output] = []
    if (machine := run_of(result).learned.machine) is not None:  # the automaton that was extracted
        # `layout` says how the states are arranged, if the file is a picture.
        outputs += [(path, partial(write_automaton, machine, layout=arguments.layout)) for path in arguments.out]
    elif arguments.out:
        warn(f"no machine was found, so {' and '.join(arguments.out)} will not be written")
    # The plot shows how often model and automaton agree at each length. `expect` is the result of comparing the model
    # with the specification that the user gave as --expect, if any.
    plot = partial(plot_agreement, run_of(result), result.expect)
    write_each([*outputs, *reports_of(result, arguments, plot)], text)


def reports_of(
    result: "Result | Evaluation | Repair", arguments: Namespace, plot: Callable[[str], None]
) -> list[Output]:
    """Return the certificate, the report and the plot, as far as the flags ask for them."""
    outputs: list[Output] = []
    if arguments.certificate:
        if (certificate := result.certificate)["length"] >= 0:  # the length up to which it proves agreement
            outputs.append((arguments.certificate, partial(write_atomically, content=json.dumps(certificate))))
        else:
            warn(f"nothing was proved, so {arguments.certificate} was not written")
    if arguments.report:
        outputs.append((arguments.report, result.save_report))
    if arguments.plot:
        outputs.append((arguments.plot, plot))
    return outputs
