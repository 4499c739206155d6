"""Modules as researchers write them, which share no code with the product."""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

VOCAB = ["0", "1", "<bos>", "<eos>"]
POSITIONS = 9


def scrambled(module, seed=0):
    torch.manual_seed(seed)
    for parameter in module.parameters():
        parameter.data.normal_(std=0.4)
    return module.eval()


def sinusoids(positions, width):
    angles = torch.arange(positions)[:, None] * torch.exp(torch.arange(0, width, 2) * -math.log(10_000) / width)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


class Encoder(nn.Module):
    """Round torch's own layers, with every choice drawn from the seed unless it is given."""

    def __init__(self, seed, **fixed):
        super().__init__()
        rng = random.Random(seed)
        choices = {
            "nhead": [1, 2, 4],
            "norm_first": [False, True],
            "activation": ["relu", "gelu"],
            "layer_norm_eps": [1e-5, 0.01],
            "is_causal": [False, True],
            "scale_embedding": [False, True],
            "positions": ["learned", "buffer", "sinusoidal", "none"],
            "norm": [None, "embedding", "encoder", "after"],
            "head_act_fn": [None, "tanh", "relu"],
            "read_at": [None, "last", "first", "mean"],
            "batch_first": [True, True, False],
        }
        own = self.chosen = {key: rng.choice(values) for key, values in choices.items()} | fixed
        of_layer = {key: own[key] for key in ("norm_first", "activation", "layer_norm_eps", "batch_first")}
        layer = nn.TransformerEncoderLayer(8, own["nhead"], 12, dropout=0.3, **of_layer)
        norm = nn.LayerNorm(8, own["layer_norm_eps"])
        self.embedding = nn.Embedding(4, 8)
        self.encoder = nn.TransformerEncoder(
            layer, rng.choice([1, 2]), norm if own["norm"] == "encoder" else None, False
        )
        self.norm = norm if own["norm"] in ("embedding", "after") else None
        hidden = {"tanh": nn.Tanh(), "relu": nn.ReLU(inplace=True)}.get(own["head_act_fn"])
        self.fc = nn.Sequential(nn.Linear(8, 5), hidden, nn.Linear(5, 3)) if hidden else nn.Linear(8, 3)
        if own["positions"] == "learned":
            self.pos = nn.Embedding(POSITIONS, 8)
        elif own["positions"] == "buffer":
            self.register_buffer("pe", sinusoids(POSITIONS, 8)[None])

    @property
    def as_config(self):
        own = self.chosen
        config = {key: value for key, value in own.items() if key not in ("positions", "norm") and value is not None}
        config |= {"embedding_norm": own["norm"] == "embedding", "max_len": POSITIONS}
        return config | ({"positional_embedding_type": own["positions"]} if own["positions"][-1] in "le" else {})

    def forward(self, ids):
        own, length = self.chosen, ids.shape[1]
        x = self.embedding(ids) * (8**0.5 if own["scale_embedding"] else 1)
        if own["positions"] == "learned":
            x = x + self.pos(torch.arange(length))
        elif own["positions"] != "none":
            x = x + (self.pe[:, :length] if own["positions"] == "buffer" else sinusoids(length, 8))
        x = self.norm(x) if own["norm"] == "embedding" else x
        mask = torch.ones(length, length, dtype=torch.bool).triu(1) if own["is_causal"] else None
        x = self.encoder(x, mask) if own["batch_first"] else self.encoder(x.transpose(0, 1), mask).transpose(0, 1)
        x = self.norm(x) if own["norm"] == "after" else x
        return self.fc({None: x, "last": x[:, -1], "first": x[:, 0], "mean": x.mean(1)}[own["read_at"]])


