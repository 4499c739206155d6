"""Models whose positions have no end, flaws planted in them at known lengths, and a plain pass as the oracle."""

import math
import random
from dataclasses import dataclass

import numpy as np
from oracles import arrays, words_up_to

import cachestate as cs
from cachestate.models.transformer import hash_of
from cachestate.verification.schedule import Schedule

# The longest planted word for each kind of model. Two blocks take the oracle quadratic time.
KINDS = {"counts": 10**6, "alibi": 10**4, "window": 40, "two blocks": 80}
CANDIDATES = 24  # words of the planted length, of which the one with the least margin is made wrong
SCHEDULE = Schedule(seconds=1.5, certify_seconds=1.5, expect_seconds=0, counting_seconds=0.05, samples=50)


def last_logits(model, word):
    """The logits after a word, head by head in numpy. The last block has one query, so one block takes linear time."""
    config, weights = model.config, arrays(model)
    vocab, positions = config["vocab"], config["positional_embedding_type"]
    ids = {name: token for token, name in enumerate(vocab)}
    prompt = config.get("prompt", [ids.get("<bos>", 0)])
    x = weights["embed.W_E"][[*prompt, *map(ids.get, word), *config.get("suffix", [])]]

    def norm(x, name):
        if "normalization_type" not in config:
            return x
        x = x - x.mean(1, keepdims=True)
        return x / (np.square(x).mean(1, keepdims=True) + 1e-5) ** 0.5 * weights[f"{name}.w"] + weights[f"{name}.b"]

    def activation(x):
        kind = config.get("act_fn", "relu")
        if kind == "gelu":
            return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2
        return x.clip(0) if kind == "relu" else x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2

    blocks = sum(name.endswith("W_Q") for name in weights)
    for block in range(blocks):
        w = {name.split(".")[-1]: value for name, value in weights.items() if name.startswith(f"blocks.{block}.")}
        inner, keys = norm(x, f"blocks.{block}.ln1"), np.arange(len(x))
        queries = keys[-1:] if block == blocks - 1 else keys
        distance, x, heads = queries[:, None] - keys, x[queries] + w["b_O"], len(w["W_Q"])
        for head in range(heads):
            q, k, v = (inner @ w[f"W_{part}"][head] + w[f"b_{part}"][head] for part in "QKV")
            scores = q[queries] @ k.T / q.shape[1] ** 0.5
            scores -= (positions == "alibi") * 2 ** (-8 * (head + 1) / heads) * distance
            scores[(distance < 0) | (distance >= config.get("window_size", math.inf))] = -np.inf
            pattern = np.exp(scores - scores.max(1, keepdims=True))
            x = x + pattern @ v / pattern.sum(1, keepdims=True) @ w["W_O"][head]
        x = x + activation(norm(x, f"blocks.{block}.ln2") @ w["W_in"] + w["b_in"]) @ w["W_out"] + w["b_out"]
    return (norm(x, "ln_final") @ weights["unembed.W_U"] + weights["unembed.b_U"])[-1]


def label_of(model, word):
    return model.config["outputs"][last_logits(model, word).argmax()]


def random_model(seed, kind, alphabet="ab"):
    """An untrained model with the outputs u and v."""
    rng, values, width = random.Random(seed), np.random.default_rng(seed), 6
    heads, blocks = rng.choice([1, 2, 4, 8] if kind == "alibi" else [1, 2]), 1 + (kind == "two blocks")
    config = {"vocab": ["<bos>", *alphabet, "="], "outputs": ["u", "v"], "alphabet": [*range(1, len(alphabet) + 1)]}
    config |= {"positional_embedding_type": "alibi" if kind == "alibi" else "none"}
    config |= rng.choice([{}, {}, {"prompt": [0, 1]}, {"suffix": [len(alphabet) + 1]}])
    config |= rng.choice([{}, {"normalization_type": "LN", "act_fn": "gelu_new"}])
    if kind == "window":
        config |= {"window_size": rng.randint(2, 4), "positional_embedding_type": rng.choice(["none", "alibi"])}
        blocks = rng.choice([1, 2])
    shapes = {"embed.W_E": (len(alphabet) + 2, width), "unembed.W_U": (width, 2), "unembed.b_U": (2,)}
    for block in range(blocks):
        parts = {f"attn.W_{part}": (heads, width, 2) for part in "QKV"} | {
            f"attn.b_{part}": (heads, 2) for part in "QKV"
        }
        parts |= {"attn.W_O": (heads, 2, width), "attn.b_O": (width,), "mlp.b_in": (8,), "mlp.b_out": (width,)}
        parts |= {"mlp.W_in": (width, 8), "mlp.W_out": (8, width)}
        shapes |= {f"blocks.{block}.{name}": shape for name, shape in parts.items()}
    weights = {name: values.standard_normal(shape) * (0.4 if "blocks" in name else 1) for name, shape in shapes.items()}
    for name in ("ln_final", *(f"blocks.{block}.ln{n}" for block in range(blocks) for n in (1, 2))):
        if "normalization_type" in config:
            weights |= {f"{name}.w": values.uniform(0.5, 1.5, width), f"{name}.b": values.normal(0, 0.1, width)}
    return cs.Transformer.from_weights(config, weights)


