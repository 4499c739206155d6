"""Programs and models that tests share."""

import random

import numpy as np
from oracles import arrays, words_up_to
from tracr.rasp import rasp

import cachestate as cs
from cachestate.backends.construction import reference_backend
from cachestate.tasks.options import Options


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


def noisy(model, size, seed):
    rng = np.random.default_rng(seed)
    weights = {name: value + size * rng.standard_normal(value.shape) for name, value in arrays(model).items()}
    return cs.Transformer.from_weights(model.config, weights)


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


def varied(seed, length=4, scale_exponents=(0, 0)):
    """A small model of a random architecture, and options to read it with. One kind of weight is scaled by a power
    of ten from the given range.
    """
    rng, values, width = random.Random(seed), np.random.default_rng(seed), 6
    plain = rng.random() < 0.35  # as the cascade takes them
    heads, kv_heads = rng.choice([(1, 1), (2, 2), (2, 1), (4, 2)])
    config = {
        "vocab": ["<bos>", "0", "1"],
        "alphabet": [1, 2],
        "outputs": ["0", "1", "a,b"],
        "n_key_value_heads": kv_heads,
    }
    config |= rng.choice([{}, {}, {"empty_word": False}, {"prompt": []}, {"prompt": [0, 2]}])
    if not plain:
        config |= {
            "act_fn": rng.choice(["relu", "gelu", "gelu_new", "silu"]),
            "normalization_type": rng.choice([None, "LN", "LNPre", "RMS"]),
            "gated_mlp": rng.random() < 0.3,
            "parallel_attn_mlp": rng.random() < 0.2,
        }
        if rng.random() < 0.5:
            rotary = {"rotary_dim": rng.choice([2, 4]), "rotary_adjacent_pairs": rng.random() < 0.5}
            config |= {"positional_embedding_type": "rotary", "n_ctx": length + 3, **rotary}
    shapes = {"embed.W_E": (3, width), "unembed.W_U": (width, 3), "unembed.b_U": (3,)}
    shapes |= {} if "n_ctx" in config else {"pos_embed.W_pos": (length + 3, width)}
    norm_parts = {"LN": "wb", "RMS": "w"}.get(config.get("normalization_type"), "")
    shapes |= {f"ln_final.{part}": (width,) for part in norm_parts}
    for block in range(rng.choice([1, 1, 1, 2])):
        parts = {"attn.W_Q": (heads, width, 4), "attn.W_O": (heads, 4, width), "attn.b_O": (width,)}
        parts |= {"attn.W_K": (kv_heads, width, 4), "attn.W_V": (kv_heads, width, 4), "attn.b_K": (kv_heads, 4)}
        parts |= {"mlp.W_in": (width, 8), "mlp.b_in": (8,), "mlp.W_out": (8, width)}
        parts |= {"mlp.W_gate": (width, 8)} if config.get("gated_mlp") else {}
        parts |= {f"{norm}.{part}": (width,) for norm in ("ln1", "ln2") for part in norm_parts}
        shapes |= {f"blocks.{block}.{name}": shape for name, shape in parts.items()}
    weights = {name: values.standard_normal(shape) * (0.4 if "blocks" in name else 1) for name, shape in shapes.items()}
    weights = {name: 1 + 0.3 * value if name.endswith(".w") else value for name, value in weights.items()}
    factor = 10.0 ** rng.uniform(*scale_exponents)
    scaled = rng.choice(list(weights))
    weights[scaled] *= factor
    if scaled.endswith("W_V") and rng.random() < 0.7:  # the same function, with values of another size
        weights[scaled.replace("W_V", "W_O")] /= factor
    options = {"max_length": length, "fit": rng.choice(["exact", "core"]), "engine": rng.choice(["auto", "tree"])}
    options |= rng.choice([{}, {}, {"labels": "support"}, {"labels": "support", "threshold": 0.15}])
    options |= {"suffix": ["<bos>"]} if rng.random() < 0.1 else {}
    if options.get("labels"):
        weights["unembed.b_U"][:2] += 2  # or most words would die at once
    return cs.Transformer.from_weights(config, weights), options


