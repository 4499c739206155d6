"""Builds a `SequenceBackend`: for a language model that `transformers` runs, and for any model with a task file.

A *converted* model is one whose weights were read into cachestate's own `Transformer`. Any other is a *black box*.
`config_of` gives a model's architecture and token names, and `origin_of` what it was loaded from. The model's *own*
forward pass is the one that its user runs, and every faster way is checked against it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from cachestate.backends.callable_cost import estimate_cost
from cachestate.backends.construction import (
    check_device,
    logits_of_outputs,
    measured_limit,
    network_on,
    own_forward_pass_of,
    task_for,
    with_readout,
)
from cachestate.backends.cost import Cost
from cachestate.backends.mixed_precision import MixedPrecisionBackend
from cachestate.backends.output_scale import NEEDS_THRESHOLD
from cachestate.backends.own_forward_pass import OwnForwardPass
from cachestate.backends.reference import ReferenceBackend
from cachestate.backends.sequences.backend import SequenceBackend, columns_of
from cachestate.backends.sequences.library import library_backend
from cachestate.backends.sequences.plain import Columns, SeparatePasses, SharedPasses
from cachestate.models.black_box import BlackBox, caller_of, count_named_outputs, function_of
from cachestate.models.caller import Caller
from cachestate.models.config import Config
from cachestate.models.function_checks import CheckedFunction, TokenLayout
from cachestate.models.library_model import LibraryModel, is_causal_lm, is_unmodified
from cachestate.models.model import config_of, limit_of, origin_of
from cachestate.models.network import Network, pool_positions
from cachestate.models.transformer import Transformer
from cachestate.tasks.options import Options
from cachestate.tasks.task import Task
from cachestate.tasks.text_encoding import TextEncoding, require_tokenizer
from cachestate.tasks.token_task import token_task_of
from cachestate.tasks.vocabulary import encoding_of, text_encoding_of
from cachestate.util.errors import Error


def sequence_backend(
    model: Transformer | BlackBox, options: Options, max_converted: int, float32_from: float
) -> MixedPrecisionBackend | None:
    """Return the checked backend, or None if the model takes one token for each symbol and is not run by the library.

    A converted language model with more than `max_converted` weights is run by its library too.
    `float32_from` is as for `MixedPrecisionBackend`.
    """
    library = _library_model(model, options, max_converted)
    if library is None and options.task is None:
        return None
    if config_of(model).vocab is None:
        raise Error("the model has no tokenizer; name one with `tokenizer=`, or give its token names with `vocab=`")
    check_device(options.device)
    if library is not None:
        positions = limit_of(model) or library.positions
        task = _task(model, library.text_config.vocab_size, positions, options)
        backend = library_backend(task, library.to(options.dtype, options.device), positions, options)
    elif isinstance(model, Transformer):
        backend = _converted_backend(model, options, float32_from)
    else:
        return _function_backend(model, options)
    return with_readout(backend, model, options)


def _library_model(model: Transformer | BlackBox, options: Options, max_converted: int) -> LibraryModel | None:
    """Return the language model that `transformers` should run, or None if there is none or another way is better."""
    live = origin_of(model).live  # calls the module from which the weights were converted
    function = function_of(model) if isinstance(model, BlackBox) else live and live.function
    if options.read_at not in (None, "last"):
        return None
    if isinstance(function, LibraryModel):
        return function
    if not is_causal_lm(function) or not is_unmodified(function):
        return None
    library = LibraryModel.of(function)
    return library if isinstance(model, BlackBox) or library.weights > max_converted else None


def _task(model: Transformer | BlackBox, outputs: int, positions: int | None, options: Options) -> Task:
    """Return the task of a model with so many outputs, and room for `positions` tokens, or None if it has no limit."""
    outputs = (
        model.weights["unembed.W_U"].shape[1] if isinstance(model, Transformer) else count_named_outputs(model, outputs)
    )
    encoding = encoding_of(model, options) if options.task is None else text_encoding_of(model, outputs, options)
    task = task_for(model, encoding, outputs, positions, origin_of(model).limited_by, options)
    if options.labels == "support" and options.threshold is None and columns_of(task).are_normalised:
        raise Error(NEEDS_THRESHOLD.format("log probabilities for answers of several tokens"))
    return task


def _converted_backend(model: Transformer, options: Options, float32_from: float) -> MixedPrecisionBackend:
    """Return the backend that runs a converted model's weights in float64, on the words of a task file."""
    config, memory, network = config_of(model), options.memory * 1e9, network_on(model, options.device)
    task = _task(model, model.weights["unembed.W_U"].shape[1], limit_of(model), options)
    is_causal = config.attention_dir == "causal"
    shares = is_causal and config.read_at == "last" and config.pad_token is None
    method = (SharedPasses if shares else SeparatePasses)(
        partial(_network_logits, network, columns_of(task), shares), cost=Cost.of(network, memory)
    )
    exact = SequenceBackend(
        task=task, methods=(method,), kind="native", dtype=torch.float64, positions=model.positions, is_causal=is_causal
    )
    if (token_task := token_task_of(model, task)) is not None:
        by_token = ReferenceBackend.of(token_task, network, memory)
        own = own_forward_pass_of(model, by_token, options)
        exact = replace(exact, token_backend=MixedPrecisionBackend(by_token, own, float32_from=float32_from))

    def calling(caller: Caller) -> SequenceBackend:
        layout = TokenLayout((), task.encoding.sequences([(0,)], [()])[0])
        return _calling(model, task, CheckedFunction.of(caller, layout, model.positions), layout, memory)

    return MixedPrecisionBackend(exact, own_forward_pass_of(model, exact, options, calling))


