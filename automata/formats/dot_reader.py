"""DOT as AALpy, LearnLib, FlexFringe and people write it."""

import html
import re
from dataclasses import replace

from cachestate.automata.formats.dot_writer import KIND
from cachestate.automata.formats.graphviz import Edge, Node, parse
from cachestate.automata.graph import Graph
from cachestate.automata.moore import Moore, label_of
from cachestate.automata.processes.hidden_markov import from_markov_chain
from cachestate.automata.processes.operators import Operators
from cachestate.base.errors import Error, notify

EMPTY_MOVE = {"ε", "ϵ", "λ", "𝜀", "<eps>"}
BREAK = re.compile(r"<br\b[^<>]*/>", re.IGNORECASE)
MARKUP = re.compile(r"</?(?:b|i|u|sub|sup|font|table|tr|td)\b[^<>]*>", re.IGNORECASE)
NUMBER = re.compile(r"-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
ESCAPE = re.compile(r"\\(.)|&#?\w+;", re.DOTALL)


def read(text: str) -> Moore | Operators:
    drawing = parse(text)
    if drawing.attributes.get(KIND) == "weighted":
        raise Error("this is only a picture of a weighted automaton; give its .json")
    entered = {edge.target for edge in drawing.edges}
    labelled = {edge.source for edge in drawing.edges if edge.attributes["label"].strip()}
    arrows = [e for e in drawing.edges if e.source not in entered and _is_start_arrow(e, e.source in labelled)]
    markers = {arrow.source for arrow in arrows}
    moves = [edge for edge in drawing.edges if edge.source not in markers and "invis" not in edge.attributes["style"]]
    starts = [arrow.target for arrow in arrows] or [n for n in drawing.nodes if n.attributes["initial"] == "true"]
    if not starts:
        raise Error("there is no start state; point to it with an arrow from a node with shape=point")
    states = list(dict.fromkeys([*starts, *(node for edge in moves for node in (edge.source, edge.target))]))
    graph = Graph(list(starts), {node for node in drawing.nodes if _accepts(node)})
    for edge in moves:
        if not edge.attributes["label"]:
            raise Error(f"the edge from {edge.source} to {edge.target} has no label; write ε for an empty move")
    if KIND in drawing.attributes:
        _read_ours(graph, states, moves, drawing.attributes[KIND])
        return _with_emissions(graph, moves)
    if not graph.accepting and _is_markov_chain(states, moves):
        steps = [(edge.source, edge.target, float(edge.attributes["label"])) for edge in moves]
        return from_markov_chain(starts[0], {state: _state_text(state) for state in states}, steps)
    if any(marker.name == "I" for marker in markers) and re.search(r"flexfringe|fin: ?.*path:", text, re.DOTALL):
        _read_flexfringe(graph, states, moves)
    else:
        _read_by_convention(graph, states, moves)
    return graph.automaton()


def _is_start_arrow(edge: Edge, source_has_moves: bool) -> bool:
    node, shape = edge.source, edge.source.attributes["shape"].lower()
    bare = shape in ("none", "plaintext", "plain") and shape != edge.target.attributes["shape"]
    hidden = bare or shape == "point" or "invis" in node.attributes["style"]
    return hidden or not node.name.strip() or node.name.startswith("__start") or not source_has_moves


def _accepts(node: Node) -> bool:
    rings = node.attributes["peripheries"]
    return int(rings) > 1 if rings.isdecimal() else node.attributes["shape"].lower().startswith("double")


def _unescaped(label: str) -> str:
    breaks = {"n": "\n", "l": "\n", "r": "\r"}
    return ESCAPE.sub(lambda m: html.unescape(m[0]) if m[1] is None else breaks.get(m[1], m[1]), label)


def _shown(label: str) -> str:
    """The text that Graphviz draws. Its library does not say which labels are HTML, so a closing tag decides."""
    return _unescaped(MARKUP.sub("", label) if "</" in label else label).strip() or label[:1]


def _read_ours(graph: Graph, states: list[Node], moves: list[Edge], kind: str) -> None:
    for state in states:
        _, bar, output = _unescaped(state.attributes["label"]).partition("|")
        if bar and kind == "moore":
            graph.outputs[state] = output
    for edge in moves:
        graph.add(edge.source, _unescaped(edge.attributes["label"]), edge.target)


def _with_emissions(graph: Graph, moves: list[Edge]) -> Moore:
    automaton = graph.automaton()
    emissions: dict[str, list[float]] = {}
    for edge in (edge for edge in moves if edge.attributes["probability"]):
        if not NUMBER.fullmatch(chance := edge.attributes["probability"]):
            raise Error(f"the probability of the edge from {edge.source} to {edge.target} is not a number")
        label = graph.outputs.get(edge.source, label_of(edge.source in graph.accepting))
        row = emissions.setdefault(label, [0.0] * len(automaton.alphabet))
        row[automaton.alphabet.index(_unescaped(edge.attributes["label"]))] = float(chance)
    return replace(automaton, emissions=emissions or None)


def _is_markov_chain(states: list[Node], moves: list[Edge]) -> bool:
    """Its edges have only numbers, and not only whole ones, and no state has an output beside its name."""
    labels = [edge.attributes["label"].strip() for edge in moves]
    has_numbers = all(map(NUMBER.fullmatch, labels)) and any("." in label for label in labels)
    return has_numbers and all(_state_output(state) is None for state in states)


def _read_flexfringe(graph: Graph, states: list[Node], moves: list[Edge]) -> None:
    """A state counts the traces of each type that end in it. Type 1 accepts; an edge has its symbol, then counts."""
    commonest = {}
    for state in states:
        ending = re.search(r"fin:(.*?)(?:path:|$)", state.attributes["label"], re.DOTALL)
        counts = {kind: int(count) for kind, count in re.findall(r"([^\s:,]+):(\d+)", ending[1] if ending else "")}
        if any(counts.values()):
            commonest[state] = max(sorted(counts), key=counts.__getitem__)
    if set(commonest.values()) <= {"0", "1"}:
        graph.accepting |= {state for state, kind in commonest.items() if kind == "1"}
        if not graph.accepting:
            notify("no state ends a trace of type 1, so this is read as the empty language")
    else:
        graph.outputs = {state: commonest.get(state, "unknown") for state in states}
    for edge in moves:
        label = _shown(edge.attributes["label"])
        for symbol in re.findall(r"([^\s\]]+)\s*\[[^\]]*\]", label) or label.split()[:1]:
            graph.add(edge.source, symbol, edge.target)


def _read_by_convention(graph: Graph, states: list[Node], moves: list[Edge]) -> None:
    outputs = {state: output for state in states if (output := _state_output(state)) is not None}
    labels = [_shown(edge.attributes["label"]) for edge in moves]
    with_output = [bool(BREAK.search(label) or re.search(r"\S\s*/", label)) for label in labels]
    records = any("record" in state.attributes["shape"].lower() for state in outputs)
    mealy = any(with_output) and not records and (all(with_output) or not (graph.accepting or outputs))
    if not mealy and (len(outputs) == len(states) or not graph.accepting):
        graph.outputs = dict(outputs.items())
    if not (mealy or graph.outputs or graph.accepting):
        notify("no state accepts (shape=doublecircle) and none has an output, so this is read as the empty language")
    if mealy and graph.accepting:
        notify("the edges read input/output, so this is a Mealy machine, and its double circles are dropped")
    for edge, label in zip(moves, labels):
        for symbol, output in _transductions(label) if mealy else [(symbol, None) for symbol in _symbols(label)]:
            graph.add(edge.source, None if symbol in EMPTY_MOVE else symbol, edge.target, output)


def _state_text(state: Node) -> str:
    label = state.attributes["label"]
    return _shown(state.name if label in ("", r"\N") else label)


def _state_output(state: Node) -> str | None:
    """From `name|output`, `{ name | output }` or `name / output`, in the label or else in the name."""
    label = BREAK.sub("\n", _state_text(state))
    found = re.fullmatch(r"\{[^|]*\|(.*)\}|[^|]*\|(.*)|[^/]*/(.*)", label, re.DOTALL)
    return found and found[found.lastindex or 0].strip()


def _transductions(label: str) -> list[tuple[str, str | None]]:
    if BREAK.search(label):  # LearnLib: inputs joined by bars, a line break, the output
        inputs, output = BREAK.split(label, 1)
        return [(symbol.strip(), output.strip()) for symbol in inputs.split("|")]
    parts = [line.partition("/") for line in label.splitlines() if line.strip()]
    return [(symbol.strip(), output.strip() if slash else None) for symbol, slash, output in parts]


def _symbols(label: str) -> list[str]:
    """Split at line breaks, and at commas outside brackets. A bracket that is never closed is a symbol."""
    pieces = re.findall(
        r"(?:\((?:[^()]|\([^()]*\))*[^(),]\)|\[[^\[\]]*[^\[\],]\]|\{[^{}]*[^{},]\}|<[^<>]*[^<>,]>|[^,\r\n])+", label
    )
    symbols = [piece.strip() for piece in pieces if piece.strip()] or [label]
    return re.split(r"\s*,\s*", label) if re.fullmatch(r"[^\w\s](\s*,\s*[^\w\s,])+", label) else symbols
