"""Reading and writing the XML files of JFLAP 6 and 7: finite automata, Moore machines and Mealy machines."""

import math
import re
from xml.etree.ElementTree import Element, ParseError, SubElement, indent, tostring

from defusedxml import DefusedXmlException, ElementTree

from cachestate.automata.formats.symbols import warn_of_empty_moves
from cachestate.automata.graph import Graph
from cachestate.automata.moore import ACCEPT, Moore, require_labels
from cachestate.util.errors import Error, LimitError, warn

OTHER_TYPES = {"pda": "a pushdown automaton", "turing": "a Turing machine", "turingbb": "a Turing machine"}
# `write` gives the root this attribute. It says that the text of each <read> element is one symbol, however long.
WHOLE_SYMBOLS = "cachestate"
MAX_RANGE = 256  # the most symbols in a range such as [a-z]


def read(text: str) -> Moore:
    """Parse a JFLAP file. A transition that reads several characters becomes a path through new states."""
    try:
        root = ElementTree.fromstring(text.lstrip())
    except DefusedXmlException as error:
        raise Error("the file defines XML entities, which are not read") from error
    except (ParseError, ValueError, LookupError) as error:  # the last two come from a bad declared encoding
        raise Error(f"not valid XML: {error}") from error
    if root.find("structure") is not None or (root.get("type") and root.find("type") is None):
        raise Error("this is JFLAP 8's own format; save it from JFLAP 7")
    kind = (root.findtext("type") or "").strip()
    if kind == "re":
        raise Error('type "re" is a regular expression; give it as regex:PATTERN, with | for its + and () for its !')
    if kind not in ("fa", "moore", "mealy"):
        raise Error(
            f'type "{kind}" is {OTHER_TYPES.get(kind, "not a finite automaton")}; only fa, moore and mealy are read'
        )
    # A `Graph` may be partial or nondeterministic, and `graph.automaton()` makes it a complete Moore machine.
    graph, names = Graph(), dict[str, str]()
    for state in root.iter("state"):
        if (number := state.get("id", "").strip()) in names:
            raise Error(f"two states have the id {number}")
        name = names[number] = f"{state.get('name', 'q')} (id {number})"
        graph.names[name] = state.get("name", number)
        graph.starts += [name] * (state.find("initial") is not None)
        if state.find("final") is not None:
            graph.accepting.add(name)
        if kind == "moore":
            graph.outputs[name] = _required_text(state, "output", f"state {name}")
    for index, move in enumerate(root.iter("transition")):
        ends = [(move.findtext(tag) or "").strip() for tag in ("from", "to")]
        if not all(end in names for end in ends):
            raise Error(f"a transition goes from id {ends[0]!r} to id {ends[1]!r}, and one of those is no state")
        source, target = names[ends[0]], names[ends[1]]
        reads = _required_text(move, "read", f"a transition from state {source}")
        output = _required_text(move, "transout", f"a transition from state {source}") if kind == "mealy" else None
        if WHOLE_SYMBOLS not in root.attrib:  # in another program's file, text such as "ε" may be meant as epsilon
            warn_of_empty_moves([reads.strip()], "for that, leave the transition blank")
        steps = [[reads]] if reads and WHOLE_SYMBOLS in root.attrib else _steps(reads, source)
        if len(steps) > 1 and kind != "fa":
            raise Error(f'state {source} reads "{reads}", several symbols at once, in a machine with outputs')
        # The new states between the steps are named by pairs, which no state of the file can be.
        path = [source, *((index, step) for step in range(1, len(steps))), target]
        for before, symbols, after in zip(path, steps, path[1:]):
            for symbol in symbols:
                graph.add(before, symbol or None, after, output)
    if kind != "fa" and graph.accepting:
        warn("this machine has outputs, so which states are final is dropped")
    return graph.automaton()


def _required_text(element: Element, tag: str, owner: str) -> str:
    if (text := element.findtext(tag)) is None:
        raise Error(f"{owner} has no <{tag}>")
    return text


def _steps(reads: str, source: str) -> list[list[str]]:
    """Split the text that a transition reads into steps, each with the symbols that it allows. "" is epsilon."""
    reads = reads.strip("\r\n\t")
    if match := re.fullmatch(r"\[(.)-(.)\]", reads):
        if not 0 <= ord(match[2]) - ord(match[1]) < MAX_RANGE:
            raise LimitError(f"state {source} reads the range {reads}; a range holds 1 to {MAX_RANGE} symbols")
        return [[chr(code) for code in range(ord(match[1]), ord(match[2]) + 1)]]
    if len(reads) > 1 and "," in reads:
        raise Error(
            f'state {source} reads "{reads}", which is ambiguous: JFLAP runs it as one string, commas and all; '
            "for a choice, draw one transition for each symbol"
        )
    return [[symbol] for symbol in reads] or [[""]]


def write(automaton: Moore) -> str:
    """Format a machine as a JFLAP file, with its states on a grid.

    A state's *label* is its output. If the start state has none, the machine is written as a Mealy machine.
    """
    require_labels(automaton, "JFLAP's format")  # raises if a non-empty word can have no label
    kind = "mealy" if None in automaton.labels else "fa" if automaton.is_dfa else "moore"
    for text in (*automaton.alphabet, *filter(None, automaton.labels)):
        if re.search("[\0-\x08\x0b-\x1f\ufffe\uffff]", text):
            raise Error(f"XML cannot hold {text!r}")
    if any(len(symbol) > 1 for symbol in automaton.alphabet):
        warn("JFLAP itself runs a symbol of several characters as that many symbols")
    root, side = Element("structure", {WHOLE_SYMBOLS: "symbols"}), math.ceil(automaton.states**0.5)
    SubElement(root, "type").text = kind
    body = SubElement(root, "automaton")
    for number, label in enumerate(automaton.labels):
        state = SubElement(body, "state", id=str(number), name=f"q{number}")
        fields = {"x": str(80.0 + 160 * (number % side)), "y": str(80.0 + 160 * (number // side))}
        fields |= {"initial": ""} if number == automaton.start else {}
        fields |= (
            {"output": label or ""} if kind == "moore" else {"final": ""} if (kind, label) == ("fa", ACCEPT) else {}
        )
        _add_children(state, fields)
    for number, row in enumerate(automaton.delta):
        for symbol, target in zip(automaton.alphabet, row):
            output = {} if kind == "fa" else {"transout": automaton.labels[target] or ""}
            _add_children(
                SubElement(body, "transition"), {"from": str(number), "to": str(target), "read": symbol, **output}
            )
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8" standalone="no"?>\n{tostring(root, "unicode")}\n'


def _add_children(element: Element, fields: dict[str, str]) -> None:
    for tag, text in fields.items():
        SubElement(element, tag).text = text
