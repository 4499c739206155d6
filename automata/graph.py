"""An intermediate form for machines that are read from files and other libraries, and its conversion to `Moore`.

A `Graph` may be partial, nondeterministic or a Mealy machine. An acceptor is determinised by the subset construction, a
Mealy machine's outputs are moved onto states, and missing transitions go to a new sink state. That state rejects in an
acceptor, and otherwise has the label `DEAD`. A *label* is the output of a state of `Moore`, a *move* is a transition,
and an *empty move* is an epsilon transition.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from cachestate.automata.moore import ACCEPT, DEAD, REJECT, SINK_NAME, Moore, check_size, explore
from cachestate.util.errors import Error, LimitError

MAX_SUBSET_WORK = 20_000_000  # the most states, summed over all the sets that a subset construction computes


@dataclass
class Graph:
    """A state graph under construction.

    It is a Mealy machine if its transitions have outputs, a Moore machine if its states have, and otherwise an
    acceptor. `moves` maps (source, symbol) to an ordered set of (target, output), which is stored as the keys of a
    dictionary.
    """

    starts: list[Hashable] = field(default_factory=list)
    accepting: set[Hashable] = field(default_factory=set)
    outputs: dict[Hashable, str | None] = field(default_factory=dict)
    moves: dict[tuple[Hashable, str | None], dict[tuple[Hashable, str | None], None]] = field(default_factory=dict)
    alphabet: Sequence[str] | None = None  # by default, the symbols on the moves, sorted
    names: dict[Hashable, str] = field(default_factory=dict)  # by default, a state's name is `str(state)`

    def add(self, source: Hashable, symbol: str | None, target: Hashable, output: str | None = None) -> None:
        """Add a transition. A symbol of None makes it an epsilon transition."""
        self.moves.setdefault((source, symbol), {})[target, output] = None

    def automaton(self) -> Moore:
        """Return the equivalent complete deterministic Moore machine, with only its reachable states."""
        if not self.starts:
            raise Error("there is no start state")
        alphabet = self.alphabet or sorted({symbol for _, symbol in self.moves if symbol is not None})
        if not alphabet:
            raise Error("no move reads a symbol, so there is no alphabet")
        check_size(len({source for source, _ in self.moves}), len(alphabet))
        mealy = any(output is not None for ends in self.moves.values() for _, output in ends)
        return self._with_outputs(alphabet, mealy) if mealy or self.outputs else self._acceptor(alphabet)

    def _acceptor(self, alphabet: Sequence[str]) -> Moore:
        """Determinise the graph by the subset construction, with epsilon closures."""
        work = 0

        def closure(states: Iterable[Hashable]) -> frozenset:
            nonlocal work
            reached = set(states)
            queue = list(reached)
            for state in queue:
                for target, _ in self.moves.get((state, None), ()):
                    if target not in reached:
                        reached.add(target)
                        queue.append(target)
            if (work := work + len(reached)) > MAX_SUBSET_WORK:
                raise LimitError(
                    f"making this automaton deterministic takes over {MAX_SUBSET_WORK:,} steps, which is the limit"
                )
            return frozenset(reached)

        def step(states: frozenset, symbol: str) -> frozenset:
            return closure(target for state in states for target, _ in self.moves.get((state, symbol), ()))

        # `explore` returns the states that `step` reaches, and the transition table over their indices.
        subsets, delta = explore(alphabet, closure(self.starts), step)
        labels = [REJECT if self.accepting.isdisjoint(states) else ACCEPT for states in subsets]
        if any(len(states) > 1 for states in subsets):  # the graph's state names do not apply to sets of states
            return Moore(alphabet, delta, labels)
        return Moore(alphabet, delta, labels, names=[self._name(next(iter(states), None)) for states in subsets])

    def _name(self, state: Hashable) -> str:
        return SINK_NAME if state is None else self.names.get(state, str(state))

    def _with_outputs(self, alphabet: Sequence[str], mealy: bool) -> Moore:
        """Convert a Moore or Mealy machine, which must be deterministic.

        A state of the result is a pair: a state of the graph, and the output with which it was entered. The sink is
        (None, `DEAD`), and its index is recorded as `Moore.missing`.
        """
        if len(set(self.starts)) > 1:
            raise Error(f"a machine with outputs has one start state, not both {self.starts[0]} and {self.starts[-1]}")
        for (source, symbol), ends in self.moves.items():
            if symbol is None:
                raise Error(f"state {source} has an empty move, which a machine with outputs cannot have")
            if mealy and any(output is None for _, output in ends):
                raise Error(f'the move from state {source} on "{symbol}" has no output, though other moves have')
            if len(ends) > 1:
                (one, a), (other, b) = list(ends)[:2]
                differ = a != b or self.outputs.get(one) != self.outputs.get(other)
                reason = "with different outputs" if differ else "in a machine with outputs"
                raise Error(f'state {source} has two moves on "{symbol}" (to {one} and to {other}) {reason}')

        def step(state: tuple, symbol: str) -> tuple:
            for target, output in self.moves.get((state[0], symbol), ()):
                if not mealy and target not in self.outputs:
                    raise Error(f"state {target} has no output, though other states have")
                return target, output if mealy else self.outputs[target]
            return None, DEAD

        start = self.starts[0], None if mealy else self.outputs.get(self.starts[0])
        states, delta = explore(alphabet, start, step)
        names = [self._name(state) for state, _ in states]
        missing = states.index((None, DEAD)) if (None, DEAD) in states else None
        return Moore(alphabet, delta, [label for _, label in states], names=names, missing=missing)
