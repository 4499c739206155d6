"""From a model and the options to a question, and the runner that answers it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from cachestate.base.errors import Error, first_line, notify
from cachestate.question.called import Called
from cachestate.question.centres import centres_of
from cachestate.question.framing import frame_of, outputs_of
from cachestate.question.options import BY_FUTURES, Options
from cachestate.question.output_scale import logit_function
from cachestate.question.own_pass import OwnPass
from cachestate.question.pricing import price
from cachestate.question.question import Question
from cachestate.question.readout import Argmax, Number, Readout, Support
from cachestate.question.runner import Reference
from cachestate.transformer.base_model import Limit, Model, config_of, limit_of, origin_of, prompt_of
from cachestate.transformer.black_box import BlackBox, caller_of, in_type, named_outputs
from cachestate.transformer.calling import Caller
from cachestate.transformer.model import FORMAT, Transformer, network_of
from cachestate.transformer.network import Network
from cachestate.transformer.tokens import token_ids
from cachestate.transformer.trials import LONGEST, Frame, Tried, coarsest

OPEN_RANGE = 64  # symbols, for a model that takes any number: past the lengths that small models are trained on

AnyRunner = TypeVar("AnyRunner", Reference, Called)


def reference_runner(model: Transformer, options: Options) -> Reference:
    """`--vocab` must be applied to the model already."""
    if config_of(model).vocab is None:
        raise Error(f"the checkpoint carries no token names; give its {len(model.weights['embed.W_E'])} with --vocab")
    outputs, limited_by = model.weights["unembed.W_U"].shape[1], origin_of(model).limited_by
    question = _question(model, frame_of(model, options), outputs, limit_of(model), limited_by, options)
    own = config_of(model).read_at
    if _is_read_elsewhere(model, options):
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
    tried = Tried.of(caller_of(model, options.device, options.dtype), frame, model.positions)
    stated = limit_of(model)
    wanted = stated or (LONGEST if options.max_length is None else frame.fixed + options.max_length)
    found = tried.limit(frame, wanted + 1) if wanted <= LONGEST or not stated else None
    limited_by = "model" if found else origin_of(model).limited_by
    question = _question(model, frame, named_outputs(model, tried.outputs), found or stated, limited_by, options)
    if tried.is_pooled and options.read_at not in (None, "last"):
        notify("the model gives one answer for a whole word, so --read-at has nothing to choose")
    is_causal = tried.is_causal(frame, max(question.length, 1))
    if is_causal:
        question = _before_padding(question)
    to_logits, threshold = None, options.threshold
    if not config_of(model).numerical_output:
        to_logits, threshold = logit_function(tried, frame, question.length, options, _is_multi_label(model, options))
    runner = Called(question, tried, price(tried, frame, question.length, options.memory * 1e9), is_causal, to_logits)
    return _with_readout(runner, model, replace(options, threshold=threshold))


def own_pass_of(model: Transformer, runner: Reference, options: Options) -> OwnPass:
    """The live module if there is one, and else our own pass, in the type that the verdict is about.

    Raises:
        Mismatch: if the converted weights do not give the live module's logits on the question's words.
    """
    origin, question = origin_of(model), runner.question

    def called(caller: Caller) -> Called:
        frame = Frame(question.prompt, question.symbols, question.suffix)
        tried = Tried.of(caller, frame, model.positions)
        return Called(question, tried, price(tried, frame, question.length, runner.memory), is_causal=False)

    def imitated(dtype: torch.dtype) -> Called:
        network = network_of(model).to(dtype)
        return called(Caller(partial(network.answer, read_at=question.read_at, pad_token=question.pad_token)))

    own, stored = OwnPass(runner), coarsest(weight.dtype for weight in model.weights.values())
    # A function cannot be cast, so for another type its converted weights are run instead.
    is_at_hand = origin.live is not None and (options.dtype is None or isinstance(origin.live.function, nn.Module))
    if origin.live is not None and is_at_hand and not _is_read_elsewhere(model, options):
        own = OwnPass.of(runner, called(in_type(origin.live, options.dtype)), origin.conversion_error or 0.0)
    elif options.dtype not in (None, "float64"):
        own = replace(OwnPass.of(runner, imitated(getattr(torch, str(options.dtype)))), is_imitation=True)
    elif options.dtype is None and origin.kind != FORMAT and stored.itemsize < torch.float32.itemsize:
        own = OwnPass.without_code(runner, imitated(torch.bfloat16 if stored.itemsize == 1 else stored))
    is_assumed = origin.kind != FORMAT and origin.conversion_error is None
    layout = f"{origin.kind}, with the activation {config_of(model).act_fn}"  # which forks change most
    return replace(own, assumed_layout=layout if is_assumed else None)


def _is_read_elsewhere(model: Model, options: Options) -> bool:
    config = config_of(model)
    return options.read_at not in (None, config.read_at) and (config.read_at != "last" or config.pad_token is not None)


def _is_multi_label(model: Model, options: Options) -> bool:
    return config_of(model).multi_label and options.labels is None and options.fit not in BY_FUTURES


def labels_empty_word(model: Model, prompt: Sequence[int], suffix: Sequence[int]) -> bool:
    """It has a label if some token is there to give one, but for a start token whose output means nothing."""
    if suffix:
        return True
    return bool(prompt) and (config_of(model).empty_word or tuple(prompt) != prompt_of(model))


def _question(
    model: Model, frame: Frame, count: int, positions: int | None, limited_by: Limit, options: Options
) -> Question:
    """For a model of `count` outputs. Its label is the top one, for now: centres are found by running the model."""
    config = config_of(model)
    output_ids, outputs = outputs_of(model, count, options)
    accept = options.accept
    if accept is not None:
        accept = outputs[token_ids(outputs, [accept], "--accept")[0]]
    length = _length(frame, positions or model.positions, positions is None, options)
    if positions is None or frame.fixed + length < positions:
        limited_by = "default" if options.max_length is None else "user"
    return Question(
        alphabet=tuple((config.vocab or ())[token] for token in frame.symbols),
        symbols=frame.symbols,
        prompt=frame.prompt,
        suffix=frame.suffix,
        outputs=outputs,
        output_ids=output_ids,
        length=length,
        limited_by=limited_by,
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
    elif _is_multi_label(model, options):
        readout = Support(question.outputs, None, prunes=False)
    elif options.labels == "support":
        where = "with --labels support every symbol must be an output; the alphabet"
        token_ids(question.outputs, question.alphabet, where)
        readout = Support(question.outputs, options.threshold)
    elif options.labels == "distribution" and options.fit not in BY_FUTURES:
        readout = centres_of(runner, options.tolerance, options.threshold)
    return replace(runner, question=replace(question, readout=readout))
