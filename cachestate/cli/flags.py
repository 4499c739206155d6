"""Flags that several commands share."""

import json
import re
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from cachestate.automata.formats import LAYOUTS
from cachestate.automata.formats.json_file import parse
from cachestate.tasks.options import CHOICES, Options
from cachestate.util.errors import Error
from cachestate.util.files import naming, read_text

SOURCE = (
    "a file with an automaton or a process, zoo:NAME, regex:PATTERN, or a Python file with `program` and `alphabet`"
)
MODEL = "a checkpoint, a Hugging Face folder or NAME[@REVISION], or a Python file that defines `model`"
CONFIG = "what a bare state dict cannot tell, as a JSON file or JSON text (default: the config.json beside it)"
LABELS = "a word's label is the top output (argmax, the default), the set that may come next, or their probabilities"
THRESHOLD = "an output or a symbol with a probability below P is impossible (default for support: a logit below 0)"
ACCEPT = "support: make a DFA that accepts a word if each of its symbols was allowed, and TOKEN is allowed after it"
FITS = (
    "exact: equal to the model on every word; core: but for its flaws; "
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
    file = ""  # that they were read from


def name_list(text: str) -> Names:
    """A LIST: comma-separated, a JSON array, or @file.json."""
    if text.startswith("@") and text.lower().endswith(".json"):
        with naming(text[1:]):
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
    found = Names(map(str, names))
    found.file = text[1:] if text.startswith("@") else ""
    return found


def with_values_joined(arguments: Sequence[str]) -> list[str]:
    """`--vocab -5,-4` as `--vocab=-5,-4`, since argparse takes any word that starts with a dash for a flag."""
    joined: list[str] = []
    for argument in arguments:
        follows_flag = bool(joined) and joined[-1] in (*LISTS, "--prompt-text", "--accept")
        if follows_flag and argument.startswith("-") and not re.fullmatch(r"--[a-z][a-z-]*(=.*)?|-h", argument):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def add_strategy(parser: ArgumentParser) -> None:
    parser.add_argument("--strategy", default="auto", help="auto (the default), count, layered, scan, relay or window")


def add_layout(parser: ArgumentParser) -> None:
    parser.add_argument("--layout", choices=LAYOUTS, default="auto", help="of the states in a picture (default: auto)")


def add_extraction(parser: ArgumentParser) -> None:
    reading = parser.add_argument_group(
        "how the model is read", "A LIST is comma-separated, a JSON array, or @file.json.", argument_default=SUPPRESS
    )
    reading.add_argument("--max-length", type=int, metavar="N", help="consider words of up to N symbols")
    reading.add_argument("--config", metavar="FILE|JSON", help=CONFIG)
    for flag, text in LISTS.items():
        reading.add_argument(flag, type=name_list, metavar="LIST", help=text)
    reading.add_argument("--prompt-text", metavar="TEXT", help="the prompt as text, for a model with a tokenizer")
    reading.add_argument(
        "--read-at", choices=CHOICES["read_at"], help="where a classifier answers (default: its own rule, else last)"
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
        "--max-states", type=int, metavar="K", help="the largest core or probabilistic automaton (default: 1000)"
    )
    how.add_argument("--engine", choices=CHOICES["engine"], help="default: auto, which decides from the weights")
    how.add_argument("--certify", action="store_true", help="prove the answer with bounds, or say where they fail")
    how.add_argument(
        "--seconds", type=float, metavar="S", help="take at most S seconds (default: a fixed amount of work)"
    )
    how.add_argument("--memory", type=float, metavar="GB", help="memory budget (default: 4)")
    how.add_argument(
        "--words", metavar="HOW", help="sampled words: uniform (the default), balanced, model, or a file of one a line"
    )
    how.add_argument("--seed", type=int, help="for sampled words (default: 0)")
    how.add_argument("--device", help="for forward passes (default: cpu)")


def extraction_options(arguments: Namespace) -> dict[str, Any]:
    given = {field.name: getattr(arguments, field.name) for field in fields(Options) if field.name in arguments}
    given = {name: list(value) if isinstance(value, Names) else value for name, value in given.items()}
    Options(**given)  # a mistake shows before torch is loaded
    return given | {"progress": True} | ({"certify": True} if getattr(arguments, "certificate", None) else {})


def add_results(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", action="append", default=[], metavar="FILE", help="write the automaton; may be repeated"
    )
    add_layout(parser)
    parser.add_argument("--expect", metavar="SOURCE", help="compare the model with this automaton, process or program")
    parser.add_argument("--report", metavar="FILE", help="write the report as JSON")
    parser.add_argument("--certificate", metavar="FILE", help="certify, and write the proof for `cachestate check`")
    parser.add_argument("--plot", metavar="FILE", help="plot the agreement by length (.svg, .png or .pdf)")
