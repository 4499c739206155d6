"""A model read as a function from words to labels: which tokens are symbols, what surrounds a word, what a label is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cachestate.automata.errors import Error, LimitError, first_line
from cachestate.automata.levelled.rows import FloatArray, IntArray, ints
from cachestate.automata.machine import ACCEPT, DEAD, REJECT, Automaton
from cachestate.extractor.labels import Argmax, Distribution, Labeller, Number, Support
from cachestate.extractor.options import Options
from cachestate.transformer.block import Cache, run_blocks
from cachestate.transformer.model import Transformer, is_bracketed, token_ids
from cachestate.transformer.network import Network

MAX_SYMBOLS = 4096  # a language model's whole vocabulary would give no level past the first
WORD_WORK = 1e9  # weights times symbols
BATCH_BYTES = 48e6  # of activations: large enough for full-speed matrix products, and no larger


@dataclass(frozen=True)
class Branches:
    """New tokens that form a tree, laid side by side so that one pass through the blocks serves them all."""

    depth: Tensor  # [token] positions after the past
    sees: Tensor  # [token, token] itself and its ancestors
    answers: Tensor  # [node] the token at which that node's label is read
    suffix: Tensor  # the tokens that come after those of the nodes

    @staticmethod
    def of(parents: Sequence[int], suffix: Sequence[int], device: torch.device) -> Branches:
        """Each node names an earlier one as its parent, or -1. Each gets its own copy of the suffix."""
        parents, answers = list(parents), list(range(len(parents)))
        for _ in suffix:
            parents += answers
            answers = list(range(len(parents) - len(answers), len(parents)))
        sees = np.eye(len(parents), dtype=bool)
        for token, parent in enumerate(parents):
            if parent >= 0:
                sees[token] |= sees[parent]
        arrays = sees.sum(1) - 1, sees, np.array(answers, int), np.repeat(np.array(suffix, int), len(answers))
        return Branches(*(torch.from_numpy(array).to(device) for array in arrays))


@dataclass(frozen=True, kw_only=True)
class Task:
    network: Network  # with only the outputs that labels are made from
    alphabet: tuple[str, ...]
    symbols: tuple[int, ...]  # their tokens
    prompt: tuple[int, ...]
    suffix: tuple[int, ...]
    vocab: tuple[str, ...]
    outputs: tuple[str, ...]
    output_ids: tuple[int, ...]
    length: int
    has_empty: bool  # whether the empty word has a label
    labeller: Labeller
    accept: str | None
    batch_bytes: float

    @property
    def causal(self) -> bool:
        return self.network.config.attention_dir == "causal"

    @property
    def sink(self) -> str | None:
        """The label of words that the model forbids, before `shown`."""
        return DEAD if isinstance(self.labeller, Support) else None

    def shown(self, label: str) -> str:
        """A label as the automaton carries it: with --accept, a set of outputs comes down to yes or no."""
        if self.accept is None or not isinstance(self.labeller, Support):
            return label
        live = label in self.labeller.names
        accepts = live and self.labeller.members[self.labeller.names.index(label)][self.outputs.index(self.accept)]
        return ACCEPT if accepts else REJECT

    def shown_automaton(self, automaton: Automaton) -> Automaton:
        if self.accept is None:
            return automaton
        return replace(automaton, labels=[self.shown(label or "") for label in automaton.labels]).minimal()

    def affordable(self, covered: int) -> Task:
        """The range in which single words are tried. One word through all of a language model's positions takes
        minutes.
        """
        return replace(self, length=min(self.length, max(2 * covered + 2, int(WORD_WORK / self.work))))

    @property
    def work(self) -> int:
        """About how many multiplications a token takes."""
        return 1 + sum(4 * block.query.weight.numel() + 2 * block.up.weight.numel() for block in self.network.blocks)

    @property
    def handful(self) -> int:
        """How many words of full length make one round of a search."""
        return int(min(max(4 * WORD_WORK / self.work / (self.length + 1), 4), 128))

    def batch_rows(self, new: int, total: int) -> int:
        """How many rows of `new` tokens, in caches of `total`, make one batch."""
        blocks = self.network.blocks
        cache = total * sum(len(block.key.bias) + len(block.value.bias) for block in blocks)
        scores = 2 * new * total * max((block.heads for block in blocks), default=0)
        return max(int(self.batch_bytes / 8 / (new * self.network.floats_per_token + 2 * cache + scores + 1)), 1)

    def tokens(self, ids: ArrayLike) -> Tensor:
        return torch.as_tensor(np.asarray(ids, np.int64), device=self.network.device)

    def grow(self, tokens: Tensor, branches: Branches, past: Cache | None) -> tuple[Tensor, Cache]:
        """Logits [row, node, output] of the nodes `tokens` [row, node], and the cache with all new tokens."""
        tokens = torch.cat([tokens, branches.suffix.expand(len(tokens), -1)], 1)
        positions = branches.depth + (0 if past is None else past.length)
        x = self.network.embed(tokens, positions)
        x, cache = run_blocks(self.network.blocks, x, past, positions=positions, sees=branches.sees)
        return self.network.unembed(x[:, branches.answers] if self.suffix else x), cache

    def batches_along(self, words: IntArray) -> Iterator[FloatArray]:
        """Logits [word, length + 1, output] of every prefix, by plain forward passes, batch by batch."""
        tokens = self.prompted(words)
        size, start = tokens.shape[1], len(self.prompt)
        branches = Branches.of(range(-1, size - 1), self.suffix, self.network.device)
        for batch in tokens.split(self.batch_rows(len(branches.depth), len(branches.depth))):
            if self.causal and size:
                logits = self.grow(batch, branches, None)[0][:, max(start - 1, 0) :]
            else:  # every prefix needs a pass of its own
                ends = [self._last(batch[:, :end]) for end in range(max(start, 1), size + 1)]
                logits = torch.stack(ends, 1) if ends else torch.zeros(len(batch), 0, len(self.outputs))
            if not start:
                empty = self._last(batch[:, :0]) if self.suffix else logits.new_zeros(len(batch), len(self.outputs))
                logits = torch.cat([empty[:, None], logits], 1)
            yield logits.cpu().numpy()

    def last_logits(self, words: IntArray) -> FloatArray:
        """[word, output] by a plain forward pass."""
        return self._last(self.prompted(words)).cpu().numpy()

    def prompted(self, words: IntArray) -> Tensor:
        return self.tokens(np.hstack([np.tile(self.prompt, (len(words), 1)), np.array(self.symbols)[words]]))

    def _last(self, tokens: Tensor) -> Tensor:
        tokens = torch.cat([tokens, self.tokens(self.suffix).expand(len(tokens), -1)], 1)
        return self.network.unembed(self.network.run(tokens)[0][:, -1])

    def labels_along(self, words: IntArray) -> IntArray:
        """[word, length + 1] places in `names`; -1 for an empty word without a label."""
        rows = [np.zeros((0, words.shape[1] + 1), np.int32)]
        for logits in self.batches_along(words) if len(words) else ():
            live = logits[:, 0 if self.has_empty else 1 :]
            labels = self.labeller(live.reshape(-1, live.shape[2]))[0].reshape(live.shape[:2])
            rows.append(labels if self.has_empty else np.pad(labels, [(0, 0), (1, 0)], constant_values=-1))
        labels = np.concatenate(rows)
        if (allows := self.labeller.allows()) is not None:
            allowed = np.vstack([allows, np.ones(len(self.alphabet), bool)])[labels[:, :-1], words]
            labels[:, 1:][~np.logical_and.accumulate(allowed, axis=1)] = len(allows)
        return labels

    @property
    def names(self) -> tuple[str, ...]:
        """The labels met so far. The sink's comes last, so its place holds only until more are met."""
        return (*self.labeller.names, *([self.sink] if self.sink else []))

    def label(self, word: Sequence[str]) -> str | None:
        """One word's label, as shown, by a plain forward pass."""
        label = self.labels_along(ints([[self.alphabet.index(symbol) for symbol in word]]))[0, -1]
        return None if label < 0 else self.shown(self.names[label])


