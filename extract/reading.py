"""From a model and the options to a task: the symbols, the prompt, the outputs and the kind of label."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from cachestate.automata.errors import Error, LimitError, first_line
from cachestate.automata.levelled.rows import FloatArray, ints
from cachestate.extractor.labels import Argmax, Distribution, Labeller, Number, Support
from cachestate.extractor.options import Options
from cachestate.extractor.task import Task
from cachestate.transformer.model import Transformer, is_bracketed, token_ids
from cachestate.transformer.network import Network

MAX_SYMBOLS = 4096  # a language model's whole vocabulary would give no level past the first
BATCH_BYTES = 48e6  # of activations: large enough for full-speed matrix products, and no larger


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
