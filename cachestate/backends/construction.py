"""Builds the `Task` and its backend from a loaded model and the user's options.

The *task* fixes the alphabet, the tokens around each word (a prompt and a suffix), the maximum length, the *outputs*
(the logits that are used), and the *readout*: the rule from them to a word's label. The *backend* computes the logits.
A *converted* model, whose weights were read into cachestate's own `Transformer`, gets a `ReferenceBackend`. A black
box, which can only be called, gets a `CallableBackend`.

The task's `encoding` writes a word as token ids. A `SymbolEncoding`, also available as `task.tokens`, has one token for
each symbol. A `TextEncoding` follows a *task file* (`options.task`), in which a symbol may be text or several tokens.
`read_at` says at which position the logits are read: "last" (the last token that is not `pad_token`), "first", or the
"mean" of all.

`config_of` gives a model's architecture and token names, `origin_of` what it was loaded from (its `kind` is the library
or architecture), and `limit_of` its stated limit in tokens, or None. `options.memory` is in gigabytes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from cachestate.backends.backend import Backend
from cachestate.backends.callable import CallableBackend
from cachestate.backends.callable_cost import estimate_cost
from cachestate.backends.centres import centres_of
from cachestate.backends.output_scale import logit_function
from cachestate.backends.own_forward_pass import Original, OwnForwardPass
from cachestate.backends.reference import ReferenceBackend
from cachestate.models.black_box import BlackBox, caller_of, cast_caller, count_named_outputs
from cachestate.models.caller import Caller
from cachestate.models.function_checks import MAX_TRIAL_TOKENS, CheckedFunction, TokenLayout, coarsest
from cachestate.models.model import Limit, Model, config_of, limit_of, origin_of
from cachestate.models.network import Network
from cachestate.models.tokens import token_ids
from cachestate.models.transformer import FORMAT, Transformer, network_of
from cachestate.tasks.encoding import Encoding, SymbolEncoding, closing_token_count, labels_empty_word
from cachestate.tasks.options import ALL, PROBABILISTIC_FITS, Options
from cachestate.tasks.readout import Argmax, Number, Readout, Support
from cachestate.tasks.scope import AllLengths, UpTo
from cachestate.tasks.task import Task
from cachestate.tasks.text_encoding import TextEncoding
from cachestate.tasks.vocabulary import encoding_of, outputs_of
from cachestate.util.errors import Error, first_line, warn

DEFAULT_MAX_LENGTH = 64  # symbols, for a model without a length limit; longer than small models are trained on

AnyBackend = TypeVar("AnyBackend", bound=Backend)


def reference_backend(model: Transformer, options: Options) -> ReferenceBackend:
    """Return the float64 backend for a converted model. `options.vocab` must already be applied to the model."""
    if config_of(model).vocab is None:
        raise Error(f"the checkpoint carries no token names; give its {len(model.weights['embed.W_E'])} with `vocab=`")
    # `limited_by` says who set the number of positions: "model", "user" or "default".
    outputs, limited_by = model.weights["unembed.W_U"].shape[1], origin_of(model).limited_by
    task = task_for(model, encoding_of(model, options), outputs, limit_of(model), limited_by, options)
    usual = config_of(model).read_at
    if _is_read_elsewhere(model, options):
        warn(f'the model\'s own answer is read at {usual}, so with `read_at="{options.read_at}"` this is another model')
    if config_of(model).attention_dir == "causal":
        task = _without_padding(task)
    return with_readout(
        ReferenceBackend.of(task, network_on(model, options.device), options.memory * 1e9), model, options
    )


def callable_backend(model: BlackBox, options: Options) -> CallableBackend:
    """Return the backend for a black box. It is tried only on the task's words, since it may fail on others."""
    if config_of(model).vocab is None:
        raise Error("the model carries no token names; give them in the order of their ids with `vocab=`")
    encoding = encoding_of(model, options)
    check_device(options.device)
    # A wrapper that checks the shape of the function's output. It is *pooled* if it has no axis for the position.
    function = CheckedFunction.of(caller_of(model, options.device, options.dtype), encoding, model.positions)
    wanted = None if options.length_limit is None else encoding.token_count(options.length_limit)
    limit, outputs = measured_limit(model, function, encoding, wanted), count_named_outputs(model, function.outputs)
    limited_by = "model" if limit else origin_of(model).limited_by
    task = task_for(model, encoding, outputs, limit or limit_of(model), limited_by, options)
    if function.is_pooled and options.read_at not in (None, "last"):
        warn("the model gives one answer for a whole word, so `read_at=` has nothing to choose")
    is_causal = function.is_causal(encoding, max(task.max_length, 1))
    if is_causal:
        task = _without_padding(task)
    to_logits, options = logits_of_outputs(model, function, encoding, task.max_length, options)
    backend = CallableBackend(
        task, function, estimate_cost(function, encoding, task.max_length, options.memory * 1e9), is_causal, to_logits
    )
    return with_readout(backend, model, options)


