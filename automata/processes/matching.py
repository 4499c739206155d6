"""Approximate isomorphism of two probabilistic automata: the same transitions, and close next-symbol probabilities.

Each is a Moore machine in which a state's output, its *label*, stands for next-symbol probabilities, its *emissions*.
Symbols of probability 0 may lead to a sink with the label `DEAD`. `Pdfa.of` gives the transitions (`delta`) and the
emissions as arrays [state, symbol].
"""

from cachestate.automata.moore import DEAD, Moore
from cachestate.automata.processes.process import Pdfa, total_variation


def counterparts(ours: Moore, theirs: Moore, tolerance: float) -> dict[int, int] | None:
    """Match the states of two automata with emissions, by walking both along the words of positive probability.

    Matched states must *allow* the same symbols, that is, give them positive probability. Their next-symbol
    distributions must be within `tolerance` in total variation.

    A start state has no label if nothing is predicted for the empty word, and then `tolerance` does not apply to it.
    The match must be one-to-one, except that an unlabelled start of `ours` may share its counterpart with another
    state. If both automata have a `DEAD` sink, the sinks are matched with each other.

    Returns:
        The state of `theirs` for each state of `ours` that is reached, or None if there is no such match.
    """
    our_pdfa, their_pdfa = Pdfa.of(ours), Pdfa.of(theirs)
    pairs = [(ours.start, theirs.start)]
    matched: dict[int, int] = {}
    for our_state, their_state in pairs:
        if our_state in matched:
            if matched[our_state] != their_state:
                return None
            continue
        matched[our_state] = their_state
        is_unlabelled = ours.labels[our_state] is None or theirs.labels[their_state] is None
        is_possible = our_pdfa.emissions[our_state] > 0
        if (is_possible != (their_pdfa.emissions[their_state] > 0)).any():
            return None
        if (
            not is_unlabelled
            and total_variation(our_pdfa.emissions[our_state], their_pdfa.emissions[their_state]) > tolerance
        ):
            return None
        pairs += zip(
            our_pdfa.delta[our_state, is_possible].tolist(), their_pdfa.delta[their_state, is_possible].tolist()
        )
    labelled = [their_state for our_state, their_state in matched.items() if ours.labels[our_state] is not None]
    if len(set(labelled)) < len(labelled):
        return None
    if DEAD in ours.labels and DEAD in theirs.labels:
        matched[ours.labels.index(DEAD)] = theirs.labels.index(DEAD)
    return dict(sorted(matched.items()))
