"""Whether two automata with emissions have one shape, and emissions that are near each other."""

from cachestate.automata.moore import DEAD, Moore
from cachestate.automata.processes.process import Pdfa, total_variation


def counterparts(ours: Moore, theirs: Moore, tolerance: float) -> dict[int, int] | None:
    """For each of our states that a possible word reaches, theirs; None unless that is one to one.

    A start without a label stands for the other's start, which may have a second counterpart.
    """
    one, other = Pdfa.of(ours), Pdfa.of(theirs)
    pairs = [(ours.start, theirs.start)]
    matched: dict[int, int] = {}
    for own, their in pairs:
        if own in matched:
            if matched[own] != their:
                return None
            continue
        matched[own] = their
        is_open = ours.labels[own] is None or theirs.labels[their] is None
        is_possible = one.emissions[own] > 0
        if (is_possible != (other.emissions[their] > 0)).any():
            return None
        if not is_open and total_variation(one.emissions[own], other.emissions[their]) > tolerance:
            return None
        pairs += zip(one.delta[own, is_possible].tolist(), other.delta[their, is_possible].tolist())
    labelled = [their for own, their in matched.items() if ours.labels[own] is not None]
    if len(set(labelled)) < len(labelled):
        return None
    if DEAD in ours.labels and DEAD in theirs.labels:
        matched[ours.labels.index(DEAD)] = theirs.labels.index(DEAD)
    return dict(sorted(matched.items()))