def measured_limit(model: BlackBox, function: CheckedFunction, layout: TokenLayout, wanted: int | None) -> int | None:
    """Return the most tokens that the function takes, as found by trial calls, or None if they find no limit.

    Inputs are tried up to one token past the model's stated limit. If it states none, they go one past `wanted`, or by
    default past `MAX_TRIAL_TOKENS`. A stated limit above `MAX_TRIAL_TOKENS` is not tested. `layout` gives the token ids
    of the prompt, the symbols and the suffix, of which the inputs are made.
    """
    stated = limit_of(model)
    tried = stated or (MAX_TRIAL_TOKENS if wanted is None else wanted)
    return function.limit(layout, tried + 1) if tried <= MAX_TRIAL_TOKENS or not stated else None


def logits_of_outputs(
    model: BlackBox, function: CheckedFunction, layout: TokenLayout, length: int, options: Options
) -> tuple[Callable[[Tensor], Tensor] | None, Options]:
    """Return the map from the function's outputs, such as probabilities, to logits, and the options to use with it.

    The map is None if the outputs are already logits, or are a number that is itself the label. If the map also applies
    the probability threshold `options.threshold`, the options come back without one. Trial inputs are drawn by
    `layout`, for words of up to `length` symbols.
    """
    if config_of(model).numerical_output:
        return None, options
    to_logits, threshold = logit_function(function, layout, length, options, _is_multi_label(model, options))
    return to_logits, replace(options, threshold=threshold)


def own_forward_pass_of(
    model: Transformer, backend: Backend, options: Options, calling: Callable[[Caller], Original] | None = None
) -> OwnForwardPass:
    """Return the forward pass that decides a label where rounding could change it, after comparing it with `backend`.

    That is the original module, from which the weights were converted, if it is available. Otherwise it is
    cachestate's pass in `options.dtype` (an *imitation*). If that dtype is float64 or not given, it is `backend`.

    `calling` makes the backend that calls a module. The default suits a task with one token for each symbol.

    Raises:
        LogitMismatch: If the converted weights do not give the original module's logits on the task's words.
    """
    origin, task = origin_of(model), backend.task

    def by_symbols(caller: Caller) -> CallableBackend:
        function = CheckedFunction.of(caller, task.tokens, model.positions)
        cost = estimate_cost(function, task.tokens, task.max_length, options.memory * 1e9)
        return CallableBackend(task, function, cost, is_causal=False)

    def cast_backend(dtype: torch.dtype) -> Original:
        """Return the backend that runs the converted weights in that dtype, in cachestate's own forward pass."""
        rule = task.encoding if isinstance(task.encoding, SymbolEncoding) else config_of(model)  # has `read_at`
        network = network_of(model).to(dtype)
        return backend_of(Caller(partial(network.pooled_logits, read_at=rule.read_at, pad_token=rule.pad_token)))

    backend_of = calling or by_symbols
    own, stored_dtype = OwnForwardPass(backend), coarsest(weight.dtype for weight in model.weights.values())
    # `origin.live` calls the original. If that is a plain function, it cannot be cast to another dtype, and so is
    # imitated. `origin.conversion_error` is the largest difference in logits that was seen when it was converted.
    can_call_original = origin.live is not None and (
        options.dtype is None or isinstance(origin.live.function, nn.Module)
    )
    if origin.live is not None and can_call_original and not _is_read_elsewhere(model, options):
        own = OwnForwardPass.of(
            backend, backend_of(cast_caller(origin.live, options.dtype)), origin.conversion_error or 0.0
        )
    elif options.dtype not in (None, "float64"):
        own = replace(OwnForwardPass.of(backend, cast_backend(getattr(torch, str(options.dtype)))), is_imitation=True)
    elif options.dtype is None and origin.kind != FORMAT and stored_dtype.itemsize < torch.float32.itemsize:
        # Half-precision weights in a file not of cachestate's own `FORMAT`: their real code rounds in unknown ways.
        # So `backend` decides, and the pass in half precision only estimates the size of that rounding.
        own = OwnForwardPass.without_code(
            backend, cast_backend(torch.bfloat16 if stored_dtype.itemsize == 1 else stored_dtype)
        )
    # Unless the original module was compared and can still be called, nothing confirms that the weights are run in the
    # right architecture. `assumed_layout` then names the one that was used.
    is_assumed = origin.kind != FORMAT and (origin.conversion_error is None or origin.live is None)
    # The activation is named because it is what forks of an architecture most often change.
    architecture = f"{origin.kind}, with the activation {config_of(model).act_fn}"
    return replace(own, assumed_layout=architecture if is_assumed else None)


