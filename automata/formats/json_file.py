"""Reading and writing cachestate's JSON formats for Moore machines and weighted automata.

`EXAMPLES` shows a file of each kind. A Moore machine has the transition table `delta` [state][symbol] and a label for
each state. It may also have `names` for the states, and `emissions`: the next symbol's probabilities for each label.
A weighted automaton has an `initial` vector, one of its `matrices` for each symbol, and a `final` vector.
"""

import json
import re
from typing import Any
from unicodedata import normalize

from cachestate.automata.formats.symbols import warn_of_empty_moves
from cachestate.automata.moore import ACCEPT, DEAD, REJECT, SINK_NAME, Moore, check_size, label_of
from cachestate.automata.processes.weighted import WeightedAutomaton
from cachestate.util.errors import Error, first_line, warn

FORMAT, VERSION = "cachestate-automaton", 1
REQUIRED = ("alphabet", "start", "delta", "labels")
OPTIONAL = ("names", "emissions")
WEIGHTED_FORMAT, WEIGHTED_KEYS = "cachestate-weighted", ("alphabet", "initial", "matrices", "final")
EXAMPLES: dict[tuple[str, ...], str] = {
    REQUIRED: '{"alphabet": ["a", "b"], "start": 0, "delta": [[0, 1], [1, 0]], "labels": ["accept", "reject"]}',
    WEIGHTED_KEYS: '{"alphabet": ["a", "b"], "initial": [1], "matrices": [[[0.25]], [[0.75]]], "final": [1]}',
}


def parse(text: str) -> Any:
    """Parse JSON text, and raise `Error` with a one-line message if it is invalid."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise Error(f"line {error.lineno} is not valid JSON ({error.msg})") from error
    except (RecursionError, ValueError) as error:
        raise Error(f"not valid JSON ({first_line(error)})") from error


def read(text: str) -> Moore | WeightedAutomaton:
    """Parse a Moore machine, or a weighted automaton if the file's format or its key `matrices` says so."""
    fields = parse(text)
    if isinstance(fields, dict) and {"nodes", "edges", "types"} <= fields.keys():
        raise Error("this is FlexFringe's JSON: give its DOT")  # FlexFringe is an automaton learner that writes both
    if not isinstance(fields, dict) or not (fields.get("format") == WEIGHTED_FORMAT or "matrices" in fields):
        automaton = from_dict(fields)
        # cachestate always writes the key "format". In a file without it, a symbol such as "ε" may be meant as an
        # epsilon transition (an *empty move*), which is not supported.
        warn_of_empty_moves(automaton.alphabet if "format" not in fields else (), "this format has none")
        for label in sorted(set(filter(None, automaton.labels)) - {ACCEPT, REJECT}):
            if (meant := normalize("NFKC", label).lower().strip(" .")) in (ACCEPT, REJECT):
                warn(f'the label "{label}" is not "{meant}", so this is read as a Moore machine and not as a DFA')
        return automaton
    _check_keys(fields, WEIGHTED_KEYS)
    _check_strings("alphabet", fields["alphabet"])
    return WeightedAutomaton(*(fields[key] for key in WEIGHTED_KEYS))


def write(automaton: Moore) -> str:
    """Format a Moore machine as JSON."""
    return _dumps_by_key(to_dict(automaton))


def write_weighted(machine: WeightedAutomaton) -> str:
    """Format a weighted automaton as JSON."""
    numbers = {key: getattr(machine, key).tolist() for key in WEIGHTED_KEYS[1:]}
    return _dumps_by_key({"format": WEIGHTED_FORMAT, "version": VERSION, "alphabet": machine.alphabet} | numbers)


def _dumps_by_key(fields: dict[str, Any]) -> str:
    """Format a JSON object with each key on one line."""
    lines = [f"  {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in fields.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def to_dict(automaton: Moore) -> dict[str, Any]:
    """Return a Moore machine's JSON object."""
    fields = {key: getattr(automaton, key) for key in REQUIRED + OPTIONAL}
    return {"format": FORMAT, "version": VERSION} | {key: value for key, value in fields.items() if value is not None}


def from_dict(fields: Any) -> Moore:
    """Validate a JSON object and build its Moore machine.

    A null transition goes to a new sink state. In a DFA, where every label is "accept" or "reject", the sink rejects.
    Otherwise it has the label "dead", and `Moore.missing` records which state was added.
    """
    _check_shape(fields)
    alphabet, names = fields["alphabet"], fields.get("names")
    check_size(len(fields["delta"]), len(alphabet))
    delta = [list(map(_state_index, row)) for row in fields["delta"]]
    labels = [None if label is None else label_of(label) for label in fields["labels"]]  # true means "accept"
    start, missing = _state_index(fields["start"]), None
    if any(None in row for row in delta):
        sink = len(delta)
        if start == sink or any(sink in row for row in delta):  # the new sink is about to take that index
            raise Error(f"state {sink} is named, but the {sink} states are numbered from 0")
        delta = [[sink if target is None else target for target in row] for row in [*delta, [None] * len(alphabet)]]
        labels.append(REJECT if set(labels) <= {ACCEPT, REJECT} else DEAD)
        names = names and [*names, SINK_NAME]
        missing = sink if labels[sink] == DEAD else None
    return Moore(alphabet, delta, labels, start, names=names, emissions=fields.get("emissions"), missing=missing)


def _state_index(value: Any) -> Any:
    """Convert a state that another program wrote as 3.0 or "3" to an integer. Leave any other value as it is."""
    return int(float(value)) if type(value) is not int and re.fullmatch(r"[0-9]{1,9}(\.0)?", str(value)) else value


def _check_keys(fields: dict[str, Any], required: tuple[str, ...], optional: tuple[str, ...] = ()) -> None:
    """Raise on a missing or unknown key, or on an unsupported format version."""
    problems = [f'the key "{key}" is missing' for key in required if key not in fields]
    problems += [f'unknown key "{key}"' for key in fields if key not in ("format", "version", *required, *optional)]
    if problems:
        raise Error(f"{problems[0]}; the format is as in {EXAMPLES[required]}")
    if fields.get("version") not in (None, VERSION, str(VERSION)):
        raise Error(f"format version {fields['version']!r} is not one that this release reads; upgrade cachestate")


def _check_strings(key: str, values: Any) -> None:
    if not isinstance(values, list) or any(isinstance(value, list | dict) for value in values):
        raise Error(f'"{key}" must be a list of strings, such as ["a", "b"]; states go by their numbers, from 0')


def _check_shape(fields: Any) -> None:
    """Raise unless a Moore machine's JSON object has the right keys, with lists and objects where they belong."""
    if not isinstance(fields, dict):
        raise Error(f"an automaton is a JSON object with the keys {', '.join(REQUIRED)}")
    _check_keys(fields, REQUIRED, OPTIONAL)
    for key in ("alphabet", "labels", "names"):
        _check_strings(key, (fields.get(key) or []) if key == "names" else fields[key])
    if not isinstance(fields["delta"], list) or not all(isinstance(row, list) for row in fields["delta"]):
        raise Error('"delta" must hold a list of targets for each state')
    emissions = fields.get("emissions") or {}
    if not isinstance(emissions, dict) or not all(isinstance(row, list) for row in emissions.values()):
        raise Error('"emissions" must map each label to a list of probabilities')
