"""Changes to a certificate: any field, at any depth, to any type."""

import copy
import math

ODD_VALUES = [
    None, True, False, 0, 1, -1, 2, 3, 2**31, 10**400, 0.0, 1.0, 0.5, -0.5, 1e-320, 1e308, math.nan,
    math.inf, -math.inf,
    "", "0", "1", "dead", "0,1", "1,0", "axis", "letters", "support", "argmax", "cascade", "bounds", "enumeration",
    "\ud800", [], [0], [[0], [1]], [None], ["letters", 1, [0]], ["axis", 0, 0], ["axis", [0]], [[[1.0]]], {}, {"0": 0},
    "arrival", "entries", ["arrival", 3, 2, [3]], ["entries", 1, [0]],
]  # fmt: skip
HINTS = [("frames",), ("splits",), ("rounds",)]


def places(value, path=()):
    """Every place in a certificate; but of a long list only the ends, or the axes would crowd out all else."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    if path[:1] in HINTS and isinstance(value, list) and len(keys) > 2:
        keys = [keys[0], keys[-1]]
    for key in keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


def forged(certificate, rng):
    """With one to three places changed."""
    certificate = copy.deepcopy(certificate)
    for _ in range(rng.choice([1, 1, 2, 3])):
        *path, key = rng.choice(list(places(certificate)))
        holder = certificate
        for step in path:
            holder = holder[step]
        old, how = holder[key], rng.randrange(10)
        if how == 0:
            del holder[key]
        elif how < 5 and type(old) in (int, float) and abs(old) < 1e300:
            holder[key] = rng.choice([old + 1, old - 1, 2 * old, 0 * old, -old, float(old), [old], str(old)])
        elif how < 5 and isinstance(old, list) and old:
            holder[key] = rng.choice([old[::-1], old[1:], old[:-1], old + old[-1:], [old]])
        elif how < 7 and isinstance(holder, list):
            holder[key] = copy.deepcopy(rng.choice(holder))
        else:
            holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return certificate


def lengthened(certificate):
    """One symbol longer, and well formed: it has a margin for that length, and a case for each move to there."""
    machine, length = certificate["automaton"], certificate["length"] + 1
    longer = certificate | {"length": length, "margins": [*certificate["margins"], 1e-9]}
    if "rounds" not in certificate:
        return longer
    states, suffix, symbols = {machine["start"]}, len(certificate["suffix"]), len(machine["alphabet"])
    for _ in range(length):
        moves = [(state, symbol, target) for state in states for symbol, target in enumerate(machine["delta"][state])]
        moves = [move for move in moves if machine["labels"][move[2]] != "dead"]
        states = {target for _, _, target in moves}
    ends = [(state + (suffix - 1) * len(machine["delta"]), symbols) for state in states] if suffix else moves
    cases = [{"length": length, "letter": end[1], "stages": [end[0]], "tree": []} for end in ends]
    added = {"length": length, "window": 1, "cell_depth": 0, "pieces": [], "cases": cases}
    return longer | {"rounds": [*certificate["rounds"], added]}
