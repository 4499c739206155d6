"""Detection of DOT graphs that look like finite automata over plain symbols, but are other kinds of machine.

These are automata on infinite words, pushdown and procedural automata, Turing machines, Markov decision processes,
stochastic Mealy machines, and automata with guards (conditions) on their edges. Each is refused with a message that
names it. A `Drawing` is a parsed DOT graph, and its *moves* are the edges that stand for transitions. The patterns
follow the drawings of the automata-learning libraries AALpy and LearnLib, among others.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from cachestate.automata.formats.dot_labels import BREAK, NUMBER, label_text, state_text, transductions
from cachestate.automata.formats.graphviz import Drawing, Edge
from cachestate.util.errors import Error, warn

ONLY_PLAIN = "only finite automata over plain symbols are read"
STACK = re.compile(r"/\s*(push|pop)\(.*\)$|/\s*\(['\"].*\)$")  # AALpy's two notations for stack operations
# A rule for a stack or a tape, such as `a, X → Y` or `a, X; Y`.
REWRITING = re.compile(r"\S\s*(→|->|\\to\b|\\rightarrow)\s*\S|\S\s*,\s*\S+\s*;\s*\S")
# A Boolean operator in a formula, such as `p & q` or `!(p)`.
CONNECTIVE = re.compile(r"[\w)](\s+[&|]\s+|\s*(&&|\|\||[∧∨])\s*|[&|](?=[!~¬]))[\w(!~¬]|^[!~¬]\(")
COMPARISON = re.compile(r"\w\s*([<>]=?|[=!]=|[≤≥])\s*-?\.?\d")
BIT_COLUMNS = re.compile(r"[01X]([ ,\n]+[01X])*")  # as the logic solver MONA draws an input; X stands for either bit
INFINITE_WORDS = re.compile(r"B(ü|u|ue)chi|Rabin|Streett|\b(Inf|Fin)\(")
WITH_PROBABILITY = re.compile(rf"([^/]+)(/.*)?:\s*({NUMBER.pattern})")
IN_PROCEDURE = re.compile(r"(\S+) \S+")  # the name of a state of a procedural automaton
SUM_TOLERANCE = 0.06  # how far probabilities may sum from 1, since AALpy writes them with two decimals


def check_moves(drawing: Drawing, moves: Sequence[Edge]) -> None:
    """Raise if the graph or its transitions `moves` belong to an unsupported kind of machine."""
    labels = [label_text(edge.attributes["label"]) for edge in moves]
    if INFINITE_WORDS.search(drawing.attributes.get("label", "")):
        raise Error(f"this is an automaton on infinite words; {ONLY_PLAIN}")
    _check_no_calls(moves, labels)
    _check_no_probabilities(moves, labels)
    for label in labels:
        if STACK.search(label):
            raise Error(f'"{label}" uses a stack, so this is a pushdown automaton; {ONLY_PLAIN}')
    _check_no_guards(drawing, [text.strip() for label in labels for text in _inputs(label)])


def _inputs(label: str) -> list[str]:
    """Return the input parts of an edge's label. Commas are kept, since they may be in a guard or a stack operation."""
    # LearnLib puts the output after an HTML line break, and `transductions` gives such a label's (input, output) pairs.
    return [symbol for symbol, _ in transductions(label)] if BREAK.search(label) else [label.partition("/")[0]]


def check_no_comparison(label: str) -> None:
    """Raise if a label has a numeric guard, such as `x < 3`."""
    if COMPARISON.search(label):
        raise Error(f'"{" ".join(label.split())}" has a guard on a number; {ONLY_PLAIN}')


def _check_no_calls(moves: Sequence[Edge], labels: Sequence[str]) -> None:
    """Raise on a procedural automaton, a set of automata that call one another.

    LearnLib names their states "PROCEDURE NUMBER", and draws calls as bold edges.
    """
    states = {node for edge in moves for node in (edge.source, edge.target)}
    named = [IN_PROCEDURE.fullmatch(state_text(state)) for state in states]
    if all(named):
        procedures = {match[1] for match in named if match}
        for edge, label in zip(moves, labels):
            if (call := label.partition("/")[0].strip()) in procedures and "bold" in edge.attributes["style"]:
                raise Error(f'"{call}" calls a procedure, so this is a procedural automaton; {ONLY_PLAIN}')


def _check_no_probabilities(moves: Sequence[Edge], labels: Sequence[str]) -> None:
    """Raise on a Markov decision process or a stochastic Mealy machine.

    AALpy labels their edges `input:probability` and `input/output:probability`. If every label ends in a number, the
    numbers are summed for each state and input. They count as probabilities if every sum lies between 0 and about 1,
    and either some label has a decimal point or every sum reaches 1. Otherwise this only warns.
    """
    sums: dict[tuple[object, str], float] = defaultdict(float)
    for edge, label in zip(moves, labels):
        if (match := WITH_PROBABILITY.fullmatch(label)) is None:
            return
        sums[edge.source, match[1]] += float(match[3])
    if not sums:
        return
    if all(0 <= total <= 1 + SUM_TOLERANCE for total in sums.values()) and (
        any("." in label for label in labels) or min(sums.values()) >= 1
    ):
        kind = "stochastic Mealy machine" if "/" in labels[0] else "Markov decision process"
        raise Error(f'"{labels[0]}" ends in a probability, so this is a {kind}; {ONLY_PLAIN}, and Markov chains')
    warn(f'the number in "{labels[0]}" is read as text, and not as a weight')


def _check_no_guards(drawing: Drawing, inputs: Sequence[str]) -> None:
    """Raise on inputs that are formulas, rewriting rules or MONA's bit vectors. Warn if one may be a formula."""
    is_mona, known = drawing.name == "MONA_DFA", set(inputs)
    negated = [text for text in inputs if re.fullmatch(r"[!~¬]\s*\w+", text)]
    constants = [text for text in inputs if text.lower() in ("true", "⊤")]
    for text in inputs:
        check_no_comparison(text)
        if REWRITING.search(text):
            raise Error(f'"{text}" is a move of a pushdown automaton or a Turing machine; for an output, write a/x')
        if BIT_COLUMNS.fullmatch(text) and "X" in text and (is_mona or "\n" in text):
            raise Error(f"the moves read columns of bits, as MONA draws them; {ONLY_PLAIN}")
    guards = [text for text in inputs if CONNECTIVE.search(text)]
    # An input such as `!p` may be a plain symbol. It is a guard in MONA's output, or beside the input `true` or `p`.
    guards += [text for text in negated if is_mona or constants or text[1:].strip() in known]
    if guards := guards + constants * is_mona:
        raise Error(f'"{guards[0]}" is a guard, a formula over propositions; {ONLY_PLAIN}')
    if ambiguous := negated + constants:
        warn(f'"{ambiguous[0]}" is read as a symbol, and not as a guard')