def attention(q, k, v, heads, base=None, slopes=None):
    """Causal, over [batch, position, heads * size]. With a base, adjacent pairs are turned as complex numbers."""
    size, place = q.shape[-1] // heads, torch.arange(q.shape[1])
    q, k, v = (part.unflatten(-1, (-1, size)).transpose(1, 2) for part in (q, k, v))
    if base is not None:
        turn = torch.exp(1j * place[:, None] / base ** (torch.arange(0, size, 2) / size))
        q, k = (torch.view_as_real((part[..., ::2] + 1j * part[..., 1::2]) * turn).flatten(-2) for part in (q, k))
    k, v = (part.repeat_interleave(heads // part.shape[1], 1) for part in (k, v))
    scores = q @ k.mT / size**0.5 + (0 if slopes is None else slopes[:, None, None] * (place - place[:, None]))
    return (scores.masked_fill(place > place[:, None], -torch.inf).softmax(-1) @ v).transpose(1, 2).flatten(2)


def holding(**parts):
    return nn.ModuleDict(parts)


@dataclass
class Sizes:
    n_heads: int
    n_layers: int
    max_seq_len: int = POSITIONS
    rope_base: float = 10_000.0


LLAMA_NAMES = {
    "llama2.c": "tok_embeddings layers norm output attention_norm attention ffn_norm feed_forward wq wk wv wo w1 w3 w2",
    "centigpt": "tok_emb blocks norm_f lm_head norm1 attn norm2 mlp W_Q W_K W_V W_O w_gate w_up w_down",
    "nn.Module": "table stack last out a mix b ff one two three four five six seven",
}


class SmallLlama(nn.Module):
    """RMSNorm, rotary on adjacent pairs and SwiGLU, under one library's names."""

    def __init__(self, kind, seed):
        super().__init__()
        rng, is_c = random.Random(seed), kind == "llama2.c"
        self.cfg = Sizes(
            rng.choice([1, 2, 4]), rng.choice([1, 2]), rope_base=10_000.0 if is_c else rng.choice([1e4, 50])
        )
        self.names = table, stack, last, out, norm1, mix, norm2, ff, *maps = LLAMA_NAMES[kind].split()
        keys = 16 // self.cfg.n_heads if kind != "centigpt" and rng.random() < 0.5 else 16
        shapes = (16, 16), (16, keys), (16, keys), (16, 16), (16, 12), (16, 12), (12, 16)

        def norm():
            return nn.RMSNorm(16, 1e-5 if is_c else None)

        def block():
            made = [(name, nn.Linear(*shape, bias=False)) for name, shape in zip(maps, shapes)]
            return holding(**{norm1: norm(), mix: nn.ModuleDict(made[:4]), norm2: norm(), ff: nn.ModuleDict(made[4:])})

        self.add_module(table, nn.Embedding(4, 16))
        self.add_module(stack, nn.ModuleList(block() for _ in range(self.cfg.n_layers)))
        self.add_module(last, norm())
        self.add_module(out, nn.Linear(16, 4, bias=False))
        getattr(self, out).weight = getattr(self, table).weight

    def forward(self, ids):
        table, stack, last, out = (getattr(self, name) for name in self.names[:4])
        x = table(ids)
        for block in stack:
            norm1, mix, norm2, ff = block.values()
            (*three, back), (gate, up, down), inner = mix.values(), ff.values(), norm1(x)
            x = x + back(attention(*(part(inner) for part in three), self.cfg.n_heads, self.cfg.rope_base))
            inner = norm2(x)
            x = x + down(F.silu(gate(inner)) * up(inner))
        return out(last(x)), None


class MinGpt(nn.Module):
    """Under the names of either of its two versions."""

    def __init__(self, seed, is_first):
        super().__init__()
        rng = random.Random(seed)
        self.n_head, self.is_first = rng.choice([1, 2, 4]), is_first
        blocks = nn.ModuleList(self.block() for _ in range(rng.choice([1, 2])))
        if is_first:
            self.tok_emb, self.pos_emb = nn.Embedding(4, 8), nn.Parameter(torch.zeros(1, POSITIONS, 8))
            self.blocks, self.ln_f, self.head = blocks, nn.LayerNorm(8), nn.Linear(8, 4, bias=False)
        else:
            self.transformer = holding(
                wte=nn.Embedding(4, 8), wpe=nn.Embedding(POSITIONS, 8), h=blocks, ln_f=nn.LayerNorm(8)
            )
            self.lm_head = nn.Linear(8, 4, bias=False)

    def block(self):
        if self.is_first:
            attn = holding(**{name: nn.Linear(8, 8) for name in ("key", "query", "value", "proj")})
            mlp = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
        else:
            attn = holding(c_attn=nn.Linear(8, 24), c_proj=nn.Linear(8, 8))
            mlp = holding(c_fc=nn.Linear(8, 32), act=nn.GELU("tanh"), c_proj=nn.Linear(32, 8))
        attn.register_buffer("mask" if self.is_first else "bias", torch.ones(1, 1, POSITIONS, POSITIONS).tril())
        first, second = ("ln1", "ln2") if self.is_first else ("ln_1", "ln_2")
        return holding(**{first: nn.LayerNorm(8), "attn": attn, second: nn.LayerNorm(8), "mlp": mlp})

    def forward(self, ids):
        if self.is_first:
            x, blocks, last, head = (
                self.tok_emb(ids) + self.pos_emb[:, : ids.shape[1]],
                self.blocks,
                self.ln_f,
                self.head,
            )
        else:
            tokens, positions, blocks, last = self.transformer.values()
            x, head = tokens(ids) + positions(torch.arange(ids.shape[1])), self.lm_head
        for block in blocks:
            norm1, attn, norm2, mlp = block.values()
            inner = norm1(x)
            three = (
                [attn[name](inner) for name in ("query", "key", "value")]
                if self.is_first
                else attn.c_attn(inner).chunk(3, -1)
            )
            x = x + list(attn.values())[-1](attention(*three, self.n_head))
            x = x + nn.Sequential(*mlp.children())(norm2(x))
        return head(last(x)), None


class OwnNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.gain * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


class Handmade(nn.Module):
    """One block, in one of the ways that tutorials write it."""

    def __init__(self, style):
        super().__init__()
        self.style = style
        self.embed, self.where = nn.Embedding(4, 8), nn.Parameter(torch.zeros(POSITIONS, 8))
        self.n1, self.n2 = (OwnNorm() if style == "own norm" else nn.LayerNorm(8) for _ in range(2))
        self.mha, self.qkv, self.back = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(8, 24), nn.Linear(8, 8)
        self.single = nn.ModuleList(nn.ModuleList(nn.Linear(8, 4, bias=False) for _ in "kqv") for _ in range(2))
        self.ff, self.out = nn.Sequential(nn.Linear(8, 9), nn.SiLU(), nn.Linear(9, 8)), nn.Linear(8, 2)

    def mix(self, x):
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        if self.style in ("torch's heads", "masks padding"):
            return self.mha(x, x, x, attn_mask=later, key_padding_mask=self.padding)[0]
        if self.style == "head by head":
            reads = [
                (q(x) @ keys.mT / 8**0.5).masked_fill(later, -1e9).softmax(-1) @ v(x)
                for k, q, v in self.single
                for keys in [k(x)]
            ]
            return self.back(torch.cat(reads, -1))
        if self.style == "interleaved":
            q, k, v = self.qkv(x).unflatten(-1, (2, 12)).transpose(1, 2).chunk(3, -1)
            return self.back(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        slopes = torch.tensor([2**-4, 2**-8]) if self.style == "alibi" else None
        return self.back(attention(*self.qkv(x).chunk(3, -1), 2, slopes=slopes))

    def forward(self, ids):
        self.padding = (ids == 3) & (torch.arange(ids.shape[1]) > 0) if self.style == "masks padding" else None
        x = self.embed(ids) + (0 if self.style == "alibi" else self.where[: ids.shape[1]])
        if self.style == "attention only":
            return (x + self.mix(x)) @ self.embed.weight.T
        x = x + self.mix(self.n1(x)) * (0.5 if self.style == "halved" else 1)
        return self.out(x + self.ff(self.n2(x)))


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = nn.Embedding(4, 6), nn.Dropout(0.5)
        self.lstm, self.out = nn.LSTM(6, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, ids):
        return self.out(self.drop(self.lstm(self.embed(ids))[0])) - self.out.bias
