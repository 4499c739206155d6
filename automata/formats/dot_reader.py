"""Reading automata from Graphviz DOT files.

DOT has no standard for automata, so the reader detects which convention a file follows: that of cachestate, of the
transducer toolkits OpenFst and HFST, or of the learner FlexFringe; a Markov chain or hidden Markov model; or the common
style of AALpy, LearnLib and hand-written files. In that style, an arrow from an invisible node marks the start, a
double circle accepts, `name|output` on a node is a Moore output, and `input/output` on an edge is a Mealy output.

A *move* is a transition, and an *empty move* reads no symbol. Moves are collected in a `Graph`, which may be partial or
nondeterministic, and which `Graph.automaton` makes a complete Moore machine. A `Drawing` is the parsed DOT graph, in
which an absent attribute of a node or an edge is "". A *label* is the DOT attribute: the text on a node or an edge.
"""

import re
from dataclasses import replace

from cachestate.automata.formats.dot_kinds import check_moves, check_no_comparison
from cachestate.automata.formats.dot_labels import (
    BREAK,
    NUMBER,
    label_text,
    split_symbols,
    state_output,
    state_text,
    transductions,
    unescaped,
)
from cachestate.automata.formats.dot_process import process_moves_of
from cachestate.automata.formats.dot_writer import KIND  # the graph attribute that marks cachestate's own files
from cachestate.automata.formats.graphviz import Drawing, Edge, Node, parse
from cachestate.automata.formats.symbols import EMPTY_MOVE, check_no_wildcards, warn_of_empty_moves, warn_of_sets
from cachestate.automata.formats.transducers import Arc, parse_weight, transducer_to_moore
from cachestate.automata.graph import Graph
from cachestate.automata.moore import Moore, label_of
from cachestate.automata.processes.hidden_markov import from_markov_chain, from_moves
from cachestate.automata.processes.weighted import WeightedAutomaton
from cachestate.util.errors import Error, warn

SECOND_GRAPH = re.compile(r"\}\s*(strict\s+)?digraph\b")
HFST_LABEL_BYTES = 63  # HFST truncates a label to this length
NUMBERED = re.compile(r"[^\W\d]*_?\d+")  # a typical state name, such as q0 or s_1


def read(text: str) -> Moore | WeightedAutomaton:
    """Parse DOT text as a weighted automaton if it draws a Markov chain or a hidden Markov model, else a Moore machine.

    Those two are recognised by probabilities on all edges, with no accepting state. In a file that cachestate wrote,
    probabilities instead become the Moore machine's `emissions`: the next symbol's distribution for each state output.
    """
    drawing = parse(text)
    if drawing.attributes.get(KIND) == "weighted":
        raise Error("this is only a picture of a weighted automaton; give its .json")
    if SECOND_GRAPH.search(text):
        warn("the file holds several graphs, and only the first is read")
    bold = [node for node in drawing.nodes if "bold" in node.attributes["style"]]
    if drawing.name == "FST" and len(bold) == 1:  # OpenFst draws the start state in bold
        return _read_openfst(drawing, bold[0])
    entered = {edge.target for edge in drawing.edges}
    labelled = {edge.source for edge in drawing.edges if edge.attributes["label"].strip()}
    arrows = [e for e in drawing.edges if e.source not in entered and _is_start_arrow(e, e.source in labelled)]
    markers = {arrow.source for arrow in arrows}
    moves = [edge for edge in drawing.edges if edge.source not in markers and "invis" not in edge.attributes["style"]]
    starts = [arrow.target for arrow in arrows] or [n for n in drawing.nodes if n.attributes["initial"] == "true"]
    starts = starts or (bold if len(bold) == 1 else [])
    if _is_hfst(drawing, moves, bool(starts)):
        return _read_hfst(moves, starts or [node for node in drawing.nodes if node.name == "q0"])
    # The algebra system GAP draws the start state as a triangle.
    starts = starts or [node for node in drawing.nodes if node.attributes["shape"] == "triangle"]
    if not starts:
        raise Error("there is no start state; point to it with an arrow from a node with shape=point")
    states = list(dict.fromkeys([*starts, *(node for edge in moves for node in (edge.source, edge.target))]))
    graph = Graph(list(starts), {node for node in drawing.nodes if _accepts(node)})
    for edge in moves:
        if not edge.attributes["label"]:
            raise Error(f"the edge from {edge.source} to {edge.target} has no label; write ε for an empty move")
    if KIND in drawing.attributes:
        _read_cachestate(graph, states, moves, drawing.attributes[KIND])
        return _with_emissions(graph, moves)
    if not graph.accepting and _is_markov_chain(states, moves):
        steps = [(edge.source, edge.target, float(edge.attributes["label"])) for edge in moves]
        return from_markov_chain(starts[0], {state: state_text(state) for state in states}, steps)
    # A hidden Markov model has a symbol and a probability on each edge.
    if not graph.accepting and (process_moves := process_moves_of(moves)):
        return from_moves(sorted({move.symbol for move in process_moves}), {starts[0]: 1.0}, process_moves)
    if any(marker.name == "I" for marker in markers) and re.search(r"flexfringe|fin: ?.*path:", text, re.DOTALL):
        _read_flexfringe(graph, states, moves)
    else:
        check_moves(drawing, moves)  # refuses other kinds of machine, such as pushdown automata
        _read_by_convention(graph, states, moves)
    return graph.automaton()