def _is_read_elsewhere(model: Model, options: Options) -> bool:
    """Return whether the options read the answer at another position than the model itself does."""
    config = config_of(model)
    return options.read_at not in (None, config.read_at) and (config.read_at != "last" or config.pad_token is not None)


def _is_multi_label(model: Model, options: Options) -> bool:
    """Return whether a label is the set of outputs with a positive logit.

    That is so for a multi-label classifier, unless the user asks for other labels or for a probabilistic automaton.
    """
    return config_of(model).multi_label and options.labels is None and options.fit not in PROBABILISTIC_FITS


def task_for(
    model: Model,
    encoding: SymbolEncoding | TextEncoding,
    count: int,
    positions: int | None,
    limited_by: Limit,
    options: Options,
) -> Task:
    """Make the task for a model with `count` outputs and room for `positions` tokens (None if it has no limit).

    `limited_by` says who set `positions`. The task's readout is argmax. `with_readout` replaces that once there is a
    backend, since the readout that clusters output distributions has to run the model.
    """
    config = config_of(model)
    output_ids, outputs = outputs_of(model, count, options)
    if isinstance(encoding, TextEncoding):
        alphabet, outputs = tuple(encoding.file.symbols), tuple(encoding.file.outputs)
        output_ids, has_empty_word = tuple(answer[0] for answer in encoding.answers), encoding.has_empty_word
        if has_empty_word and not encoding.file.has_text:
            closing = encoding.ids_of(encoding.file.question) + encoding.ids_of(encoding.file.suffix)
            has_empty_word = labels_empty_word(model, encoding.ids_of(encoding.file.prompt), closing)
    else:
        alphabet = tuple((config.vocab or ())[token] for token in encoding.symbols)
        has_empty_word = labels_empty_word(model, encoding.prompt, encoding.suffix)
    accept = options.accept  # if labels are sets of outputs, the output whose presence means that a word is accepted
    if accept is not None:
        accept = outputs[token_ids(outputs, [accept], "`accept=`")[0]]
    length = _length(encoding, positions or model.positions, positions is None, options)
    if positions is None or length < encoding.longest_word(positions):
        limited_by = "default" if options.max_length is None and options.needed_length <= DEFAULT_MAX_LENGTH else "user"
    # If the model has no limit, the task may cover words of every length: at the user's request, or by default for a
    # converted model. `length` then limits only the words that are run.
    is_default_all = options.max_length is None and isinstance(model, Transformer) and options.defaults_to_all_lengths
    is_unlimited = positions is None and (options.max_length == ALL or is_default_all)
    return Task(
        alphabet=alphabet,
        encoding=encoding,
        outputs=outputs,
        output_ids=output_ids,
        scope=AllLengths(length) if is_unlimited else UpTo(length, limited_by),
        has_empty_word=has_empty_word,
        readout=Argmax(outputs),
        accept=None if config.numerical_output or options.labels != "support" else accept,
        # A tokenizer without a plain space among its tokens writes a space as a mark, such as "Ġ".
        marks_spaces=options.task is None
        and origin_of(model).tokenizer is not None
        and " " not in (config.vocab or ()),
    )


