"""Slow and plain ways to the right answer, which share no code with the product."""

import importlib.util
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from tracr.rasp import rasp

import cachestate as cs
from cachestate.models.transformer import network_of

SHARED = Path(__file__).resolve().parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the folder of third-party files is absent")


def sketch(name):
    spec = importlib.util.spec_from_file_location(f"sketch_{name}", SHARED / "sketches" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def words_up_to(alphabet, length, shortest=0):
    return [word for size in range(shortest, length + 1) for word in itertools.product(alphabet, repeat=size)]


def arrays(model):
    return {name: tensor.to_dense().double().numpy().copy() for name, tensor in model.weights.items()}


def plain_logits(weights, tokens):
    """[word, position, output] of a ReLU model without normalisation, head by head."""
    tokens = np.array(tokens)
    x = weights["embed.W_E"][tokens] + weights["pos_embed.W_pos"][: tokens.shape[1]]
    later = np.triu(np.ones((tokens.shape[1],) * 2, bool), 1)
    for block in range(sum(name.endswith("W_Q") for name in weights)):
        w = {name.split(".")[-1]: value for name, value in weights.items() if name.startswith(f"blocks.{block}.")}
        added = w["b_O"]
        for head in range(len(w["W_Q"])):
            q, k, v = (x @ w[f"W_{part}"][head] + w[f"b_{part}"][head] for part in "QKV")
            scores = np.einsum("bqd,bkd->bqk", q, k) / q.shape[-1] ** 0.5
            scores[:, later] = -np.inf
            pattern = np.exp(scores - scores.max(2, keepdims=True))
            added = added + pattern @ v / pattern.sum(2, keepdims=True) @ w["W_O"][head]
        x = x + added
        x = x + (x @ w["W_in"] + w["b_in"]).clip(0) @ w["W_out"] + w["b_out"]
    return x @ weights["unembed.W_U"] + weights["unembed.b_U"]


def plain_labels(model, length):
    """The label of every non-empty word, for a model whose token 0 starts each word."""
    vocab, outputs = model.config["vocab"], model.config["outputs"]
    words = list(itertools.product(range(1, len(vocab)), repeat=length))
    top = plain_logits(arrays(model), [(0, *word) for word in words]).argmax(2)
    return {
        tuple(vocab[token] for token in word[:size]): outputs[row[size]]
        for word, row in zip(words, top)
        for size in range(1, length + 1)
    }


class CausalRasp(rasp.DefaultRASPEvaluator):
    """Tracr's own evaluator, with every selection cut off at the current position."""

    def evaluate(self, expr, xs):
        value = super().evaluate(expr, xs)
        return np.tril(value).tolist() if isinstance(expr, rasp.Selector) else value

    def eval_length(self, sop, xs):
        return list(range(1, len(xs) + 1))


def random_automaton(rng, states, symbols=2, labels=2):
    delta = [[rng.randrange(states) for _ in range(symbols)] for _ in range(states)]
    names = ["accept", "reject"] if labels == 2 else list("uvwxyz"[:labels])
    return cs.Automaton("abcd"[:symbols], delta, [rng.choice(names) for _ in range(states)])


def one_word_flipped(automaton, word):
    """The DFA that differs from `automaton` on `word` alone."""

    def step(state, symbol):
        inner, matched = state
        onward = matched is not None and matched < len(word) and word[matched] == symbol
        return automaton.delta[inner][automaton.alphabet.index(symbol)], matched + 1 if onward else None

    def label(state):
        return (automaton.labels[state[0]] == "accept") != (state[1] == len(word))

    return cs.Automaton.from_function(alphabet=automaton.alphabet, start=(automaton.start, 0), step=step, label=label)


def brute_force(model, certificate):
    """For each word of a certificate's question, the model's label and its margin. No label where logits overflow.

    Only the forward pass is the product's, and that is held to other libraries' elsewhere.
    """
    alphabet, threshold = certificate["automaton"]["alphabet"], certificate["threshold"]
    outputs = sorted(certificate["outputs"], key=certificate["outputs"].get)
    found, allowed = {}, {(): set(alphabet)}
    for word in words_up_to(alphabet, certificate["length"], 0 if certificate["empty_word"] else 1):
        if word and word[-1] not in allowed.get(word[:-1], ()):
            found[word] = "dead", np.inf
            continue
        tokens = [certificate["symbols"][alphabet.index(symbol)] for symbol in word]
        tokens = torch.tensor([certificate["prompt"] + tokens + certificate["suffix"]])
        every = torch.nn.functional.pad(network_of(model)(tokens)[0], (0, 1))  # with the 0 beside a single output
        answer = {"last": every[-1], "first": every[0], "mean": every.mean(0)}[certificate.get("read_at", "last")]
        logits = answer[[certificate["outputs"][name] for name in outputs]]
        if not logits.isfinite().all():
            found[word] = None, -np.inf
        elif certificate["labels"] == "argmax":
            ordered = [*sorted(logits.tolist(), reverse=True), -np.inf]
            found[word], allowed[word] = (outputs[logits.argmax()], ordered[0] - ordered[1]), set(alphabet)
        else:
            scores = logits if threshold is None else logits.softmax(0) - threshold
            allowed[word] = [name for name, score in zip(outputs, scores) if score > 0]
            found[word] = ",".join(name.replace(",", "\\,") for name in allowed[word]), float(scores.abs().min())
    return found


def is_true(model, certificate):
    """Whether every word gets the automaton's label, with the margin claimed."""
    machine = certificate["automaton"]
    for word, (label, margin) in brute_force(model, certificate).items():
        state = machine["start"]
        for symbol in word:
            state = machine["delta"][state][machine["alphabet"].index(symbol)]
        claimed = machine["labels"][state]
        if claimed is not None and (claimed != label or margin < certificate["margins"][len(word)] * (1 - 1e-9)):
            return False
    return True
