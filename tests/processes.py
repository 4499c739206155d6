"""Random processes, language models that give their exact probabilities, and distances by brute force."""

import math

import numpy as np
import torch
from oracles import words_up_to

import cachestate as cs


def random_markov(seed, states, symbols):
    """Sticky states that mostly show a symbol of their own, so that each can be told from the others."""
    rng = np.random.default_rng(seed)
    shown = 0.8 * np.eye(symbols)[np.arange(states) % symbols] + 0.2 * rng.dirichlet(np.ones(symbols), states)
    moves = 0.6 * np.eye(states)[rng.permutation(states)] + 0.4 * rng.dirichlet(np.full(states, 0.3), states)
    matrices = shown.T[:, :, None] * moves
    return cs.Weighted(
        "abcdefghijklmnopqrstuvwxyz"[:symbols], rng.dirichlet(np.ones(states)), matrices, np.ones(states)
    )


def random_probabilistic(seed, states, symbols):
    """Several states share their emissions, and differ only in their futures. Some symbols are impossible."""
    rng = np.random.default_rng(seed)
    rows = {"d0": [3.0, *[1] * (symbols - 1)], "d1": [*[1] * (symbols - 1), 4.0], "d2": [0, *[1.0] * (symbols - 1)]}
    emissions = {label: [weight / sum(row) for weight in row] for label, row in rows.items()}
    labels = [f"d{number}" for number in rng.permutation(states) % 3]
    delta = rng.integers(states, size=(states, symbols))
    delta[:, -1] = (np.arange(states) + 1) % states
    delta[[label == "d2" for label in labels], 0] = states
    table = [*delta.tolist(), [states] * symbols]
    return cs.Automaton("abcd"[:symbols], table, [*labels, "dead"], emissions=emissions).minimal()


def exact_model(source, length, has_start=True):
    """A black box. Its last token starts each word, if it has one."""
    process = cs.load_process(source)
    matrices = torch.tensor(np.concatenate([process.matrices, np.eye(process.states)[None]]))
    initial, following = torch.tensor(process.initial), (matrices[:-1] @ torch.tensor(process.final)).T

    def logits(ids):
        belief, found = initial.expand(len(ids), -1), []
        for tokens in ids.T:
            belief = (belief[:, None] @ matrices[tokens])[:, 0]
            belief = torch.where(belief.sum(1, keepdim=True) > 0, belief, initial)
            belief = belief / belief.sum(1, keepdim=True)
            found.append((belief @ following).clamp(min=1e-30).log())
        return torch.stack(found, 1)

    vocab = [*process.alphabet, *["<bos>"] * has_start]
    return cs.load_model(logits, vocab=vocab, outputs=process.alphabet, positions=length + has_start)


def next_probabilities(process, word):
    return np.array([process.probability([*word, symbol]) for symbol in process.alphabet]) / process.probability(word)


def brute_distance(model, process, length, tolerance):
    """For a model with a start token, whose outputs are the process's symbols."""
    rows, losses, ruled_out = [], [], []
    for word in (word for word in words_up_to(process.alphabet, length) if process.probability(word) > 1e-14):
        along = model.logits(word).softmax(1).numpy()
        weight = math.prod(along[place, process.alphabet.index(symbol)] for place, symbol in enumerate(word))
        ours, theirs = along[-1], next_probabilities(process, word)
        ruled_out.append(ours[theirs == 0].sum())
        kept = ours[theirs > 0] / ours[theirs > 0].sum()
        rows.append((word, weight, np.abs(ours - theirs).sum() / 2, (kept * np.log(kept / theirs[theirs > 0])).sum()))
        losses.append((theirs[theirs > 0] * np.log(theirs[theirs > 0] / ours[theirs > 0])).sum())
    words, weights, gaps, divergences = zip(*rows)
    return {
        "loss_gap": np.average(losses, weights=[process.probability(word) for word in words]),
        "mean_tv": np.average(gaps, weights=weights),
        "kl": np.average(divergences, weights=weights),
        "beyond_tolerance": np.average(np.array(gaps) > tolerance, weights=weights),
        "impossible": np.average(ruled_out, weights=weights),
        "max_tv": max(gaps),
        "worst_word": list(words[np.argmax(gaps)]),
        "worst_probability": weights[np.argmax(gaps)],
        "shortest": min((len(word) for word, gap in zip(words, gaps) if gap > tolerance), default=None),
    }