def _split_weight(text: str) -> tuple[str, float]:
    """Split `text/weight` into its two parts. The weight is 0 if there is none."""
    rest, _, last = text.rpartition("/")
    return (rest, weight) if rest and (weight := parse_weight(last)) is not None else (text, 0)


def _is_hfst(drawing: Drawing, moves: list[Edge], has_start: bool) -> bool:
    """Return whether `hfst-fst2txt` wrote the graph.

    That program names the graph H and the start q0, draws no start arrow, and ends each label with a space.
    """
    names = {node.name for edge in moves for node in (edge.source, edge.target)}
    is_named = drawing.name == "H" and "q0" in names and all(re.fullmatch(r"q\d+", name) for name in names)
    return is_named and (not has_start or all(edge.attributes["label"].endswith(" ") for edge in moves))


def _read_hfst(moves: list[Edge], starts: list[Node]) -> Moore:
    """Read HFST's DOT. A label lists `input:output/weight` for each arc between two states, and `00` is epsilon."""
    arcs = []
    for edge in moves:
        label = edge.attributes["label"].removesuffix(" ")
        if len(label.encode()) >= HFST_LABEL_BYTES:
            raise Error(f'HFST has cut the label "{label}" short, so symbols are missing; give its .att file')
        for text, weight in map(_split_weight, label.split(", ")):
            sides = re.fullmatch("(.+?):(.+)", text)
            check_no_wildcards(pair := list(sides.groups()) if sides else [text, text])
            symbol, output = ("<eps>" if side == "00" else side for side in pair)
            arcs.append(Arc(edge.source, edge.target, symbol, output, weight))
    states = {node for edge in moves for node in (edge.source, edge.target)}
    return transducer_to_moore(
        starts[0], arcs, {node: _split_weight(state_text(node))[1] for node in states if _accepts(node)}
    )


def _read_openfst(drawing: Drawing, start: Node) -> Moore:
    """Read the DOT of OpenFst's `fstdraw`. A label is `input:output/weight`; the last two parts are optional."""
    labels = [_split_weight(unescaped(edge.attributes["label"])) for edge in drawing.edges]
    has_outputs, arcs = all(re.fullmatch(".+:.+", text) for text, _ in labels), []
    for edge, (text, weight) in zip(drawing.edges, labels):
        cut = text.index(":", 1) if has_outputs else None
        arcs.append(Arc(edge.source, edge.target, text[:cut], text[cut + 1 :] if cut else text, weight))
    return transducer_to_moore(
        start, arcs, {node: _split_weight(state_text(node))[1] for node in drawing.nodes if _accepts(node)}
    )


def _is_start_arrow(edge: Edge, source_has_moves: bool) -> bool:
    """Return whether an edge from a node that no edge enters only marks the start state."""
    node, shape = edge.source, edge.source.attributes["shape"].lower()
    bare = shape in ("none", "plaintext", "plain") and shape != edge.target.attributes["shape"]
    hidden = bare or shape == "point" or "invis" in node.attributes["style"]
    return hidden or not node.name.strip() or node.name.startswith("__start") or not source_has_moves


def _accepts(node: Node) -> bool:
    """Return whether a node is drawn with a double outline."""
    rings = node.attributes["peripheries"]
    return float(rings) > 1 if rings.isdecimal() else node.attributes["shape"].lower().startswith("double")


def _read_cachestate(graph: Graph, states: list[Node], moves: list[Edge], kind: str) -> None:
    """Fill `graph` from a file that cachestate wrote. `kind` is "dfa" or "moore", and each edge has just one symbol."""
    for state in states:
        _, bar, output = unescaped(state.attributes["label"]).partition("|")
        if kind == "moore":
            graph.outputs[state] = output if bar else None
    for edge in moves:
        graph.add(edge.source, unescaped(edge.attributes["label"]), edge.target)


def _with_emissions(graph: Graph, moves: list[Edge]) -> Moore:
    """Build the automaton, with next-symbol probabilities from the edges' `probability` attributes, if any."""
    automaton = graph.automaton()
    emissions: dict[str, list[float]] = {}
    for edge in (edge for edge in moves if edge.attributes["probability"]):
        if not NUMBER.fullmatch(probability := edge.attributes["probability"]):
            raise Error(f"the probability of the edge from {edge.source} to {edge.target} is not a number")
        output = graph.outputs.get(edge.source)
        output = label_of(edge.source in graph.accepting) if output is None else output  # "accept" or "reject"
        row = emissions.setdefault(output, [0.0] * len(automaton.alphabet))
        row[automaton.alphabet.index(unescaped(edge.attributes["label"]))] = float(probability)
    return replace(automaton, emissions=emissions or None)