def of_a_later_kind(seed, length=5):
    """`untrained`, with post-norm, other positions, a window, a head, one output or another place for the answer."""
    rng = random.Random(seed)
    model = untrained(seed, length, blocks=rng.choice([1, 1, 2]), outputs=rng.choice(["uvw", "uv", "u"]), scale=2.0)
    config, weights = model.config, arrays(model)
    config["positional_embedding_type"] = rng.choice(["standard", "sinusoidal", "alibi", "none"])
    if config["positional_embedding_type"] != "standard":
        config["n_ctx"] = len(weights.pop("pos_embed.W_pos"))
    if rng.random() < 0.6:
        config["normalization_type"] = "LNPre"
        config |= {key: rng.random() < 0.5 for key in ("post_norm", "embedding_norm", "final_norm")}
    config |= rng.choice([{}, {}, {"window_size": 3}, {"window_size": 40}, {"attention_dir": "bidirectional"}])
    config["read_at"] = rng.choice(["last", "last", "last", "first", "mean"])
    if config["read_at"] != "mean" and rng.random() < 0.3:
        config["head_act_fn"] = rng.choice(["relu", "tanh"])
        weights["head.W_in"] = np.random.default_rng(seed).standard_normal((8, 8))
    return cs.Transformer.from_weights(config, weights)


def amplifier(length=12, step=1e-12, blocks=3, ones=0.5):
    """The symbols differ by `step` in the stream, and the MLPs blow that up. The label is v where more than that share
    of the positions hold a 1.
    """
    width = blocks + 2
    weights = {"embed.W_E": np.zeros((3, width)), "pos_embed.W_pos": np.zeros((length + 1, width))}
    weights |= {"unembed.W_U": np.zeros((width, 2)), "unembed.b_U": np.array([ones, 0.0])}
    weights["embed.W_E"][2, 0], weights["unembed.W_U"][-1, 1] = step, 1
    for block in range(blocks):
        parts = {f"attn.W_{part}": np.zeros((1, width, 1)) for part in "QKV"} | {"attn.W_O": np.zeros((1, 1, width))}
        parts |= {"mlp.W_in": np.zeros((width, 1)), "mlp.W_out": np.zeros((1, width))}
        parts["attn.W_V"][0, 0, 0] = parts["attn.W_O"][0, 0, 1] = block == 0
        parts["mlp.W_in"][block + 1], parts["mlp.W_out"][0, block + 2] = step ** (-1 / blocks), 1
        weights |= {f"blocks.{block}.{name}": value for name, value in parts.items()}
    return cs.Transformer.from_weights({"vocab": ["<bos>", "0", "1"], "outputs": ["u", "v"]}, weights)


def backend_for(model, **options):
    return reference_backend(model, Options(**options))


def nearly_tied(seed, length=9):
    """A model, options, and an automaton that it follows but for a few words, one of which is all but a tie."""
    rng = random.Random(seed)
    kind = rng.choice(["argmax", "argmax", "support", "pooled"])
    config = {"normalization_type": "LNPre", "act_fn": "gelu_new"}
    config |= {"attention_dir": "bidirectional", "read_at": "mean"} if kind == "pooled" else {}
    model = untrained(seed, length, blocks=rng.choice([1, 2]), outputs="01x" if kind == "support" else "uv", **config)
    weights, words = arrays(model), [word for word in words_up_to("01", length) if word]
    if kind == "support":  # "0" may not follow "0"
        weights["embed.W_E"][:, 0] = [30, -30, 30]
        weights["unembed.W_U"][:, :2], weights["unembed.b_U"][:2] = np.eye(8)[:, :1] * [1, 0], [0, 1]
        words = [word for word in words if "00" not in "".join(word)]
        automaton = cs.Automaton("01", [[1, 0], [2, 0], [2, 2]], ["0,1,x", "1,x", "dead"])
    else:
        automaton = cs.Automaton("01", [[0, 0]], ["u"])
    backend = backend_for(cs.Transformer.from_weights(model.config, weights))
    by_length = [np.array([word for word in words if len(word) == size], int) for size in range(1, length + 1)]
    logits = np.concatenate([backend.word_logits(own).numpy() for own in [np.zeros((1, 0), int), *by_length]])
    leads = np.sort(logits[:, 2] if kind == "support" else logits[:, 0] - logits[:, 1])
    nudge = rng.choice([-1, 1]) * 10 ** rng.uniform(-10, -4)
    weights["unembed.b_U"][2 if kind == "support" else 0] += nudge - leads[rng.choice([0, 0, 1, 3])]
    options = {"labels": "support"} if kind == "support" else {}
    return cs.Transformer.from_weights(model.config, weights), options, automaton


