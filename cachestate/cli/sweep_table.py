"""The CSV of a sweep. Text that a spreadsheet would run, or turn into a number or a date, gets a ' in front."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from filelock import FileLock

from cachestate.util.errors import Error, first_line
from cachestate.util.files import PathLike, is_stream, naming, read_text, write_atomically

Row = dict[str, str]
NUMBERS = ("states", "exact_length", "covered_length", "certified_length")
FIRST_COLUMNS = ("model", *NUMBERS, "engine", "fits", "unique", "counterexample", "error", "settings")  # of version 1
COLUMNS = (*FIRST_COLUMNS, "stopped")
NOT_TEXT = re.compile(r"['=+\-@\s]|[\d.,:/eE%+\- ]*\d[\d.,:/%]*$")


def is_finished(row: Row) -> bool:
    """One whose numbers were lost or changed in a spreadsheet is not."""
    return not row["error"] and all(re.fullmatch(r"-?[0-9]{1,9}", row[key]) for key in NUMBERS[:2])


def add_row(row: Row, path: PathLike, models: Sequence[str]) -> None:
    """Another sweep may be adding its own meanwhile. The rows of `models` come last, in that order."""
    table = Path(path).resolve()
    try:
        with FileLock(table.with_name(f".{table.name}.lock")):
            rows = {own["model"]: own for own in read_table(path, row["settings"])}
            rows[row["model"]] = {column: row.get(column, "") for column in COLUMNS}
            asked = dict.fromkeys(models)
            order = [*(name for name in rows if name not in asked), *asked]
            write_table((rows[name] for name in order if name in rows), path)
    except OSError as error:
        raise Error(f"{path}: cannot be locked ({error.strerror})") from error


def write_table(rows: Iterable[Row], path: PathLike) -> None:
    writer = csv.DictWriter(text := io.StringIO(), COLUMNS)
    writer.writeheader()
    for row in rows:
        writer.writerow({key: f"'{v}" if key not in NUMBERS and NOT_TEXT.match(v) else v for key, v in row.items()})
    write_atomically(path, text.getvalue())


def read_table(path: PathLike, settings: str) -> list[Row]:
    """No rows if the file is not there yet."""
    if not Path(path).exists() or is_stream(path):
        return []
    with naming(path):
        try:
            reader = csv.DictReader(io.StringIO(read_text(path)), restval="")
            rows = list(reader)
        except csv.Error as error:
            raise Error(f"not valid CSV ({first_line(error)})") from error
        is_ours = sorted(reader.fieldnames or COLUMNS) in (sorted(COLUMNS), sorted(FIRST_COLUMNS))
        if not is_ours or any(None in row for row in rows):
            raise Error("this is not a table as `cachestate sweep` wrote it; choose another --out")
        rows = [{key: value.removeprefix("'") for key, value in row.items()} for row in rows if row["model"]]
        if any(row["settings"] != settings for row in rows):
            raise Error("its rows were made with other options; choose another --out")
    return rows