def with_gap(model, scale, shift):
    """The model with its gap between the logits of u and v multiplied by `scale`, and then raised by `shift`."""
    weights = arrays(model)
    weights["unembed.W_U"], weights["unembed.b_U"] = (scale * weights[f"unembed.{part}"] for part in ("W_U", "b_U"))
    weights["unembed.b_U"][0] += shift
    return cs.Transformer.from_weights(model.config, weights)


def planted(seed, kind):
    """A model, an automaton that demands u in some states and nothing in others, and a word on which the model fails.

    The fourth result is the same model with so large a bias towards u that it has no flaw.
    """
    rng = random.Random(seed)
    alphabet, length = rng.choice(["ab", "ab", "abc"]), round(4 * (KINDS[kind] / 4) ** rng.random())
    sizes = [0, 1, 2], [1, 1, 1, 2], [0, 1, 2]  # of a candidate's start, loop and end
    while True:  # until a long word has a lower margin than the shortest ones
        model, states = random_model(rng.randrange(2**32), kind, alphabet), rng.randint(1, 4)
        delta = [[rng.randrange(states) for _ in alphabet] for _ in range(states)]
        automaton = cs.Automaton(alphabet, delta, [rng.choice(["u", "u", None]) for _ in range(states - 1)] + ["u"])

        def gaps(words, model=model, automaton=automaton):
            return [(np.subtract(*last_logits(model, word)), word) for word in words if automaton.label(word)]

        def pumped(piece, length):
            start, loop, end = piece
            return (start + loop * length)[: length - len(end)] + end

        pieces = [["".join(rng.choices(alphabet, k=rng.choice(size))) for size in sizes] for _ in range(CANDIDATES)]
        trial = {pumped(piece, min(length, 200)): piece for piece in pieces}
        long = gaps(pumped(trial[word], length) for _, word in sorted(gaps(trial))[:1])
        if long and all(long[0] < short for short in gaps(map("".join, words_up_to(alphabet, 3)))):
            break
    # Margins converge as 1 / length. This scale keeps neighbouring lengths apart by more than a near tie.
    (gap, word), scale = long[0], length**1.5
    return with_gap(model, scale, -scale * (gap + 1e-9) - 1e-3), automaton, word, with_gap(model, scale, 100 * scale)


@dataclass
class Outcome:
    planted: int  # the length of the planted word
    proved: int
    found: int | None  # the length of the reported wrong word
    forgeries: int  # the false certificates that the checker rejected


def outcome(seed, kind):
    """Verify a model with a planted flaw, and assert that nothing false is claimed or accepted."""
    model, automaton, word, flawless = planted(seed, kind)
    assert label_of(model, word) == "v"
    options = {"lengths": [1], "certify": True, "engine": "tree", "schedule": SCHEDULE}
    evaluation = cs.evaluate(model, automaton, **options)
    verdict, forgeries = evaluation.expect, []
    assert verdict.exact_length < len(word) and not verdict.all_lengths and verdict.status != "agrees"
    for short in words_up_to(automaton.alphabet, min(verdict.exact_length, 4)):
        assert automaton.label(short) in (None, label_of(model, short))
    if (wrong := verdict.counterexample) is not None:
        assert (automaton.label(wrong), label_of(model, wrong)) == ("u", "v")
    is_slow_to_check = verdict.certified_length > 12 and evaluation.certificate["method"] == "enumeration"
    if verdict.certified_length > 0 and not is_slow_to_check:
        assert cs.check(model, certificate := evaluation.certificate).ok
        forgeries += [certificate | {"reach": len(word)}, certificate | {"all_lengths": True}]
    # A true proof about the flawless model, which claims to be about the flawed one.
    other = cs.evaluate(flawless, automaton, **options)
    assert other.expect.counterexample_runs is None
    if other.expect.all_lengths or other.expect.certified_length >= len(word):
        margins = [1e-9] * len(other.certificate["margins"])
        forgeries.append(other.certificate | {"model_hash": hash_of(model), "margins": margins})
    assert not any(cs.check(model, forgery).ok for forgery in forgeries)
    return Outcome(len(word), verdict.exact_length, None if wrong is None else len(wrong), len(forgeries))


def some_one(length):
    """A model of one head for the words that have a 1. It is first wrong on a 1 with `length` - 1 zeros."""
    zeros = np.zeros
    weights = {"embed.W_E": np.array([[0, 1, 0], [0, 1, 0], [1, 1, 0.0]]), "unembed.W_U": zeros((3, 2))}
    block = {f"attn.W_{part}": zeros((1, 3, 1)) for part in "QKV"} | {f"attn.b_{part}": zeros((1, 1)) for part in "QKV"}
    block |= {"attn.W_O": zeros((1, 1, 3)), "attn.b_O": zeros(3), "mlp.b_in": zeros(1), "mlp.b_out": zeros(3)}
    block |= {"mlp.W_in": zeros((3, 1)), "mlp.W_out": zeros((1, 3))}
    # A 1 has the weight length - 1/2, against 1 for each other token, and must get half of the attention.
    block["attn.W_Q"][0, 1], block["attn.W_K"][0, 0] = 1, math.log(length - 0.5)
    block["attn.W_V"][0, 0] = block["attn.W_O"][0, 0, 2] = 1
    weights["unembed.W_U"][2, 0], weights["unembed.b_U"] = 20, np.array([0, 10.0])
    config = {"vocab": ["<bos>", "0", "1"], "outputs": ["accept", "reject"], "positional_embedding_type": "none"}
    return cs.Transformer.from_weights(config, weights | {f"blocks.0.{name}": value for name, value in block.items()})
