"""The flags that several commands share, their help texts, and the parsing of their values.

A *process* is a machine that gives the next symbol's probabilities, such as a hidden Markov model. The *zoo* is the set
of built-in examples. A *world* is a state machine given by Python functions, such as a board game with its legal moves.
A *program* is in RASP, a language that compiles to transformer weights. A model's *outputs* are the tokens or classes
that have a logit, and a word's *label* is the answer that is read from the logits. The constants below are help texts.
"""

import json
import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from cachestate.automata.formats import LAYOUTS
from cachestate.automata.formats.json_file import parse
from cachestate.tasks.options import ALL, CHOICES, Options
from cachestate.util.errors import Error
from cachestate.util.files import errors_prefixed_with, read_text

SOURCE = (
    "a file with an automaton or a process, zoo:NAME, regex:PATTERN, "
    "or a Python file that defines `world`, or `program` and `alphabet`"
)
MODEL = "a checkpoint, a Hugging Face folder or NAME[@REVISION], or a Python file that defines `model`"
CONFIG = (
    "settings that a bare state dict does not show, such as the number of heads, as a JSON file or JSON text "
    "(default: the config.json beside it)"
)
MAX_LENGTH = (
    "consider words of up to N symbols, or of all lengths (default: all that the model takes; "
    "64 for a black box with no limit on its length)"
)
TASK = (
    "a TOML file that spells each symbol and each answer as text or as a list of tokens, "
    "with a prompt, a question, or a chat template"
)
LABELS = (
    "a word's label: the top output (argmax, the default), the set of outputs that may come next (support), "
    "or the nearest cluster of output probabilities (distribution); "
    "with legal, the top output must be a move that --expect allows (the default for a world without labels)"
)
THRESHOLD = "treat outputs with a probability below P as impossible (default for --labels support: a logit below 0)"
ACCEPT = (
    "with --labels support, make a DFA that accepts a word if each of its symbols was allowed and TOKEN is allowed "
    "after it; with --labels legal, TOKEN is the right answer where no move is legal"
)
FITS = (
    "the machine to learn. exact: the automaton that equals the model on every word; "
    "core: the small automaton that the model follows apart from its errors; "
    "probabilistic: an automaton with probabilities; hidden: a weighted automaton of least rank"
)
LISTS = {
    "--vocab": "token names in id order, for a checkpoint that carries none",
    "--alphabet": "the tokens that words are made of",
    "--prompt": "tokens put before every word (default: the start token, or <bos>)",
    "--suffix": "tokens put after every word, for a classifier that answers at <eos>",
    "--outputs": "the outputs that labels are made from; for a classifier head, their names",
}


class Names(list[str]):
    """A list of names that records the file it came from, so that no result is written over that file."""

    file = ""  # empty if the names were given directly


def name_list(text: str) -> Names:
    """Parse a LIST argument: comma-separated names, a JSON array, or @file.json.

    The file may hold an array, or an object from names to token ids.
    """
    if text.startswith("@") and text.lower().endswith(".json"):
        with errors_prefixed_with(text[1:]):
            names = parse(read_text(text[1:]))
            if isinstance(names, dict) and all(type(token) is int for token in names.values()):
                if sorted(names.values()) != list(range(len(names))):
                    raise Error("the token ids must be 0, 1, 2 and so on, with no gap")
                names = sorted(names, key=names.__getitem__)
            if not isinstance(names, list):
                raise Error("the file must hold a JSON array of names")
    else:
        try:
            names = json.loads(text) if text.lstrip().startswith("[") else None
        except json.JSONDecodeError:
            names = None  # such as [CLS],a,b
        if names is None:
            names = [name.strip() or name for name in text.split(",")] if text else []
    result = Names(map(str, names))
    result.file = text[1:] if text.startswith("@") else ""
    return result


