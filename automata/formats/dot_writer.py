"""DOT in the style of AALpy and LearnLib. pydot mangles some names, so every string is quoted here."""

import re

import pydot

from cachestate.automata.moore import ACCEPT, Moore
from cachestate.util.errors import LimitError

MAX_LABEL_BYTES = 16_000  # Graphviz reads no longer string
START = "__start0"
KIND = "cachestate"  # a graph attribute that tells our reader to take every label as it stands


def escape(text: str) -> str:
    """Text that Graphviz draws as it is."""
    text = re.sub(r"&(?=#?\w+;)", "&amp;", text)
    text = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("\r", "\\r")
    text = re.sub("[\0-\x08\x0b-\x1f]", lambda found: f"\\u{ord(found[0]):04x}", text)  # which no SVG could hold
    if len(text.encode()) > MAX_LABEL_BYTES:
        raise LimitError(f"a symbol or label in DOT holds up to {MAX_LABEL_BYTES:,} bytes; write .json instead")
    return text


def label_attribute(text: str) -> dict[str, str]:
    """AALpy knows no escapes: it takes the first `label=` on a line, and strips quotes and braces from it.

    Where that would go wrong, a comment in front gives AALpy the bare text.
    """
    quoted = f'"{escape(text)}"'
    if (escape(text) == text and text[0] != "{") or not text.isprintable() or "*/" in text:
        return {"label": quoted}
    bare = f"{{{text}}}" if '"' in text else f'"{{{text}}}"'
    return {f"/* label={bare} */ label": quoted}


def _state_nodes(automaton: Moore) -> pydot.Dot:
    """The graph with its states and its start arrow, and no moves yet."""
    is_dfa = automaton.is_dfa
    graph = pydot.Dot("automaton", rankdir="LR", **{KIND: "dfa" if is_dfa else "moore"})
    for state, label in enumerate(automaton.labels):
        name = f"s{state}"
        if is_dfa or label is None:
            attributes = {"label": name, "shape": "doublecircle" if label == ACCEPT else "circle"}
        else:
            plain = re.fullmatch(r"[\w.,+-]+", label)  # a record gives <, >, |, braces and spaces a meaning
            attributes = {**label_attribute(f"{name}|{label}"), "shape": "record" if plain else "box"}
            attributes["style"] = "rounded"
        graph.add_node(pydot.Node(name, **attributes))  # type: ignore[arg-type]
    graph.add_node(pydot.Node(START, label='""', shape="none", width=0, height=0))
    graph.add_edge(pydot.Edge(START, f"s{automaton.start}", label='""'))
    return graph


def write(automaton: Moore) -> str:
    graph = _state_nodes(automaton)
    labels = [label_attribute(symbol) for symbol in automaton.alphabet]
    for state, row in enumerate(automaton.delta):
        emissions = (automaton.emissions or {}).get(automaton.labels[state] or "")
        for symbol, (label, target) in enumerate(zip(labels, row)):
            chance = {"probability": f'"{emissions[symbol]!r}"'} if emissions else {}
            graph.add_edge(pydot.Edge(f"s{state}", f"s{target}", **label, **chance))  # type: ignore[arg-type]
    return graph.to_string()
