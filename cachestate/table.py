"""The CSV of a sweep. Text that a spreadsheet would run, or turn into a number or a date, gets a ' in front."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path

from cachestate.base.errors import Error, first_line
from cachestate.base.files import PathLike, naming, read_text, write_whole

Row = dict[str, str]
NUMBERS = ("states", "exact_length", "covered_length", "certified_length")
COLUMNS = ("model", *NUMBERS, "engine", "fits", "unique", "counterexample", "error", "settings")
NOT_TEXT = re.compile(r"['=+\-@\s]|[\d.,:/eE%+\- ]*\d[\d.,:/%]*$")


def write_table(rows: Iterable[Row], path: PathLike) -> None:
    writer = csv.DictWriter(text := io.StringIO(), COLUMNS)
    writer.writeheader()
    for row in rows:
        writer.writerow({key: f"'{v}" if key not in NUMBERS and NOT_TEXT.match(v) else v for key, v in row.items()})
    write_whole(path, text.getvalue())


def read_table(path: PathLike) -> list[Row]:
    """No rows if the file is not there yet."""
    if not Path(path).exists():
        return []
    with naming(path):
        try:
            reader = csv.DictReader(io.StringIO(read_text(path)), restval="")
            rows = list(reader)
        except csv.Error as error:
            raise Error(f"not valid CSV ({first_line(error)})") from error
        if reader.fieldnames and (sorted(reader.fieldnames) != sorted(COLUMNS) or any(None in row for row in rows)):
            raise Error("this is not a table as `cachestate sweep` wrote it; choose another --out")
    return [{key: value.removeprefix("'") for key, value in row.items()} for row in rows if row["model"]]
