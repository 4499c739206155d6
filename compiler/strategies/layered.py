"""The "layered" way to write an automaton in RASP: as a *chain* (cascade product) of cyclic counters with resets.

On each symbol, a counter either adds an amount modulo its size or is reset to a value. That *action*, a pair (is a
reset, amount or value), depends on the symbol and on the *outer state*, the joint state of the earlier counters.

So a counter's value is the sum of everything ever added to it, plus an offset fixed by its last reset. The sum comes
from counting heads, and the offset from a head that attends to the last reset. The transformer's depth depends on the
automaton and not on the word length. RASP is the language that Tracr compiles into transformer weights.
"""

from collections.abc import Mapping

from tracr.rasp import rasp

from cachestate.automata.counters import Counter, counter_chain
from cachestate.automata.machine import Automaton
from cachestate.compiler.strategies.idioms import occurrences, output_of, previous
from cachestate.util.errors import Error, LimitError

MAX_STATES = 400


def layered(automaton: Automaton, outputs: Mapping[str, int], length: int) -> rasp.SOp:
    """Return a RASP program that gives, at each position, `outputs[label]` for the label (the output) of the state.

    `outputs` maps each label to the index of its logit. The program works at any word length, so `length` is unused.
    Raises `Error` if no chain of counters is found.
    """
    # Minimising can hide the chain, so the reachable part of the automaton as given (`canonical`) is tried too.
    for machine in dict.fromkeys([automaton.minimal(), automaton.canonical()]):
        if machine.states > MAX_STATES:
            raise LimitError(f"chains of counters are sought in up to {MAX_STATES} states")
        if (chain := counter_chain(machine.delta, machine.start)) is not None:
            state = None
            for counter in chain:
                state = _with_counter(state, counter)
            return rasp.Map(output_of(machine, outputs), rasp.Full(0) if state is None else state)
    raise Error("the automaton is not a cascade product of cyclic counters with resets")


def _with_counter(outer: rasp.SOp | None, counter: Counter) -> rasp.SOp:
    """Return the joint state of the earlier counters and this one. `outer` is None for the first counter.

    `counter.actions` [outer state][symbol] is its action, and `counter.members` [outer state][value] the joint state.
    Before the first symbol, the outer state is `start_block` and the counter's value is `start_value`.
    """
    if all(row == counter.actions[0] for row in counter.actions):
        action = rasp.Map(counter.actions[0].__getitem__, rasp.tokens)
    else:
        before = previous(outer, counter.start_block)  # the outer state at the previous position
        action = rasp.SequenceMap(lambda old, symbol: counter.actions[old][symbol], before, rasp.tokens)
    value = _value(action, counter)
    if outer is None:
        return rasp.Map(counter.members[0].__getitem__, value)
    members = counter.members  # an outer state with only one joint state ignores the counter's value
    return rasp.SequenceMap(lambda row, column: members[row][column % len(members[row])], outer, value)


def _value(action: rasp.SOp, counter: Counter) -> rasp.SOp:
    """Return the counter's value at each position, given its action there."""
    modulus, actions = counter.modulus, {action for row in counter.actions for action in row}
    if all(reset for reset, _ in actions):
        return rasp.Map(lambda act: act[1], action)
    total = _sum(action, {amount for reset, amount in actions if not reset} - {0}, modulus)
    if not any(reset for reset, _ in actions):
        return rasp.Map(lambda added: (added + counter.start_value) % modulus, total)
    resets = occurrences(action, lambda act: act[0])  # the number of resets so far, which is the last one's number
    reset_number = rasp.SequenceMap(lambda act, count: count if act[0] else -1, action, resets)
    offset = rasp.SequenceMap(lambda act, added: (act[1] - added) % modulus if act[0] else 0, action, total)
    last = rasp.Aggregate(rasp.Select(reset_number, resets, rasp.Comparison.EQ), offset, counter.start_value)
    return rasp.SequenceMap(lambda fixed, added: (fixed + added) % modulus, last, total)


def _sum(action: rasp.SOp, amounts: set[int], modulus: int) -> rasp.SOp:
    """Return the running sum of the amounts added, modulo `modulus`.

    This takes one counting head for each distinct amount, or one for each bit of the amounts if that is fewer.
    """
    # Each head counts the positions whose amount is in the set `counted`, and that count is multiplied by `weight`.
    by_bit = {2**n: {a for a in amounts if a >> n & 1} for n in range(max(amounts, default=0).bit_length())}
    total = None
    for weight, counted in min({amount: {amount} for amount in sorted(amounts)}, by_bit, key=len).items():
        times = occurrences(action, lambda act, counted=counted: not act[0] and act[1] in counted)  # type: ignore[misc]
        part = rasp.Map(lambda count, weight=weight: count * weight % modulus, times)
        total = part if total is None else rasp.SequenceMap(lambda a, b: (a + b) % modulus, total, part)
    return rasp.Full(0) if total is None else total
