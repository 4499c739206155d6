"""Our own JSON format."""

import json
import re
from typing import Any

from cachestate.automata.moore import ACCEPT, DEAD, REJECT, SINK_NAME, Moore, label_of
from cachestate.base.errors import Error, first_line

FORMAT, VERSION = "cachestate-automaton", 1
REQUIRED = ("alphabet", "start", "delta", "labels")
OPTIONAL = ("format", "version", "names", "emissions")


def parse(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise Error(f"line {error.lineno} is not valid JSON ({error.msg})") from error
    except (RecursionError, ValueError) as error:
        raise Error(f"not valid JSON ({first_line(error)})") from error


def read(text: str) -> Moore:
    return from_dict(parse(text))


def write(automaton: Moore) -> str:
    fields = [f"  {json.dumps(k)}: {json.dumps(v, ensure_ascii=False)}" for k, v in to_dict(automaton).items()]
    return "{\n" + ",\n".join(fields) + "\n}\n"


def to_dict(automaton: Moore) -> dict[str, Any]:
    fields = {key: getattr(automaton, key) for key in (*REQUIRED, "names", "emissions")}
    return {"format": FORMAT, "version": VERSION} | {key: value for key, value in fields.items() if value is not None}


def from_dict(fields: Any) -> Moore:
    _check_shape(fields)
    alphabet, names = fields["alphabet"], fields.get("names")
    delta = [list(map(_state, row)) for row in fields["delta"]]
    labels = [None if label is None else label_of(label) for label in fields["labels"]]
    if any(None in row for row in delta):
        sink = len(delta)
        delta = [[sink if target is None else target for target in row] for row in [*delta, [None] * len(alphabet)]]
        labels.append(REJECT if set(labels) <= {ACCEPT, REJECT} else DEAD)
        names = names and [*names, SINK_NAME]
    return Moore(alphabet, delta, labels, _state(fields["start"]), names=names, emissions=fields.get("emissions"))


def _state(value: Any) -> Any:
    """Other programs write 3 as 3.0 or "3"."""
    return int(float(value)) if type(value) is not int and re.fullmatch(r"[0-9]{1,9}(\.0)?", str(value)) else value


def _check_shape(fields: Any) -> None:
    if not isinstance(fields, dict):
        raise Error(f"an automaton is a JSON object with the keys {', '.join(REQUIRED)}")
    for key in REQUIRED:
        if key not in fields:
            raise Error(f'the key "{key}" is missing')
    for key in fields:
        if key not in REQUIRED + OPTIONAL:
            raise Error(f'unknown key "{key}"')
    if fields.get("version") not in (None, VERSION, str(VERSION)):
        raise Error(f"format version {fields['version']!r} is not one that this release reads; upgrade cachestate")
    for key in ("alphabet", "labels", "names"):
        values = (fields.get(key) or []) if key == "names" else fields[key]
        if not isinstance(values, list) or any(isinstance(value, list | dict) for value in values):
            raise Error(f'"{key}" must be a list of strings')
    if not isinstance(fields["delta"], list) or not all(isinstance(row, list) for row in fields["delta"]):
        raise Error('"delta" must hold a list of targets for each state')
    emissions = fields.get("emissions") or {}
    if not isinstance(emissions, dict) or not all(isinstance(row, list) for row in emissions.values()):
        raise Error('"emissions" must map each label to a list of probabilities')