def read_task(model: Transformer, options: Options) -> Task:
    if options.vocab is not None:
        model = model.with_vocab(options.vocab)
    config, vocab = model._config, model._config.vocab
    if vocab is None:
        raise Error(f"the checkpoint carries no token names; give its {len(model.weights['embed.W_E'])} with --vocab")
    symbols, prompt = _symbols(model, vocab, options), _prompt(model, vocab, options)
    suffix = token_ids(vocab, options.suffix, "--suffix")
    room = model.positions - len(prompt) - len(suffix)
    if room < 0 or (room == 0 and (options.prompt or options.prompt_text or suffix)):
        given = "--prompt" if not suffix else "--prompt or --suffix"
        raise Error(f"the prompt fills the model's {model.positions} positions; give a shorter {given}")
    if options.max_length is not None and options.max_length > room:
        raise Error(f"--max-length {options.max_length} is past the model's positions, which hold {room} symbols")
    alphabet = tuple(vocab[token] for token in symbols)
    output_ids, outputs = _outputs(model, vocab, options)
    length = room if options.max_length is None else options.max_length
    has_empty = bool(suffix) or (bool(prompt) and (config.empty_word or tuple(prompt) != model._prompt))
    size = sum(tensor.numel() for tensor in model.weights.values())
    task = Task(
        network=_network(model, options.device).reading(output_ids),
        alphabet=alphabet,
        symbols=tuple(symbols),
        prompt=tuple(prompt),
        suffix=tuple(suffix),
        vocab=vocab,
        outputs=outputs,
        output_ids=output_ids,
        length=length,
        has_empty=has_empty,
        labeller=Argmax(outputs),
        accept=options.accept,
        batch_bytes=min(options.memory * 1e9 / 16, max(BATCH_BYTES, size)),
    )
    return replace(task, labeller=_labeller(task, options))


