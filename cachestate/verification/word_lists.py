"""The file of `--words`: one word a line."""

import re
from collections import defaultdict
from collections.abc import Collection

from cachestate.models.tokens import STAND_INS
from cachestate.tasks.task import Task
from cachestate.util.arrays import IntArray, ints
from cachestate.util.errors import Error
from cachestate.util.files import PathLike, naming, read_text


def read_words_file(path: PathLike, task: Task) -> list[IntArray]:
    """[length][word, position], shortest first. Symbols stand apart by spaces or commas, or are single characters."""
    places = {name.translate(STAND_INS).strip(): place for place, name in enumerate(task.alphabet)}
    places |= {name: place for place, name in enumerate(task.alphabet)}
    are_characters = all(len(name) == 1 for name in task.alphabet)
    gaps = "".join(gap for gap in " \t\xa0," if gap not in places)
    by_length = defaultdict(list)
    with naming(path):
        lines = read_text(path).splitlines()
        if _is_abbadingo([line.split() for line in lines if line.strip()]):
            raise Error("each line begins with a label and a length, as in Abbadingo's format; give the words alone")
        for number, line in enumerate(lines, 1):
            if _has_label(line.strip(gaps), gaps, are_characters, places):
                raise Error(f"line {number} looks like a word and a label; give the words alone")
            names = re.findall(f"[^{gaps}]" if are_characters else f"[^{gaps}]+", line)
            if strange := [name for name in names if name not in places]:
                hint = "" if are_characters else "; put a space between symbols"
                raise Error(f"line {number}: {strange[0][:40]!r} is not a symbol of the alphabet{hint}")
            if len(names) > task.max_length:
                raise Error(
                    f"line {number}: the word has {len(names)} symbols, and the range ends at {task.max_length}"
                )
            by_length[len(names)].append([places[name] for name in names])
        by_length.pop(0, None)
        if not by_length:
            raise Error("the file holds no word")
    return [ints(by_length[length]) for length in sorted(by_length)]


def _has_label(line: str, gaps: str, are_characters: bool, symbols: Collection[str]) -> bool:
    """Whether one field of the line is set apart from the rest, by another separator or by being the only one."""
    separators = {"\t" if "\t" in gap else "," if "," in gap else " " for gap in re.findall(f"[{gaps}]+", line)}
    fields = re.split(f"[{gaps}]+", line)
    if len(separators) > 1 or len(fields) != 2:
        return len(separators) > 1
    if not are_characters:
        return separators != {" "} and fields[0] in symbols and fields[1] not in symbols
    is_word = [set(field) <= set(symbols) for field in fields]
    return any(is_word) and (not all(is_word) or min(map(len, fields)) == 1 < max(map(len, fields)))


def _is_abbadingo(rows: list[list[str]]) -> bool:
    """After a line with the number of words, each has its label, its length and its symbols."""
    has_lengths = all(row[1:2] == [str(len(row) - 2)] for row in rows[1:])
    return len(rows) > 2 and len(rows[0]) == 2 and rows[0][0] == str(len(rows) - 1) and has_lengths
