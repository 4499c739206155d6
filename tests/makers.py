"""Programs and models that tests share."""

import random

import numpy as np
from oracles import arrays
from tracr.rasp import rasp

import cachestate as cs


def count_of(flag):
    return rasp.SelectorWidth(rasp.Select(flag, flag, lambda key, _: bool(key)))


def parity_program():
    return rasp.Map(lambda ones: ones % 2 == 0, count_of(rasp.tokens == "1"))


def needle_program(word):
    """Parity, but for one word."""
    misses = count_of(rasp.SequenceMap(lambda a, i: i >= len(word) or word[i] != a, rasp.tokens, rasp.indices))
    found = rasp.SequenceMap(lambda clean, last: clean and last, misses == 0, rasp.indices == len(word) - 1)
    return rasp.SequenceMap(lambda even, flip: even != flip, parity_program(), found)


def back(sop, offset, default=None):
    return rasp.Aggregate(
        rasp.Select(rasp.indices, rasp.indices, lambda key, query: key == query - offset), sop, default
    )


def random_program(seed):
    """Two or three layers of heads, each reading the one before, over the tokens 0, 1 and 2. Values are 0, 1 or 2."""
    rng = random.Random(seed)

    def table():
        entries = [rng.sample(range(3), 3) for _ in range(3)]
        return lambda a, b: entries[a][b]

    known = [rasp.tokens, rasp.SequenceMap(table(), rasp.tokens, rasp.Map(lambda i: i % 2, rasp.indices))]
    for _ in range(rng.choice([2, 2, 3])):
        last, other = known[-1], rng.choice(known)
        kind, modulus, chosen = rng.randrange(4), rng.choice([2, 3]), table()
        selector = rasp.Select(last, other, lambda key, query, chosen=chosen: chosen(query, key) > 0)
        if kind == 0:
            read = back(last, rng.choice([1, 2]), rng.randrange(3))
        elif kind == 1:
            mean = rasp.numerical(rasp.Aggregate(selector, rasp.numerical(rasp.Map(lambda v: v - 1, other)), default=0))
            read = rasp.Map(lambda x: int(x > 0) + int(x >= 0), mean)
        else:
            read = rasp.Map(lambda width, modulus=modulus: width % modulus, rasp.SelectorWidth(selector))
        known.append(rasp.SequenceMap(table(), read, rng.choice(known)))
    return known[-1]


def disguised(model, seed, dtype=np.float64):
    """The same function: busy heads and neurons that write where nothing reads, all shuffled, in a rotated stream."""
    rng, w, extra = np.random.default_rng(seed), arrays(model), 6
    width = w["embed.W_E"].shape[1]
    axis = {"W_E": 1, "W_pos": 1, "W_U": 0, "W_Q": 1, "W_K": 1, "W_V": 1, "W_O": 2, "b_O": 0, "W_in": 0, "W_out": 1}
    axis["b_out"] = 0
    rotation = np.linalg.qr(rng.standard_normal((width + extra,) * 2))[0]
    unread = np.arange(width + extra) >= width
    for name, value in w.items():
        if (along := axis.get(name.split(".")[-1])) is not None:
            w[name] = np.pad(value, [(0, extra * (n == along)) for n in range(value.ndim)])
    for block in range(sum(name.endswith("W_Q") for name in w)):
        heads = rng.permutation(len(w[f"blocks.{block}.attn.W_Q"]) + 2)
        neurons = rng.permutation(len(w[f"blocks.{block}.mlp.b_in"]) + 2)
        parts = [(f"attn.{part}", 0, heads) for part in ("W_Q", "W_K", "W_V", "W_O", "b_Q", "b_K", "b_V")]
        for part, along, order in [
            *parts,
            ("mlp.W_in", 1, neurons),
            ("mlp.b_in", 0, neurons),
            ("mlp.W_out", 0, neurons),
        ]:
            old = w[f"blocks.{block}.{part}"]
            busy = 0.3 * rng.standard_normal([2 if n == along else size for n, size in enumerate(old.shape)])
            busy = busy * unread if part.endswith(("W_O", "W_out")) else busy
            w[f"blocks.{block}.{part}"] = np.concatenate([old, busy], along).take(order, along)
    for name, value in w.items():
        if (along := axis.get(name.split(".")[-1])) is not None:
            w[name] = np.moveaxis(np.moveaxis(value, along, -1) @ rotation, -1, along)
    return cs.Transformer.from_weights(model.config, {name: value.astype(dtype) for name, value in w.items()})


def untrained(seed, length=8, blocks=2, heads=2, width=8, outputs="uvw", scale=1.0, **config):
    rng, size = np.random.default_rng(seed), width // heads
    shapes = {"embed.W_E": (3, width), "pos_embed.W_pos": (length + 1, width)}
    shapes |= {"unembed.W_U": (width, len(outputs)), "unembed.b_U": (len(outputs),)}
    for block in range(blocks):
        parts = {f"attn.W_{part}": (heads, width, size) for part in "QKV"}
        parts |= {f"attn.b_{part}": (heads, size) for part in "QKV"}
        parts |= {
            "attn.W_O": (heads, size, width),
            "attn.b_O": (width,),
            "mlp.b_in": (2 * width,),
            "mlp.b_out": (width,),
        }
        parts |= {"mlp.W_in": (width, 2 * width), "mlp.W_out": (2 * width, width)}
        shapes |= {f"blocks.{block}.{name}": shape for name, shape in parts.items()}
    weights = {
        name: rng.standard_normal(shape) * (0.05 if ".b_" in name else scale / width**0.5 if "blocks" in name else 1)
        for name, shape in shapes.items()
    }
    return cs.Transformer.from_weights({"vocab": ["<bos>", "0", "1"], "outputs": list(outputs), **config}, weights)
