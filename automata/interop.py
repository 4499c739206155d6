"""Conversion of machines to and from the objects of AALpy, automata-lib and networkx.

An object is recognised by the module and name of its class, so reading it does not import its library. An automaton is
first read into a `Graph`, which may be partial or nondeterministic, and `Graph.automaton` turns that into a `Moore`
machine. There, a state's output is called its *label*: a string (`label_of` makes one from any value), or None. A DFA
is a Moore machine with the labels "accept" and "reject".
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from cachestate.automata.graph import Graph
from cachestate.automata.moore import ACCEPT, Moore, label_of, require_labels
from cachestate.automata.processes.hidden_markov import from_markov_chain
from cachestate.automata.processes.weighted import WeightedAutomaton
from cachestate.util.errors import Error
from cachestate.util.imports import import_optional


def to_networkx(automaton: Moore) -> Any:
    """Convert to a `MultiDiGraph`, with each state's label and each edge's symbol in the attribute `label`.

    The graph itself gets the attributes `start` and `alphabet`.
    """
    graph = import_module("networkx").MultiDiGraph(start=automaton.start, alphabet=automaton.alphabet)
    graph.add_nodes_from((state, {"label": label}) for state, label in enumerate(automaton.labels))
    for state, row in enumerate(automaton.delta):
        for symbol, target in zip(automaton.alphabet, row):
            graph.add_edge(state, target, key=symbol, label=symbol)
    return graph


def to_aalpy(automaton: Moore) -> Any:
    """Convert to AALpy's `Dfa` or `MooreMachine`, or to its `MealyMachine` if the start state has no label."""
    require_labels(automaton, "AALpy")  # raises if a transition enters a state without a label
    aalpy_automata, rows = import_optional("aalpy.automata", "aalpy"), list(enumerate(automaton.labels))
    if mealy := None in automaton.labels:  # a transition's output is then the label of its target
        machine_class, states = aalpy_automata.MealyMachine, [aalpy_automata.MealyState(f"s{n}") for n, _ in rows]
    elif automaton.is_dfa:
        machine_class, states = (
            aalpy_automata.Dfa,
            [aalpy_automata.DfaState(f"s{n}", label == ACCEPT) for n, label in rows],
        )
    else:
        machine_class, states = (
            aalpy_automata.MooreMachine,
            [aalpy_automata.MooreState(f"s{n}", label) for n, label in rows],
        )
    for state, row in zip(states, automaton.delta):
        for symbol, target in zip(automaton.alphabet, row):
            state.transitions[symbol] = states[target]
            if mealy:
                state.output_fun[symbol] = automaton.labels[target]
    return machine_class(states[automaton.start], states)


def to_automata_lib(automaton: Moore) -> Any:
    """Convert a DFA to automata-lib's `DFA`."""
    if not automaton.is_dfa:
        raise Error("automata-lib has no Moore machines; the labels must be accept and reject")
    return import_optional("automata.fa.dfa", "automata-lib").DFA(
        states=set(range(automaton.states)),
        input_symbols=set(automaton.alphabet),
        transitions={state: dict(zip(automaton.alphabet, row)) for state, row in enumerate(automaton.delta)},
        initial_state=automaton.start,
        final_states={state for state, label in enumerate(automaton.labels) if label == ACCEPT},
    )


def from_aalpy_chain(machine: Any) -> WeightedAutomaton | None:
    """Convert AALpy's `MarkovChain` to a weighted automaton. Return None for any other object."""
    if not any(base.__module__ == "aalpy.automata.MarkovChain" for base in type(machine).__mro__):
        return None
    outputs = {state.state_id: str(state.output) for state in machine.states}
    moves = [
        (source.state_id, target.state_id, probability)
        for source in machine.states
        for target, probability in source.transitions
    ]
    return from_markov_chain(machine.initial_state.state_id, outputs, moves)


def from_object(machine: Any, alphabet: Sequence[str] | None = None) -> Moore:
    """Convert an AALpy, automata-lib or networkx object to a complete Moore machine, over `alphabet` if it is given."""
    readers = {"aalpy": _from_aalpy, "automata": _from_automata_lib, "networkx": _from_networkx}
    for base in type(machine).__mro__:
        if reader := readers.get(base.__module__.partition(".")[0]):
            graph = reader(machine, {base.__name__ for base in type(machine).__mro__})
            graph.alphabet = alphabet or graph.alphabet
            return graph.automaton()
    # The caller also accepts programs in the RASP language, and has already ruled those out.
    raise Error(f"a {type(machine).__name__} is neither an automaton nor a RASP program")


def _from_aalpy(machine: Any, class_names: set[str]) -> Graph:
    if class_names.isdisjoint({"Dfa", "MooreMachine", "MealyMachine"}):
        raise Error(
            f"AALpy's {type(machine).__name__} is not a DFA, a Moore machine or a Mealy machine, nor a Markov chain"
        )
    graph = Graph([id(machine.initial_state)])  # the first argument lists the start states
    for state in machine.states:
        graph.names[id(state)] = str(state.state_id)
        if "MooreMachine" in class_names:
            graph.outputs[id(state)] = label_of(state.output)
        elif "Dfa" in class_names and state.is_accepting:
            graph.accepting.add(id(state))
        for symbol, target in state.transitions.items():
            output = label_of(state.output_fun[symbol]) if "MealyMachine" in class_names else None
            graph.add(id(state), str(symbol), id(target), output)
    return graph


def _from_automata_lib(machine: Any, class_names: set[str]) -> Graph:
    if class_names.isdisjoint({"DFA", "NFA"}):
        raise Error(f"automata-lib's {type(machine).__name__} is not a DFA or an NFA")
    graph = Graph([machine.initial_state], set(machine.final_states), alphabet=sorted(map(str, machine.input_symbols)))
    for state, moves in machine.transitions.items():
        for symbol, targets in moves.items():
            for target in targets if "NFA" in class_names else [targets]:
                graph.add(state, str(symbol) or None, target)  # None makes an epsilon move
    return graph


def _from_networkx(machine: Any, class_names: set[str]) -> Graph:
    """Read a graph in the form that `to_networkx` writes: `start` on the graph, and `label` on nodes and edges."""
    if "start" not in machine.graph or not machine.is_directed():
        raise Error('a networkx graph must be directed, and name its start state in graph["start"]')
    raw_labels = {node: attributes["label"] for node, attributes in machine.nodes(data=True) if "label" in attributes}
    labels = {node: None if label is None else label_of(label) for node, label in raw_labels.items()}
    graph = Graph([machine.graph["start"]], alphabet=machine.graph.get("alphabet"))
    if set(labels.values()) <= {ACCEPT, "reject"} and len(labels) == len(machine):
        graph.accepting = {node for node, label in labels.items() if label == ACCEPT}
    elif not labels:
        raise Error("the graph's nodes have no `label`")
    else:
        graph.outputs = labels
    for source, target, symbol in machine.edges(data="label"):
        if symbol is None:
            raise Error(f"the edge from {source} to {target} has no `label`")
        graph.add(source, str(symbol), target)
    return graph