def _length(encoding: Encoding, positions: int, has_no_limit: bool, options: Options) -> int:
    """Return the maximum word length. `has_no_limit` means that the model sets no limit on its positions.

    `options.length_limit` is the number that the user gave as `max_length=`, or None.
    `options.needed_length` is the greatest length at which the user wants the accuracy measured, or 0.
    """
    room = encoding.longest_word(positions)  # the most symbols that fit in the positions
    if options.task is not None and room < 1:
        tokens = encoding.token_count(1)
        raise Error(
            f"the task's input for a word of one symbol takes {tokens:,} tokens, and the model has {positions:,} "
            "positions; shorten the prompt or the symbols"
        )
    has_suffix = closing_token_count(encoding) > 0
    if room < 0 or (room == 0 and (options.prompt or options.prompt_text or has_suffix)):
        given = "`prompt=` or `suffix=`" if has_suffix else "`prompt=`"
        raise Error(f"the prompt fills the model's {positions} positions; give a shorter {given}")
    if options.length_limit is None:
        if options.needed_length > room:
            raise Error(
                f"`lengths=` goes up to {options.needed_length:,}, and the model's positions hold {room:,} symbols"
            )
        return min(room, max(DEFAULT_MAX_LENGTH, options.needed_length)) if has_no_limit else room
    if options.length_limit > room:
        raise Error(f"`max_length={options.length_limit}` is past the model's positions, which hold {room} symbols")
    return options.length_limit


def _without_padding(task: Task) -> Task:
    """Drop the padding at the end of a causal model's suffix.

    Tokens after the position of the answer change nothing, and without them a word's prefixes can share one pass.
    """
    pad, suffix = task.tokens.pad_token, task.tokens.suffix
    if pad is None or pad in task.tokens.symbols or pad in task.tokens.prompt[1:]:
        return task
    while suffix[-1:] == (pad,):
        suffix = suffix[:-1]
    has_empty_word = task.has_empty_word and bool(task.tokens.prompt or suffix)
    return replace(task, encoding=replace(task.tokens, suffix=suffix, pad_token=None), has_empty_word=has_empty_word)


def check_device(device: str) -> None:
    """Raise an `Error` unless torch can hold float64 tensors on the device."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device).cpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise Error(f'`device="{device}"` cannot be used ({first_line(error)})') from error


def network_on(model: Transformer, device: str) -> Network:
    """Return the model's weights as a float64 `Network`, cachestate's own forward pass, on the device."""
    if device == "cpu":
        return network_of(model)
    check_device(device)
    return Network.from_weights(config_of(model), model.weights, device=device)


def with_readout(backend: AnyBackend, model: Model, options: Options) -> AnyBackend:
    """Return the backend with the readout that the model and the options ask for."""
    task = backend.task
    readout: Readout = task.readout
    if config_of(model).numerical_output:
        readout = Number(task.max_length or 1)  # the label is the value, as a fraction with at most this denominator
    elif _is_multi_label(model, options):
        # The label is a set of classes, not of legal next symbols, so no word is pruned for a symbol outside it.
        readout = Support(task.outputs, None, prunes=False)
    elif options.labels == "support":  # a label is the set of outputs that may come next
        where = 'with `labels="support"` every symbol must be an output; the alphabet'
        token_ids(task.outputs, task.alphabet, where)  # raises if a symbol is not an output
        readout = Support(task.outputs, options.threshold)
    elif options.labels == "distribution" and options.fit not in PROBABILISTIC_FITS:
        readout = centres_of(backend, options.tolerance, options.threshold)  # a label is a cluster of distributions
    return backend if readout is task.readout else backend.with_task(replace(task, readout=readout))
