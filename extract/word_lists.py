"""The file of `--words`: one word a line."""

import re
from collections import defaultdict

from cachestate.base.arrays import IntArray, ints
from cachestate.base.errors import Error
from cachestate.base.files import PathLike, naming, read_text
from cachestate.question.question import Question
from cachestate.transformer.tokens import STAND_INS


def read_words_file(path: PathLike, question: Question) -> list[IntArray]:
    """[length][word, position], shortest first. Symbols stand apart by spaces or commas, or are single characters."""
    places = {name.translate(STAND_INS).strip(): place for place, name in enumerate(question.alphabet)}
    places |= {name: place for place, name in enumerate(question.alphabet)}
    are_characters = all(len(name) == 1 for name in question.alphabet)
    gaps = "".join(gap for gap in " \t\xa0," if gap not in places)
    by_length = defaultdict(list)
    with naming(path):
        for number, line in enumerate(read_text(path).splitlines(), 1):
            if are_characters and re.fullmatch(f"[^{gaps}]{{2,}}[{gaps}]+[^{gaps}]", line.strip(gaps)):
                raise Error(f"line {number} looks like a word and a label; give the words alone")
            names = re.findall(f"[^{gaps}]" if are_characters else f"[^{gaps}]+", line)
            if strange := [name for name in names if name not in places]:
                hint = "" if are_characters else "; put a space between symbols"
                raise Error(f"line {number}: {strange[0][:40]!r} is not a symbol of the alphabet{hint}")
            if len(names) > question.length:
                raise Error(
                    f"line {number}: the word has {len(names)} symbols, and the range ends at {question.length}"
                )
            by_length[len(names)].append([places[name] for name in names])
        by_length.pop(0, None)
        if not by_length:
            raise Error("the file holds no word")
    return [ints(by_length[length]) for length in sorted(by_length)]
