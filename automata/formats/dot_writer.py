"""Writing Moore machines as Graphviz DOT, in the style of AALpy and LearnLib.

Symbols and the states' labels (their outputs) are quoted here, since pydot's own quoting mangles some of them.
"""

import re

import pydot

from cachestate.automata.moore import ACCEPT, Moore
from cachestate.util.errors import LimitError

MAX_LABEL_BYTES = 16_000  # Graphviz cannot read a much longer string
START = "__start0"  # the invisible node from which the start arrow comes
# The name of a graph attribute whose value is "dfa" or "moore". It tells `dot_reader` to take labels literally.
KIND = "cachestate"


def escape(text: str) -> str:
    """Escape text for a quoted DOT string, so that Graphviz draws it literally."""
    text = re.sub(r"&(?=#?\w+;)", "&amp;", text)
    text = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("\r", "\\r")
    text = re.sub("[\0-\x08\x0b-\x1f]", lambda match: f"\\u{ord(match[0]):04x}", text)  # SVG forbids these
    if len(text.encode()) > MAX_LABEL_BYTES:
        raise LimitError(f"a symbol or label in DOT holds up to {MAX_LABEL_BYTES:,} bytes; write .json instead")
    return text


def label_attribute(text: str) -> dict[str, str]:
    """Return a `label` attribute that both Graphviz and AALpy read as `text`.

    AALpy does not process escapes: it takes the first `label=` on a line, and strips quotes and braces from it. Where
    that would go wrong, a DOT comment in front of the attribute gives AALpy the unescaped text.
    """
    quoted = f'"{escape(text)}"'
    if (escape(text) == text and text[0] != "{") or not text.isprintable() or "*/" in text:
        return {"label": quoted}
    for_aalpy = f"{{{text}}}" if '"' in text else f'"{{{text}}}"'
    return {f"/* label={for_aalpy} */ label": quoted}  # pydot writes an attribute's name as it is, with the comment


def _state_nodes(automaton: Moore) -> pydot.Dot:
    """Return a graph with the states and the start arrow, but no transitions."""
    is_dfa = automaton.is_dfa
    graph = pydot.Dot("automaton", rankdir="LR", **{KIND: "dfa" if is_dfa else "moore"})
    for state, label in enumerate(automaton.labels):
        name = f"s{state}"
        if is_dfa or label is None:
            attributes = {"label": name, "shape": "doublecircle" if label == ACCEPT else "circle"}
        else:
            plain = re.fullmatch(r"[\w.,+-]+", label)  # <, >, |, braces and spaces are special in DOT's record shape
            attributes = {**label_attribute(f"{name}|{label}"), "shape": "record" if plain else "box"}
            attributes["style"] = "rounded"
        graph.add_node(pydot.Node(name, **attributes))  # type: ignore[arg-type]
    graph.add_node(pydot.Node(START, label='""', shape="none", width=0, height=0))
    graph.add_edge(pydot.Edge(START, f"s{automaton.start}", label='""'))
    return graph


def write(automaton: Moore) -> str:
    """Format a Moore machine as DOT, with one edge for each transition.

    The machine may have `emissions`, which map a state's label to the probabilities of the next symbol. Each edge then
    gets a `probability` attribute.
    """
    graph = _state_nodes(automaton)
    labels = [label_attribute(symbol) for symbol in automaton.alphabet]
    for state, row in enumerate(automaton.delta):
        emissions = (automaton.emissions or {}).get(automaton.labels[state] or "")
        for symbol, (label, target) in enumerate(zip(labels, row)):
            probability = {"probability": f'"{emissions[symbol]!r}"'} if emissions else {}
            graph.add_edge(pydot.Edge(f"s{state}", f"s{target}", **label, **probability))  # type: ignore[arg-type]
    return graph.to_string()
