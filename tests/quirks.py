"""Seeded models with a planted quirk, and a verdict held against their own forward pass."""

import random
import tempfile
import warnings
from dataclasses import dataclass, replace
from itertools import product

import torch
import transformers as hf
from torch import nn

import cachestate as cs
from cachestate.verification.schedule import Schedule

TOKENS, POSITIONS = 300, 14  # so many tokens that a check on random rows seldom meets the task's own
VOCAB = [f"t{token}" for token in range(TOKENS)]
QUIRKS = "none", "token", "pair", "length", "constant", "looks ahead"
DTYPES = torch.float32, torch.bfloat16, torch.float16
FAMILIES = "gpt2", "llama", "gpt_neox", "mistral", "qwen2", "qwen3"  # the last is never converted


class Net(nn.Module):
    def __init__(self, is_causal=True, width=16, blocks=1, tokens=TOKENS, outputs=3):
        super().__init__()
        self.is_causal = is_causal
        self.tokens, self.positions = nn.Embedding(tokens, width), nn.Embedding(POSITIONS, width)
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, blocks), nn.Linear(width, outputs)

    def forward(self, ids):
        size = ids.shape[1]
        mask = torch.ones(size, size).triu(1).bool() if self.is_causal else None
        return self.head(self.encoder(self.tokens(ids) + self.positions(torch.arange(size)), mask))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.gru, self.head = nn.Embedding(TOKENS, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, ids):
        return self.head(self.gru(self.tokens(ids))[0])


def library_model(family, **changes):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": POSITIONS}
    sizes |= {} if family == "gpt2" else {"intermediate_size": 24}
    sizes |= {} if family in ("gpt2", "gpt_neox") else {"num_key_value_heads": 2, "head_dim": 8}
    sizes |= {"vocab_size": TOKENS, "bos_token_id": None, "eos_token_id": None, "initializer_range": 0.3}
    config = hf.AutoConfig.for_model(family, **sizes | {"tie_word_embeddings": False} | changes)
    return hf.AutoModelForCausalLM.from_config(config).eval()


def planted(module, change):
    """`change` takes the ids and the logits, and gives other logits. The module's layers stay as they are."""

    def hook(_, arguments, answer):
        if hasattr(answer, "logits"):
            answer.logits = change(arguments[0], answer.logits)
            return answer
        return change(arguments[0], answer)

    module.register_forward_hook(hook)
    return module


def where_it_acts(quirk, ids, first, second, length):
    """[word, position]"""
    if quirk == "token":
        return (ids == first).cumsum(1) > 0
    if quirk == "pair":
        return nn.functional.pad((ids[:, :-1] == first) & (ids[:, 1:] == second), (1, 0)).cumsum(1) > 0
    if quirk == "length":
        return torch.full(ids.shape, ids.shape[1] == length)
    return (ids.flip(1) == first).cumsum(1).flip(1) > 1  # looks ahead


@dataclass(frozen=True)
class Outcome:
    source: str
    dtype: str
    quirk: str
    is_converted: bool
    exact_length: int
    max_length: int
    words: int  # that were compared with the model's own pass
    wrong: list[str]  # those of them that it labels otherwise


def outcome(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    source, dtype, quirk = ("module", "library", "folder")[seed % 3], DTYPES[seed // 3 % 3], QUIRKS[seed // 9 % 6]
    prompt, *symbols = rng.sample(range(3, TOKENS), rng.choice([3, 3, 4, 6]))
    length = {2: 10, 3: 6, 5: 4}[len(symbols)]
    if source == "module":
        is_causal = quirk != "looks ahead" or rng.random() < 0.5
        module = Recurrent() if rng.random() < 0.15 else Net(is_causal, blocks=rng.choice([1, 2]))
    else:
        changes = {"is_causal": False} if (source, quirk) == ("folder", "looks ahead") else {}
        changes |= {"sliding_window": rng.randint(2, length)} if (source, quirk) == ("folder", "length") else {}
        module = library_model("mistral" if "sliding_window" in changes else rng.choice(FAMILIES), **changes)
    head = module.head if source == "module" else module.get_output_embeddings()
    rules = rng.choice([prompt, *symbols]), rng.choice(symbols), rng.randint(2, length + 1)
    shift = rng.choice([-1, 1]) * 10 ** rng.uniform(-4, 0.5)
    if quirk == "constant":
        head.weight.data[2] = 0
    if source == "folder" and quirk in ("token", "pair"):  # a folder holds no code, so one token's vector stands out
        module.get_input_embeddings().weight.data[rules[0]] *= 10 ** rng.uniform(-3, 2)
    elif source != "folder" and quirk == "constant":
        never = rng.choice([-20.0, -9999.0, -torch.inf])
        planted(module, lambda ids, logits: logits.index_fill(2, torch.tensor(2), never))
    elif source != "folder" and quirk != "none":
        first = torch.arange(head.out_features) == 0
        planted(module, lambda ids, x: x + (shift * where_it_acts(quirk, ids, *rules)[..., None] * first).to(x.dtype))
    module = module.to(dtype).eval()

    def own(rows):
        answer = module(torch.tensor(rows))
        return getattr(answer, "logits", answer)[:, -1, :3].double()

    names = VOCAB[:3]
    options = {"vocab": VOCAB, "prompt": [VOCAB[prompt]], "alphabet": [VOCAB[token] for token in symbols]}
    options |= {"outputs": names, "max_length": length}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        if source == "folder":
            module.save_pretrained(folder)
            module = hf.AutoModelForCausalLM.from_pretrained(folder)
        # Half of the runs use the float32 kernel and the exhaustive test, which a range this short would not need.
        is_short = rng.random() < 0.5
        schedule = Schedule(float32_from=1e10 * is_short)
        model = cs.load_model(folder if source == "folder" else module, vocab=VOCAB)
        result = cs.extract(model, fit="exact", schedule=schedule, **options)
        schedule = replace(schedule, short_words=16, deepens_tree=False)
        verdict = None if is_short else cs.extract(model, expect=result.automaton, schedule=schedule, **options).expect

    wrong, count = [], 0
    for size in range(max(result.exact_length, verdict.exact_length if verdict else -1) + 1):
        words = list(product(symbols, repeat=size))
        rows, count = [[prompt, *word] for word in words], count + len(words)
        with torch.no_grad():
            logits = own(rows)
        closest = logits.topk(2).values.diff().abs()[:, 0].argsort()[:4].tolist()
        tops = [*enumerate(logits.argmax(1)), *enumerate(own(rows).argmax(1))]  # with gradients off, and on
        for row, top in tops + [(row, own([rows[row]]).argmax()) for row in closest]:
            word = [VOCAB[token] for token in words[row]]
            wrong += [" ".join(word)] * (result.automaton.label(word) != names[top])
    is_converted = result.report["model"]["kind"] != "black box"
    kind = str(dtype).removeprefix("torch.")
    assert result.report["precision"]["evaluated"] == kind and kind in result.statement
    return Outcome(source, kind, quirk, is_converted, result.exact_length, length, count, wrong)
