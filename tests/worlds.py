"""Small worlds, models of them with planted faults, and the Myhill-Nerode scores computed plainly."""

from functools import cache

import numpy as np

import cachestate as cs

FORBIDDEN = -30.0  # the logit of a move that a model rules out


def grid(size=3, label=None):
    """Walks on a square, from its centre."""

    def step(cell, move):
        row, column = cell[0] + {"N": -1, "S": 1}.get(move, 0), cell[1] + {"W": -1, "E": 1}.get(move, 0)
        return (row, column) if 0 <= row < size and 0 <= column < size else None

    return cs.World("NSEW", (size // 2, size // 2), step, label)


def half_line(label=None):
    """A counter that may not go below 0. It has too many states to list."""
    return cs.World("ud", 0, lambda height, move: height + 1 if move == "u" else height - 1 if height else None, label)


def moves_after(world):
    """The legal moves after a word, as strings. After an illegal word there are none."""
    return lambda word: [] if (state := world.state_of(word)) is None else [*map(str, world.legal_moves(state))]


def language_model(alphabet, allowed, positions=9):
    """A black box that is uniform over `allowed(word)`, and gives <eos> where that is empty."""
    vocab = [*map(str, alphabet), "<eos>", "<bos>"]

    @cache
    def logits_after(tokens):
        chosen = allowed(tuple(vocab[token] for token in tokens)) if max(tokens, default=0) < len(alphabet) else []
        return [0.0 if name in (chosen or ["<eos>"]) else FORBIDDEN for name in vocab]

    def model(ids):
        rows = np.asarray(ids).tolist()
        return np.array([[logits_after(tuple(row[1 : end + 1])) for end in range(len(row))] for row in rows])

    return cs.load_model(model, vocab=vocab, positions=positions)


def legal_words(world, length):
    words = [()]
    for _ in range(length):
        words = [(*word, move) for word in words for move in moves_after(world)(word)]
    return words


def plain_scores(world, allowed, max_length):
    """The expected value of each score, for a model that is uniform over `allowed(word)`.

    States are drawn evenly, then a length, then words. Every pair and every suffix is summed over.
    """
    legal, allowed = cache(moves_after(world)), cache(allowed)
    words = {}  # by state, and then by length
    for length in range(1, max_length):
        for word in filter(legal, legal_words(world, length)):
            words.setdefault(world.state_of(word), {}).setdefault(length, []).append(word)

    def cuts(first, second, accepts, room, suffix=(), chance=1.0):
        """The minimal suffixes that are accepted after the first only, with the chance of drawing each."""
        for move in accepts(first + suffix) if room else ():
            longer, share = (*suffix, move), chance / len(accepts(first + suffix))
            if move in accepts(second + suffix):
                yield from cuts(first, second, accepts, room - 1, longer, share)
            else:
                yield longer, share

    def only_after_first(first, second, suffix, accepts):
        takes = [all(move in accepts(word + suffix[:at]) for at, move in enumerate(suffix)) for word in (first, second)]
        return takes == [True, False]

    def compression(first, second):
        return max(1 - sum(chance for _, chance in cuts(first, second, allowed, max_length - len(first))), 0) ** 30

    def precision(first, second):
        # The draws are sampled, since a sum over all sets of five would be too long.
        found = dict(cuts(first, second, allowed, max_length - len(first)))
        chances = np.array([*found.values(), max(1 - sum(found.values()), 0)])
        drawn = rng.multinomial(5, chances / chances.sum(), 100)[:, :-1] > 0
        is_true = np.array([only_after_first(first, second, suffix, legal) for suffix in found], bool)
        return np.where(drawn.any(1), (drawn & is_true).sum(1) / drawn.sum(1).clip(1), 1).mean()

    def recall(first, second):
        true = [suffix for suffix, _ in cuts(first, second, legal, min(5, max_length - len(first)))]
        return np.mean([only_after_first(first, second, suffix, allowed) for suffix in true]) if true else np.nan

    def mean(score, state_pairs):
        values, weights = [], []
        for one, other in state_pairs:
            by_length = [
                [(a, b) for a in words[one][length] for b in words[other].get(length, ()) if a != b]
                for length in words[one]
            ]
            for pairs in (by_length := [*filter(None, by_length)]):
                values += [score(*pair) for pair in pairs]
                weights += [1 / len(by_length) / len(pairs)] * len(pairs)
        return np.average(np.nan_to_num(values), weights=np.array(weights) * ~np.isnan(values))

    rng, different = np.random.default_rng(0), [(one, other) for one in words for other in words if one != other]
    return {
        "compression": mean(compression, zip(words, words)),
        "distinction_precision": mean(precision, different),
        "distinction_recall": mean(recall, different),
    }


def forgetful(world):
    """Knows the world, but in a word that begins with E it forbids N, and after W it allows everything."""

    def allowed(word):
        moves = moves_after(world)(word)
        if word[-1:] == ("W",):
            return [*"NSEW"]
        return [move for move in moves if move != "N" or word[:1] != ("E",)]

    return allowed