def with_a_planted_flaw(seed, blocks, length=7):
    """A model of any kind that bounds are for, options, an automaton, and each length's least margin.

    An output's bias is set so that the automaton's labels are right on all words but perhaps the worst few.
    """
    rng, values = random.Random(seed), np.random.default_rng(seed)
    kind = rng.choice(["argmax", "argmax", "support", "threshold"])
    heads, scale = rng.choice([1, 2]), rng.choice([0.3, 0.6, 1])
    model = untrained(seed, length + 2, blocks, heads, outputs="uv" if kind == "argmax" else "01x", scale=scale)
    config, weights = model.config | {"empty_word": False, "alphabet": [1, 2]}, arrays(model)
    config |= {"act_fn": rng.choice(["relu", "gelu_new", "silu"]), "gated_mlp": rng.random() < 0.2}
    config["normalization_type"] = rng.choice([None, "LNPre", "LNPre", "RMSPre"])
    config |= rng.choice([{}, {}, {"parallel_attn_mlp": True}, {"post_norm": True, "normalization_type": "LNPre"}])
    config |= rng.choice([{}, {}, {}, {"window_size": 3}, {"prompt": []}, {"prompt": [0, 2]}])
    if (positions := rng.choice(["standard", "standard", "rotary", "alibi"])) != "standard":
        config |= {"positional_embedding_type": positions, "n_ctx": len(weights.pop("pos_embed.W_pos"))}
    for block in range(blocks if config["gated_mlp"] else 0):
        weights[f"blocks.{block}.mlp.W_gate"] = weights[f"blocks.{block}.mlp.W_in"][::-1]
    options = {"max_length": length - 1} | rng.choice([{}, {}, {"suffix": ["<bos>"]}, {"suffix": ["1", "<bos>"]}])
    if kind == "argmax":
        automaton = cs.Automaton("01", [[0, 0]], ["u"])
        if rng.random() < 0.3:
            config["head_act_fn"], weights["head.W_in"] = (
                rng.choice(["relu", "tanh"]),
                values.standard_normal((8, 8)) / 3,
            )
        if blocks == 1 and "window_size" not in config and config.get("prompt") != [] and rng.random() < 0.4:
            config |= {"attention_dir": "bidirectional", "read_at": "first"}
    else:
        automaton = cs.Automaton("01", [[0, 0]], ["0,1,x"])
        options |= {"labels": "support"} | ({"threshold": 0.05} if kind == "threshold" else {})
        options.pop("suffix", None)
        weights["unembed.W_U"] *= 0.2
        weights["unembed.b_U"][:2] += 3

    def least_margins(bias):
        weights["unembed.b_U"][0 if kind == "argmax" else 2] = bias
        backend = backend_for(cs.Transformer.from_weights(config, weights), **options)
        by_length = (backend.word_logits(np.array(words_up_to([0, 1], size, size))) for size in range(1, length))
        if kind == "argmax":
            return np.array([(logits[:, 0] - logits[:, 1]).min() for logits in by_length])
        return np.array([(logits if kind == "support" else logits.softmax(1) - 0.05).min() for logits in by_length])

    wanted = rng.choice([-0.05, -1e-3, 1e-7, 1e-3, 0.05, 0.2, 0.5]) * (0.1 if kind == "threshold" else 1)
    bias = 0.0
    for _ in range(4 if kind == "threshold" else 1):
        least = least_margins(bias).min()
        bias += np.log((0.05 + wanted) / max(0.05 + least, 1e-3)) if kind == "threshold" else wanted - least
    margins = least_margins(bias)
    return cs.Transformer.from_weights(config, weights), options, automaton, margins