def length_or_all(text: str) -> int | str:
    """Parse the value of `--max-length`."""
    try:
        return ALL if text.strip().lower() == ALL else int(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is neither a whole number nor {ALL}") from None


def with_values_joined(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--vocab -5,-4` as `--vocab=-5,-4`, since argparse takes a value that starts with a dash for a flag."""
    joined: list[str] = []
    for argument in arguments:
        follows_flag = bool(joined) and joined[-1] in (*LISTS, "--prompt-text", "--accept")
        if follows_flag and argument.startswith("-") and not re.fullmatch(r"--[a-z][a-z-]*(=.*)?|-h", argument):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def add_strategy(parser: ArgumentParser) -> None:
    """Add `--strategy`, which chooses how an automaton is written as a RASP program, to be compiled into weights.

    "count" counts symbols, for a commutative monoid, and "layered" chains cyclic counters with resets. "scan" and
    "window" compose transitions in logarithmic depth, and "relay" takes one layer for each position.
    """
    parser.add_argument(
        "--strategy",
        default="auto",
        help="how to compile the automaton: auto (the default), count, layered, scan, relay or window",
    )


def add_layout(parser: ArgumentParser) -> None:
    """Add `--layout`, which arranges the states in a picture."""
    parser.add_argument(
        "--layout", choices=LAYOUTS, default="auto", help="how to arrange the states in a picture (default: auto)"
    )


def add_extraction(parser: ArgumentParser) -> None:
    """Add the flags for extracting an automaton from a model. One that is not given is absent after parsing."""
    reading = parser.add_argument_group(
        "how the model is read", "A LIST is comma-separated, a JSON array, or @file.json.", argument_default=SUPPRESS
    )
    reading.add_argument("--max-length", type=length_or_all, metavar="N|all", help=MAX_LENGTH)
    reading.add_argument("--config", metavar="FILE|JSON", help=CONFIG)
    reading.add_argument("--task", metavar="FILE", help=TASK)
    reading.add_argument("--tokenizer", metavar="NAME", help="a tokenizer's folder or name, for a model without one")
    for flag, text in LISTS.items():
        reading.add_argument(flag, type=name_list, metavar="LIST", help=text)
    reading.add_argument("--prompt-text", metavar="TEXT", help="the prompt as text, for a model with a tokenizer")
    reading.add_argument(
        "--read-at",
        choices=CHOICES["read_at"],
        help="the position at which a classifier's answer is read (default: the model's own rule, or else last)",
    )
    reading.add_argument(
        "--dtype", choices=CHOICES["dtype"], help="the arithmetic that the verdict is about (default: the model's own)"
    )
    reading.add_argument("--labels", choices=CHOICES["labels"], help=LABELS)
    reading.add_argument("--threshold", type=float, metavar="P", help=THRESHOLD)
    reading.add_argument("--accept", metavar="TOKEN", help=ACCEPT)
    reading.add_argument(
        "--tolerance",
        type=float,
        metavar="T",
        help="how far probabilities may be apart, in total variation (default: 0.1)",
    )

    how = parser.add_argument_group("how the automaton is found", argument_default=SUPPRESS)
    how.add_argument("--fit", choices=CHOICES["fit"], help=FITS)
    how.add_argument(
        "--max-states", type=int, metavar="K", help="the most states for --fit core or probabilistic (default: 1000)"
    )
    how.add_argument(
        "--engine",
        choices=CHOICES["engine"],
        help="find labels by merging equal key-value caches (cascade) or by running words (tree) "
        "(default: auto, which decides from the weights)",
    )
    how.add_argument("--certify", action="store_true", help="prove the answer with bounds, or say where they fail")
    how.add_argument(
        "--seconds", type=float, metavar="S", help="take at most S seconds (default: a fixed amount of computation)"
    )
    how.add_argument("--memory", type=float, metavar="GB", help="the memory budget in gigabytes (default: 4)")
    how.add_argument(
        "--words",
        metavar="HOW",
        help="how words are sampled: uniform (the default), balanced (by label), model (generated by it), "
        "or a file with one word on each line",
    )
    how.add_argument("--seed", type=int, help="the random seed for sampling and search (default: 0)")
    how.add_argument("--device", help="the torch device for forward passes (default: cpu)")


def add_measures(parser: ArgumentParser) -> Any:
    """Add the flags that say how a model is scored against the machine of `--expect`, and return their group."""
    group = parser.add_argument_group("what is measured", argument_default=SUPPRESS)
    group.add_argument(
        "--lengths",
        metavar="LIST",
        help="measure accuracy at these lengths, as in 8,16,100-150 (default: from 1 to --max-length)",
    )
    group.add_argument(
        "--samples", type=int, metavar="N", help="the words to draw for each length (default: up to 2000)"
    )
    # Compression: does the model allow the same suffixes after two prefixes that reach one state? Distinction: does
    # it find the suffixes that separate two prefixes that reach different states?
    group.add_argument(
        "--myhill-nerode",
        action="store_true",
        help="score compression, distinction precision and distinction recall; --threshold then defaults to 0.01",
    )
    group.add_argument("--pairs", type=int, metavar="N", help="the pairs of prefixes for each score (default: 100)")
    return group


def add_scheduler(parser: ArgumentParser) -> None:
    """Add `--scheduler`, for a command that runs one model."""
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="distribute the words over this Dask scheduler's workers"
    )


def extraction_options(arguments: Namespace, kind: type[Options] = Options) -> dict[str, Any]:
    """Validate the flags for the fields of `kind`, and return them as keyword arguments for the Python API."""
    given = {field.name: getattr(arguments, field.name) for field in fields(kind) if field.name in arguments}
    given = {name: list(value) if isinstance(value, Names) else value for name, value in given.items()}
    kind(**given)  # validates them before the slow import of torch
    # --certificate names a file for the proof, and so implies --certify.
    return given | {"progress": True} | ({"certify": True} if getattr(arguments, "certificate", None) else {})


def add_results(parser: ArgumentParser) -> None:
    """Add `--expect`, and the flags that name the files to which a result is written."""
    parser.add_argument(
        "--out", action="append", default=[], metavar="FILE", help="write the automaton; may be repeated"
    )
    add_layout(parser)
    parser.add_argument(
        "--expect", metavar="SOURCE", help="compare the model with this automaton, process, world or program"
    )
    add_reports(parser)


def add_reports(parser: ArgumentParser) -> None:
    """Add the flags that name the files to which the outcome of a verification is written."""
    parser.add_argument("--report", metavar="FILE", help="write the report as JSON")
    parser.add_argument("--certificate", metavar="FILE", help="certify, and write the proof for `cachestate check`")
    parser.add_argument("--plot", metavar="FILE", help="plot the agreement by length (.svg, .png or .pdf)")