def _network_logits(
    network: Network, columns: Columns, is_read_anywhere: bool, ids: Tensor, rows: Tensor, positions: Tensor
) -> Tensor:
    ids, config = ids.to(network.device), network.config
    if is_read_anywhere:
        return columns.of(network.unembed(network.run(ids)[0][rows, positions]))
    return columns.of(network.pooled_logits(ids, config.read_at, config.pad_token)[rows])


def _function_backend(model: BlackBox, options: Options) -> MixedPrecisionBackend:
    """Return the backend that calls a black box once for each word of a task file."""
    # How the answers are read depends on the number of outputs. Trial inputs, made of one word's tokens, show that.
    assert options.task is not None
    require_tokenizer(options.task, tokenizer := origin_of(model).tokenizer)
    layout = TokenLayout((), TextEncoding(options.task, config_of(model).vocab or (), tokenizer).sequences([(0,)])[0])
    function = CheckedFunction.of(caller_of(model, options.device, options.dtype), layout, model.positions)
    task = _task(model, function.outputs, measured_limit(model, function, layout, None) or limit_of(model), options)
    tokens = task.encoding.token_count(task.max_length)
    to_logits, options = logits_of_outputs(model, function, layout, tokens, options)
    backend = _calling(model, task, function, layout, options.memory * 1e9, to_logits)
    backend = with_readout(replace(backend, is_causal=function.is_causal(layout, max(tokens, 1))), model, options)
    return MixedPrecisionBackend(backend, OwnForwardPass.of(backend, backend))


def _calling(
    model: Transformer | BlackBox,
    task: Task,
    function: CheckedFunction,
    layout: TokenLayout,
    memory: float,
    to_logits: Callable[[Tensor], Tensor] | None = None,
) -> SequenceBackend:
    """Return the backend that gives each word's whole input to the function. `layout` draws its trial inputs."""
    cost = estimate_cost(function, layout, task.encoding.token_count(task.max_length), memory)
    forward = partial(_function_logits, function, to_logits, config_of(model), columns_of(task))
    methods = (SeparatePasses(forward, cost=cost),)
    return SequenceBackend(task=task, methods=methods, dtype=function.dtype, positions=model.positions)


def _function_logits(
    function: CheckedFunction,
    to_logits: Callable[[Tensor], Tensor] | None,
    config: Config,
    columns: Columns,
    ids: Tensor,
    rows: Tensor,
    _: Tensor,
) -> Tensor:
    outputs = function(ids.numpy())
    outputs = outputs if to_logits is None else to_logits(outputs)
    answers = outputs[:, 0] if function.is_pooled else pool_positions(outputs, ids, config.read_at, config.pad_token)
    return columns.of(answers[rows])
