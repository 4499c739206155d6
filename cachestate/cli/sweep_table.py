"""Reading and writing the CSV table of `cachestate sweep`, which has one row for each checkpoint.

A row says which automaton was extracted from that checkpoint. Its `model` is the checkpoint's name, its `settings` is a
hash of the extraction's options, and its `error` says why the extraction failed, if it did. The other columns come from
the JSON report, which docs/reference.md describes. Among them, `engine` is the method that found the model's answer
(or *label*) for each word, `fits` says whether a small automaton explains the labels, `unique` whether no other of that
size does, and `stopped` why longer words were not labelled.

With `--expect`, a row instead compares the checkpoint with a given automaton, and the table has `EVALUATION_COLUMNS`.

Text that a spreadsheet would run as a formula, or turn into a number or a date, is written with a leading apostrophe.
"""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from filelock import FileLock

from cachestate.util.errors import Error, first_line
from cachestate.util.files import PathLike, errors_prefixed_with, is_stream, read_text, write_atomically

Row = dict[str, str]
# The columns of integers. After the number of states come three lengths: up to the first, every word is known to agree
# with the automaton; up to the second, every word's label is known; and up to the third, agreement has a proof.
NUMBERS = ("states", "exact_length", "covered_length", "certified_length")
# Tables from version 1 of cachestate have only these columns, and can still be read.
V1_COLUMNS = ("model", *NUMBERS, "engine", "fits", "unique", "counterexample", "error", "settings")
COLUMNS = (*V1_COLUMNS, "stopped")
# The Myhill-Nerode scores: whether the model allows the same suffixes after two prefixes that reach the same state
# (compression), and tells apart two that do not (distinction).
SCORES = "compression", "distinction_precision", "distinction_recall"
# `status` is "agrees", "differs" or "unsettled", and `wrong_length` is the length of the counterexample. `accuracy`
# lists pairs of a word length and the accuracy there, such as "8:0.975", with spaces between.
EVALUATION_COLUMNS = (
    "model", "status", "exact_length", "certified_length", "wrong_length", "counterexample", "accuracy", *SCORES,
    "error", "settings",
)  # fmt: skip
NUMERIC_COLUMNS = *NUMBERS, "wrong_length", *SCORES
NEEDS_APOSTROPHE = re.compile(r"['=+\-@\s]|[\d.,:/eE%+\- ]*\d[\d.,:/%]*$")


def is_finished(row: Row) -> bool:
    """Return whether a row has no error, and the numbers that a plot of the sweep needs are well formed."""
    whole, fraction = "-?[0-9]{1,9}", "[01](\\.[0-9]+)?(e-[0-9]+)?"
    patterns = dict(
        states=whole, exact_length=whole, wrong_length=f"({whole})?", accuracy=f"({whole}:{fraction}( |$))*"
    )
    return not row["error"] and all(re.fullmatch(pattern, row[key]) for key, pattern in patterns.items() if key in row)


def accuracy_of(row: Row) -> dict[int, float]:
    """Return the accuracy by length in a finished row of an evaluation."""
    return {int(length): float(share) for length, share in (pair.split(":") for pair in row["accuracy"].split())}


def add_row(row: Row, path: PathLike, models: Sequence[str], columns: Sequence[str] = COLUMNS) -> None:
    """Add or replace a row, under a file lock, since another sweep may be writing to the same table.

    `models` names the checkpoints of this sweep. Their rows are put in that order, after any others.
    """
    table = Path(path).resolve()
    try:
        with FileLock(table.with_name(f".{table.name}.lock")):
            rows = {stored["model"]: stored for stored in read_table(path, row["settings"], columns)}
            rows[row["model"]] = {column: row.get(column, "") for column in columns}
            requested = dict.fromkeys(models)
            order = [*(name for name in rows if name not in requested), *requested]
            write_table((rows[name] for name in order if name in rows), path, columns)
    except OSError as error:
        raise Error(f"{path}: cannot be locked ({error.strerror})") from error


def write_table(rows: Iterable[Row], path: PathLike, columns: Sequence[str] = COLUMNS) -> None:
    """Write the rows as CSV, atomically."""
    writer = csv.DictWriter(text := io.StringIO(), columns)
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {key: f"'{v}" if key not in NUMERIC_COLUMNS and NEEDS_APOSTROPHE.match(v) else v for key, v in row.items()}
        )
    write_atomically(path, text.getvalue())


def read_table(path: PathLike, settings: str, columns: Sequence[str] = COLUMNS) -> list[Row]:
    """Return the table's rows, or none if the file does not exist yet or is a pipe or a device.

    Raise if it is not a sweep's table, or if a row's hash of the options differs from `settings`.
    """
    if not Path(path).exists() or is_stream(path):
        return []
    with errors_prefixed_with(path):
        try:
            reader = csv.DictReader(io.StringIO(read_text(path)), restval="")
            rows = list(reader)
        except csv.Error as error:
            raise Error(f"not valid CSV ({first_line(error)})") from error
        is_ours = sorted(reader.fieldnames or columns) in map(sorted, (COLUMNS, V1_COLUMNS, EVALUATION_COLUMNS))
        if not is_ours or any(None in row for row in rows):  # the key None holds a row's surplus cells
            raise Error("this is not a table as `cachestate sweep` wrote it; choose another --out")
        rows = [{key: value.removeprefix("'") for key, value in row.items()} for row in rows if row["model"]]
        if any(row["settings"] != settings for row in rows):
            raise Error("its rows were made with other options; choose another --out")
    return rows