def _network(model: Transformer, device: str) -> Network:
    if device == "cpu":
        return model._network
    try:
        torch.zeros(1, dtype=torch.float64, device=device).cpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise Error(f"--device {device} cannot be used ({first_line(error)})") from error
    return Network.from_weights(model._config, model.weights, device=device)


def _symbols(model: Transformer, vocab: Sequence[str], options: Options) -> list[int]:
    if options.alphabet is not None:
        symbols = token_ids(vocab, options.alphabet, "--alphabet")
    elif model._config.alphabet is not None:
        symbols = list(model._config.alphabet)
    else:
        special = {*model._prompt, *(model._config.special or ())}
        symbols = [t for t, name in enumerate(vocab) if t not in special and not is_bracketed(name)]
    if len(symbols) > MAX_SYMBOLS:
        raise LimitError(f"the model has {len(symbols):,} tokens; choose at most {MAX_SYMBOLS:,} with --alphabet")
    names = [vocab[token] for token in symbols]
    if not names or "" in names or len(set(names)) < len(names):
        raise Error("the alphabet needs one or more tokens, each with a name of its own; choose them with --alphabet")
    return symbols


def _prompt(model: Transformer, vocab: Sequence[str], options: Options) -> list[int]:
    if options.prompt_text is not None:
        if model._encode is None:
            raise Error("--prompt-text needs a checkpoint with a tokenizer; give the tokens with --prompt")
        return model._encode(options.prompt_text)
    return list(model._prompt) if options.prompt is None else token_ids(vocab, options.prompt, "--prompt")


def _outputs(model: Transformer, vocab: Sequence[str], options: Options) -> tuple[tuple[int, ...], tuple[str, ...]]:
    count, names, chosen = model.weights["unembed.W_U"].shape[1], model._config.outputs, options.outputs
    classifier = (names is not None and tuple(names) != tuple(vocab)) or count != len(vocab)
    if classifier and chosen is not None and (names is None or not set(chosen) <= set(names)):
        if len(chosen) != count:
            raise Error(f"--outputs names {len(chosen)} outputs, but the model has {count}: {', '.join(names or ())}")
        names, chosen = tuple(chosen), None
    if names is None:
        names = tuple(map(str, range(count))) if classifier else tuple(vocab)
    if chosen is None and not classifier and options.alphabet is not None:
        chosen = [*options.alphabet, *([options.accept] if options.accept is not None else [])]
    ids = range(count) if chosen is None else sorted(set(token_ids(names, chosen, "--outputs")))
    if not ids:
        raise Error("--outputs is empty")
    return tuple(ids), tuple(names[output] for output in ids)


def _labeller(task: Task, options: Options) -> Labeller:
    if task.network.config.numerical_output:
        return Number(task.length or 1)
    if options.labels == "support":
        if options.accept is not None:
            token_ids(task.outputs, [options.accept], "--accept")
        symbols = token_ids(
            task.outputs, task.alphabet, "with --labels support every symbol must be an output; the alphabet"
        )
        return Support(task.outputs, symbols, options.threshold)
    if options.labels == "distribution":
        return Distribution(_short_logits(task), options.tolerance)
    return task.labeller


def _short_logits(task: Task) -> FloatArray:
    """The logits of all words up to the length at which they number about a thousand, shortest first."""
    symbols, length = len(task.alphabet), min(task.length, 1)
    while length < task.length and symbols ** (length + 1) * max(len(task.outputs) / 64, 1) <= 1024:
        length += 1
    words = ints([[n // symbols**power % symbols for power in reversed(range(length))] for n in range(symbols**length)])
    logits = np.concatenate(list(task.batches_along(words)))
    levels = [
        logits[:: symbols ** (length - t), t] for t in range(0 if task.has_empty or not length else 1, length + 1)
    ]
    return np.concatenate(levels)
