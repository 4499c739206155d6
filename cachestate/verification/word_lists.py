"""Reads a file of words on which to test a model, with one word on each line."""

import re
from collections import defaultdict
from collections.abc import Collection

from cachestate.models.tokens import WHITESPACE_MARKS
from cachestate.tasks.task import Task
from cachestate.util.arrays import IntArray, ints
from cachestate.util.errors import Error
from cachestate.util.files import PathLike, errors_prefixed_with, read_text


def read_words_file(path: PathLike, task: Task) -> list[IntArray]:
    """Return a file's non-empty words as arrays [word, position], one for each length, shortest first.

    Symbols are separated by spaces or commas. They need no separator if all are single characters. The `task` gives the
    model's input symbols (`alphabet`), into which the arrays are indices, and the longest word (`max_length`).

    Raises:
        Error: If the lines also hold labels (a word's class, as in a data set), a symbol is unknown, a word is too
            long, or there is no word.
    """
    # A token such as "Ġcat" may also be written "cat", without the tokenizer's mark for a space.
    indices = {name.translate(WHITESPACE_MARKS).strip(): index for index, name in enumerate(task.alphabet)}
    indices |= {name: index for index, name in enumerate(task.alphabet)}
    are_characters = all(len(name) == 1 for name in task.alphabet)
    # \xa0 is a no-break space. \n never matches, and is there so that the character classes below are never empty.
    separators = "\n" + "".join(character for character in " \t\xa0," if character not in indices)
    by_length = defaultdict(list)
    with errors_prefixed_with(path):
        lines = read_text(path).splitlines()
        if _is_abbadingo([line.split() for line in lines if line.strip()]):
            raise Error("each line begins with a label and a length, as in Abbadingo's format; give the words alone")
        for number, line in enumerate(lines, 1):
            if _has_label(line.strip(separators), separators, are_characters, indices):
                raise Error(f"line {number} looks like a word and a label; give the words alone")
            names = re.findall(f"[^{separators}]" if are_characters else f"[^{separators}]+", line)
            if unknown := [name for name in names if name not in indices]:
                hint = "" if are_characters else "; put a space between symbols"
                raise Error(f"line {number}: {unknown[0][:40]!r} is not a symbol of the alphabet{hint}")
            if len(names) > task.max_length:
                raise Error(
                    f"line {number}: the word has {len(names)} symbols, and the range ends at {task.max_length}"
                )
            by_length[len(names)].append([indices[name] for name in names])
        by_length.pop(0, None)
        if not by_length:
            raise Error("the file holds no word")
    return [ints(by_length[length]) for length in sorted(by_length)]


def _has_label(line: str, separators: str, are_characters: bool, symbols: Collection[str]) -> bool:
    """Guess whether a line holds a label as well as a word.

    It does if it mixes kinds of separator (tab, comma, space), or if it has exactly two fields and:

    - every symbol is one character, and either just one field consists of symbols, as in "0110 yes", or both do and
      just one has length 1, as in "0110 1"; or
    - some symbols are longer, and the line is a symbol, a tab or a comma, and a non-symbol, as in "cat,yes".
    """
    kinds = {"\t" if "\t" in gap else "," if "," in gap else " " for gap in re.findall(f"[{separators}]+", line)}
    fields = re.split(f"[{separators}]+", line)
    if len(kinds) > 1 or len(fields) != 2:
        return len(kinds) > 1
    if not are_characters:
        return kinds != {" "} and fields[0] in symbols and fields[1] not in symbols
    is_word = [set(field) <= set(symbols) for field in fields]
    return any(is_word) and (not all(is_word) or min(map(len, fields)) == 1 < max(map(len, fields)))


def _is_abbadingo(rows: list[list[str]]) -> bool:
    """Return whether the rows are in the Abbadingo contest's format: a header, then rows of label, length, symbols."""
    has_lengths = all(row[1:2] == [str(len(row) - 2)] for row in rows[1:])
    return len(rows) > 2 and len(rows[0]) == 2 and rows[0][0] == str(len(rows) - 1) and has_lengths