def _is_markov_chain(states: list[Node], moves: list[Edge]) -> bool:
    """Return whether all edge labels are numbers, some with a decimal point, and no state shows `name|output`."""
    labels = [edge.attributes["label"].strip() for edge in moves]
    has_numbers = all(map(NUMBER.fullmatch, labels)) and any("." in label for label in labels)
    return has_numbers and all(state_output(state) is None for state in states)


def _read_flexfringe(graph: Graph, states: list[Node], moves: list[Edge]) -> None:
    """Fill `graph` from FlexFringe's DOT.

    A node counts the training words (traces) of each class (type) that end in it, and its output is the commonest type.
    If the types are 0 and 1, then type 1 accepts. An edge's label has its symbol, followed by counts.
    """
    commonest = {}
    for state in states:
        ending = re.search(r"fin:(.*?)(?:path:|$)", state.attributes["label"], re.DOTALL)
        counts = {
            kind: int(count) for kind, count in re.findall(r"([^\s:,]+):([0-9]{1,18})", ending[1] if ending else "")
        }
        if any(counts.values()):
            commonest[state] = max(sorted(counts), key=counts.__getitem__)
    if set(commonest.values()) <= {"0", "1"}:
        graph.accepting |= {state for state, kind in commonest.items() if kind == "1"}
        if not graph.accepting:
            warn("no state ends a trace of type 1, so this is read as the empty language")
    else:
        graph.outputs = {state: commonest.get(state, "unknown") for state in states}
    for edge in moves:
        check_no_comparison(label := label_text(edge.attributes["label"]))  # refuses a guard such as x < 3
        for symbol in re.findall(r"([^\s\]]+)\s*\[[^\]]*\]", label) or label.split()[:1]:
            graph.add(edge.source, symbol, edge.target)


def _read_by_convention(graph: Graph, states: list[Node], moves: list[Edge]) -> None:
    """Fill `graph` from a file in the common style, inferring whether it is an acceptor, a Moore or a Mealy machine."""
    outputs = {state: output for state in states if (output := state_output(state)) is not None}
    labels = [label_text(edge.attributes["label"]) for edge in moves]
    # An edge's output follows a slash or, in LearnLib's files, an HTML line break.
    with_output = [bool(BREAK.search(label) or re.search(r"\S\s*/", label)) for label in labels]
    # Nodes of Graphviz's record shape show Moore outputs, as `{ name | output }`.
    records = any("record" in state.attributes["shape"].lower() for state in outputs)
    mealy = any(with_output) and not records and (all(with_output) or not (graph.accepting or outputs))
    if not mealy and (len(outputs) == len(states) or not graph.accepting):
        graph.outputs = dict(outputs.items())
    if not (mealy or graph.outputs or graph.accepting):
        graph.outputs = dict(_bare_outputs(states).items())
    elif outputs and not graph.outputs:
        warn(f'the text "{state_text(next(iter(outputs)))}" is read as the name of a state, and not as an output')
    if mealy and graph.accepting:
        warn("the edges read input/output, so this is a Mealy machine, and its double circles are dropped")
    for edge, label in zip(moves, labels):
        # `transductions` splits a label into its (input, output) pairs.
        for symbol, output in transductions(label) if mealy else [(symbol, None) for symbol in split_symbols(label)]:
            graph.add(edge.source, None if symbol in EMPTY_MOVE else symbol, edge.target, output)
    symbols = sorted({symbol for _, symbol in graph.moves if symbol is not None})
    # Each string in `symbols` is taken literally, as one symbol, which the file's author may not have meant.
    warn_of_empty_moves(symbols, "for that, write ε")  # if one looks like epsilon, such as "eps"
    check_no_wildcards(symbols)  # raises if one stands for any other symbol, or is cut short with "..."
    warn_of_sets(symbols)  # if one looks like a set of symbols, such as "[a-z]" or "a|b"


def _bare_outputs(states: list[Node]) -> dict[Node, str]:
    """Take each node's whole text as its Moore output, as AALpy does. Return nothing if the texts are just names.

    They are names if they are distinct, and each is the node's DOT name or looks like q0.
    """
    texts = {state: state_text(state) for state in states}
    is_named = all(text == state.name or NUMBERED.fullmatch(text) for state, text in texts.items())
    if is_named and len(set(texts.values())) == len(texts):
        warn("no state accepts (shape=doublecircle) or shows name|output, so this is read as the empty language")
        return {}
    warn("no state accepts (shape=doublecircle), so the text on each is read as its output")
    return texts
