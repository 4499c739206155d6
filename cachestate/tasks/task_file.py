"""Reads and validates a *task file*, the option `task=`, which says how a word is written in a model's tokens.

The input for a word is the `prompt`, the text or tokens of each of its symbols, the `question` and the `suffix`. The
model answers with one of the `outputs`, whose name is then the word's label. Each of these *parts* is either text for
the model's tokenizer, or a list of token names. For example:

    prompt = "The lamp is off."
    question = " The lamp is now"
    symbols = { flip = " I flip the switch.", wait = " I wait." }
    outputs = { on = " on", off = " off" }
"""

import os
import tomllib
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

from cachestate.util.errors import Error, LimitError
from cachestate.util.files import errors_prefixed_with, read_text

Part = str | tuple[str, ...]  # text, or token names

MAX_ENTRIES = 4096  # symbols or outputs; with more symbols, not even all words of length 2 could be run


@dataclass(frozen=True, kw_only=True)
class TaskFile:
    """The content of a task file. A part that the file leaves out is the empty tuple."""

    symbols: dict[str, Part]  # from a symbol's name to the way it is written
    outputs: dict[str, Part]  # from a label to the model's answer for it; by default the same as `symbols`
    prompt: Part = ()  # comes before the word
    question: Part = ()  # comes after the word; with `chat`, it ends the user's turn
    suffix: Part = ()  # comes just before the answer; with `chat`, it opens the assistant's turn
    chat: bool = False  # whether the tokenizer's chat template is applied
    feedback: bool = False  # whether the model's answer after each symbol is written into its input

    @property
    def input_parts(self) -> list[Part]:
        """All parts that can occur in the model's input."""
        answers = self.outputs.values() if self.feedback else ()
        return [self.prompt, *self.symbols.values(), self.question, self.suffix, *answers]

    @property
    def has_text(self) -> bool:
        """Whether the input needs a tokenizer."""
        return self.chat or any(isinstance(part, str) for part in self.input_parts)

    @property
    def allows_proofs(self) -> bool:
        """Whether all input parts are token lists and all answers single tokens, as formal verification requires."""
        return not self.has_text and all(isinstance(part, tuple) and len(part) == 1 for part in self.outputs.values())


def read_task(given: Any) -> TaskFile:
    """Return the task in a TOML file or a dictionary.

    Raises:
        Error: If it cannot be read, has an unknown key, or has a value of the wrong kind.
    """
    if isinstance(given, Mapping):
        with errors_prefixed_with("`task=`"):
            return _validated(given)
    if not isinstance(given, str | os.PathLike):
        raise Error(f"`task=` must be a TOML file or a dictionary, not {given!r:.40}")
    with errors_prefixed_with(given):
        return _validated(_parsed(read_text(given)))


def _parsed(text: str) -> dict[str, Any]:
    """Parse the TOML. Raise an `Error` for the marks that pasting from a web page or a document leaves."""
    for number, line in enumerate(text.splitlines(), 1):
        if line.startswith("```"):
            raise Error(f"line {number} is a Markdown fence; remove it")
        if "\xa0" in line and not line.lstrip().startswith("#"):  # it looks like a space, but gives other tokens
            raise Error(f"line {number} has a no-break space; type a plain space, or write \\u00a0 if you mean it")
    try:
        return tomllib.loads(unicodedata.normalize("NFC", text))  # however an editor stored the accents
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Error(f'the file is not valid TOML ({error}); write text in straight quotes, as in on = " on"') from error


def _validated(data: Mapping[str, Any]) -> TaskFile:
    """Return the task file with these keys and values, or raise an `Error` at the first mistake."""
    keys = [field.name for field in fields(TaskFile)]
    for key in (key for key in data if key not in keys):
        similar = get_close_matches(str(key).lower(), keys, 1)
        raise Error(
            f"there is no key {key!r}; " + (f"write {similar[0]}" if similar else f"the keys are {', '.join(keys)}")
        )
    symbols = _table(data, "symbols")
    outputs = _table(data, "outputs") if "outputs" in data else symbols
    # In TOML, a key below a table's heading belongs to that table, so a misplaced prompt would be read as an entry.
    for name, table in ("symbols", symbols), ("outputs", outputs):
        for key in (key for key in ("prompt", "question", "suffix") if key in table and key not in data):
            raise Error(f"{key} stands under [{name}]; move it to the top of the file, or give that entry another name")
    task = TaskFile(
        symbols=symbols,
        outputs=outputs,
        prompt=_part(data.get("prompt", ()), "prompt"),
        question=_part(data.get("question", ()), "question"),
        suffix=_part(data.get("suffix", ()), "suffix"),
        chat=_switch(data, "chat"),
        feedback=_switch(data, "feedback"),
    )
    if task.chat and any(part and not isinstance(part, str) for part in task.input_parts):
        raise Error("a chat template takes text, so with chat = true no part of the input can be a list of tokens")
    if len(outputs) < 2:
        raise Error("[outputs] needs at least two answers for the model to choose from")
    return task


def _table(data: Mapping[str, Any], key: str) -> dict[str, Part]:
    """Return the symbols or the outputs, none of which may be empty."""
    if not isinstance(table := data.get(key), Mapping) or not table:
        raise Error(f'it needs a table [{key}], with lines such as name = " some text" or name = ["token", "token"]')
    if len(table) > MAX_ENTRIES:
        raise LimitError(f"[{key}] has {len(table):,} entries, and the limit is {MAX_ENTRIES:,}")
    for switch in (name for name in ("chat", "feedback") if isinstance(table.get(name), bool)):
        raise Error(f"{switch} stands under [{key}]; move it to the top of the file")
    parts = {str(name): _part(value, f"{key}.{name}") for name, value in table.items()}
    for name in (name for name, part in parts.items() if not name or not part):
        raise Error(f"the entry {name!r} of [{key}] is empty; give it a name and at least one token")
    return parts


def _part(value: Any, where: str) -> Part:
    """Return text as it is, or a list as a tuple of names. A number in a list is the name of a token, not its id."""
    if isinstance(value, str):
        return value or ()
    if isinstance(value, list | tuple) and all(type(name) in (str, int) for name in value):
        return tuple(map(str, value))
    raise Error(f"{where} must be text in quotes or a list of token names, not {value!r:.40}")


def _switch(data: Mapping[str, Any], key: str) -> bool:
    """Return the value of a boolean key, which is False by default."""
    if not isinstance(value := data.get(key, False), bool):
        raise Error(f"{key} must be true or false, without quotes, not {value!r:.40}")
    return value
