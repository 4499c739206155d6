"""From a model and the options to a question, and the runner that answers it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from cachestate.base.arrays import ints
from cachestate.base.errors import Error, LimitError, first_line
from cachestate.question.labelling import batched_logits
from cachestate.question.options import Options
from cachestate.question.question import Question
from cachestate.question.readout import Argmax, Distribution, Number, Readout, Support
from cachestate.question.runner import Reference
from cachestate.transformer.model import (
    Transformer,
    config_of,
    encode_text,
    is_bracketed,
    network_of,
    prompt_of,
    token_ids,
)
from cachestate.transformer.network import Network

MAX_SYMBOLS = 4096  # a language model's whole vocabulary would give no level past the first
CENTRE_WORDS = 1024  # centres come from all pairs of short words, so there must be few
CENTRE_OUTPUTS = 64  # with more outputs than this, fewer words still


def reference_runner(model: Transformer, options: Options) -> Reference:
    """`--vocab` must be applied to the model already."""
    runner = Reference.of(_question(model, options), _network(model, options.device), options.memory * 1e9)
    return replace(runner, question=replace(runner.question, readout=_readout(runner, options)))


def labels_empty_word(model: Transformer, prompt: Sequence[int], suffix: Sequence[int]) -> bool:
    """It has a label if some token is there to give one, but for a start token whose output means nothing."""
    if suffix:
        return True
    return bool(prompt) and (config_of(model).empty_word or tuple(prompt) != prompt_of(model))


def _question(model: Transformer, options: Options) -> Question:
    """With the top output as its label, for now: centres can only be found by running the model."""
    vocab = config_of(model).vocab
    if vocab is None:
        raise Error(f"the checkpoint carries no token names; give its {len(model.weights['embed.W_E'])} with --vocab")
    symbols = _symbols(model, vocab, options)
    prompt = _prompt(model, vocab, options)
    suffix = token_ids(vocab, options.suffix, "--suffix")
    room = model.positions - len(prompt) - len(suffix)
    if room < 0 or (room == 0 and (options.prompt or options.prompt_text or suffix)):
        given = "--prompt" if not suffix else "--prompt or --suffix"
        raise Error(f"the prompt fills the model's {model.positions} positions; give a shorter {given}")
    if options.max_length is not None and options.max_length > room:
        raise Error(f"--max-length {options.max_length} is past the model's positions, which hold {room} symbols")
    output_ids, outputs = _outputs(model, vocab, options)
    accept = options.accept
    if accept is not None:
        accept = outputs[token_ids(outputs, [accept], "--accept")[0]]
    return Question(
        alphabet=tuple(vocab[token] for token in symbols),
        symbols=tuple(symbols),
        prompt=tuple(prompt),
        suffix=tuple(suffix),
        outputs=outputs,
        output_ids=output_ids,
        length=room if options.max_length is None else options.max_length,
        has_empty=labels_empty_word(model, prompt, suffix),
        readout=Argmax(outputs),
        accept=None if config_of(model).numerical_output else accept,
    )


def _network(model: Transformer, device: str) -> Network:
    if device == "cpu":
        return network_of(model)
    try:
        torch.zeros(1, dtype=torch.float64, device=device).cpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise Error(f"--device {device} cannot be used ({first_line(error)})") from error
    return Network.from_weights(config_of(model), model.weights, device=device)


def _symbols(model: Transformer, vocab: Sequence[str], options: Options) -> list[int]:
    config = config_of(model)
    if options.alphabet is not None:
        symbols = token_ids(vocab, options.alphabet, "--alphabet")
    elif config.alphabet is not None:
        symbols = list(config.alphabet)
    else:
        special = {*prompt_of(model), *(config.special or ())}
        symbols = [token for token, name in enumerate(vocab) if token not in special and not is_bracketed(name)]
    if len(symbols) > MAX_SYMBOLS:
        raise LimitError(f"the model has {len(symbols):,} tokens; choose at most {MAX_SYMBOLS:,} with --alphabet")
    names = [vocab[token] for token in symbols]
    if not names or "" in names or len(set(names)) < len(names):
        raise Error("the alphabet needs one or more tokens, each with a name of its own; choose them with --alphabet")
    return symbols


def _prompt(model: Transformer, vocab: Sequence[str], options: Options) -> list[int]:
    if options.prompt_text is not None:
        return encode_text(model, options.prompt_text)
    return list(prompt_of(model)) if options.prompt is None else token_ids(vocab, options.prompt, "--prompt")


def _outputs(model: Transformer, vocab: Sequence[str], options: Options) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The ids and the names of the outputs that labels are made from."""
    count = model.weights["unembed.W_U"].shape[1]
    names = config_of(model).outputs
    chosen = options.outputs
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


def _readout(runner: Reference, options: Options) -> Readout:
    question = runner.question
    if runner.network.config.numerical_output:
        return Number(question.length or 1)
    if options.labels == "support":
        where = "with --labels support every symbol must be an output; the alphabet"
        token_ids(question.outputs, question.alphabet, where)
        return Support(question.outputs, options.threshold)
    if options.labels == "distribution":
        return Distribution.around(_short_logits(runner), options.tolerance)
    return question.readout


def _short_logits(runner: Reference) -> Tensor:
    """[word, output] for all words up to the length at which they number about a thousand, shortest first."""
    question = runner.question
    symbols = len(question.alphabet)
    most = CENTRE_WORDS / max(len(question.outputs) / CENTRE_OUTPUTS, 1)
    length = min(question.length, 1)
    while length < question.length and symbols ** (length + 1) <= most:
        length += 1
    logits = torch.cat(list(batched_logits(runner, ints(list(product(range(symbols), repeat=length))))))
    shortest = 0 if question.has_empty or not length else 1
    return torch.cat([logits[:: symbols ** (length - size), size] for size in range(shortest, length + 1)])
