"""From a model and the options to a question, and the runner that answers it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from cachestate.base.errors import Error, first_line, notify
from cachestate.question.called import Called
from cachestate.question.centres import centres_of
from cachestate.question.framing import frame_of, outputs_of
from cachestate.question.options import BY_FUTURES, Options
from cachestate.question.pricing import price
from cachestate.question.question import Question
from cachestate.question.readout import Argmax, Number, Readout, Support
from cachestate.question.runner import Reference
from cachestate.transformer.base_model import Model, config_of, limit_of, prompt_of
from cachestate.transformer.black_box import BlackBox, caller_of, named_outputs
from cachestate.transformer.model import Transformer, network_of
from cachestate.transformer.network import Network
from cachestate.transformer.tokens import token_ids
from cachestate.transformer.trials import LONGEST, ROWS, Frame, Tried

OPEN_RANGE = 64  # symbols, for a model that takes any number: past the lengths that small models are trained on

AnyRunner = TypeVar("AnyRunner", Reference, Called)


def reference_runner(model: Transformer, options: Options) -> Reference:
    """`--vocab` must be applied to the model already."""
    if config_of(model).vocab is None:
        raise Error(f"the checkpoint carries no token names; give its {len(model.weights['embed.W_E'])} with --vocab")
    question = _question(
        model, frame_of(model, options), model.weights["unembed.W_U"].shape[1], limit_of(model), options
    )
    own = config_of(model).read_at
    if options.read_at not in (None, own) and (own != "last" or config_of(model).pad_token is not None):
        notify(f"the model's own answer is read at {own}, so with --read-at {options.read_at} this is another model")
    if config_of(model).attention_dir == "causal":
        question = _before_padding(question)
    return _with_readout(Reference.of(question, _network(model, options.device), options.memory * 1e9), model, options)


def called_runner(model: BlackBox, options: Options) -> Called:
    """The function is tried on the question's own words, since it need not take any others."""
    if config_of(model).vocab is None:
        raise Error("the model carries no token names; give them in the order of their ids with --vocab")
    frame = frame_of(model, options)
    _check_device(options.device)
    tried = Tried.of(caller_of(model, options.device), frame, model.positions)
    wanted = LONGEST if options.max_length is None else frame.fixed + options.max_length
    question = _question(
        model, frame, named_outputs(model, tried.outputs), limit_of(model) or tried.limit(frame, wanted), options
    )
    if tried.is_pooled and options.read_at not in (None, "last"):
        notify("the model gives one answer for a whole word, so --read-at has nothing to choose")
    is_causal = tried.is_causal(frame, max(question.length, 1))
    if is_causal:
        question = _before_padding(question)
    if tried.outputs == 1:
        _doubt_probabilities(tried(frame.draw(ROWS, min(max(question.length, 1), 8), np.random.default_rng(0))))
    cost = price(tried, frame, question.length, options.memory * 1e9)
    return _with_readout(Called(question, tried, cost, is_causal), model, options)


def labels_empty_word(model: Model, prompt: Sequence[int], suffix: Sequence[int]) -> bool:
    """It has a label if some token is there to give one, but for a start token whose output means nothing."""
    if suffix:
        return True
    return bool(prompt) and (config_of(model).empty_word or tuple(prompt) != prompt_of(model))


def _question(model: Model, frame: Frame, count: int, positions: int | None, options: Options) -> Question:
    """For a model of `count` outputs. Its label is the top one, for now: centres are found by running the model."""
    config = config_of(model)
    output_ids, outputs = outputs_of(model, count, options)
    accept = options.accept
    if accept is not None:
        accept = outputs[token_ids(outputs, [accept], "--accept")[0]]
    return Question(
        alphabet=tuple((config.vocab or ())[token] for token in frame.symbols),
        symbols=frame.symbols,
        prompt=frame.prompt,
        suffix=frame.suffix,
        outputs=outputs,
        output_ids=output_ids,
        length=_length(frame, positions or model.positions, positions is None, options),
        has_empty=labels_empty_word(model, frame.prompt, frame.suffix),
        readout=Argmax(outputs),
        accept=None if config.numerical_output else accept,
        read_at=options.read_at or config.read_at,
        pad_token=None if options.read_at else config.pad_token,
    )


def _length(frame: Frame, positions: int, is_open: bool, options: Options) -> int:
    room = positions - frame.fixed
    if room < 0 or (room == 0 and (options.prompt or options.prompt_text or frame.suffix)):
        given = "--prompt" if not frame.suffix else "--prompt or --suffix"
        raise Error(f"the prompt fills the model's {positions} positions; give a shorter {given}")
    if options.max_length is None:
        return min(room, OPEN_RANGE) if is_open else room
    if options.max_length > room:
        raise Error(f"--max-length {options.max_length} is past the model's positions, which hold {room} symbols")
    return options.max_length


def _before_padding(question: Question) -> Question:
    """In a causal model, tokens after the place of the answer change nothing. Without them, prefixes share a pass."""
    pad, suffix = question.pad_token, question.suffix
    if pad is None or pad in question.symbols or pad in question.prompt[1:]:
        return question
    while suffix[-1:] == (pad,):
        suffix = suffix[:-1]
    has_empty = question.has_empty and bool(question.prompt or suffix)
    return replace(question, suffix=suffix, pad_token=None, has_empty=has_empty)


def _doubt_probabilities(values: Tensor) -> None:
    if ((values > 0) & (values <= 1)).all():
        notify(
            "the model's one output is read by its sign, and lay between 0 and 1 on trial; is it a probability? "
            "Then return its logit, or subtract 0.5"
        )


def _check_device(device: str) -> None:
    try:
        torch.zeros(1, dtype=torch.float64, device=device).cpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise Error(f"--device {device} cannot be used ({first_line(error)})") from error


def _network(model: Transformer, device: str) -> Network:
    if device == "cpu":
        return network_of(model)
    _check_device(device)
    return Network.from_weights(config_of(model), model.weights, device=device)


def _with_readout(runner: AnyRunner, model: Model, options: Options) -> AnyRunner:
    question = runner.question
    readout: Readout = question.readout
    if config_of(model).numerical_output:
        readout = Number(question.length or 1)
    elif options.labels == "support":
        where = "with --labels support every symbol must be an output; the alphabet"
        token_ids(question.outputs, question.alphabet, where)
        readout = Support(question.outputs, options.threshold)
    elif options.labels == "distribution" and options.fit not in BY_FUTURES:
        readout = centres_of(runner, options.tolerance, options.threshold)
    return replace(runner, question=replace(question, readout=readout))
