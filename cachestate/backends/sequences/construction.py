"""Builds a `SequenceBackend`: for a language model that `transformers` runs, and for any model with a task file.

A *converted* model is one whose weights were read into cachestate's own `Transformer`. Any other is a *black box*.
`config_of` gives a model's architecture and token names, and `origin_of` what it was loaded from. The model's *own*
forward pass is the one that its user runs, and every faster way is checked against it.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from cachestate.backends.callable_cost import estimate_cost
from cachestate.backends.construction import check_device, network_on, own_forward_pass_of, task_for, with_readout
from cachestate.backends.cost import Cost
from cachestate.backends.mixed_precision import MixedPrecisionBackend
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
from cachestate.tasks.text_encoding import TextEncoding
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
        task = _task(model, library.text_config.vocab_size, library.positions, options)
        backend = library_backend(
            task, library.to(options.dtype, options.device), options.needed_length, options.memory * 1e9
        )
    elif isinstance(model, Transformer):
        backend = _converted_backend(model, options, float32_from)
    else:
        backend = _function_backend(model, options)
    return with_readout(_with_referee(backend), model, options)


def _with_referee(backend: MixedPrecisionBackend) -> MixedPrecisionBackend:
    """Let the model's own pass choose an answer that is fed back, wherever rounding could change it."""
    exact, own = backend.exact, backend.own
    if not isinstance(exact, SequenceBackend) or not isinstance(own.backend, SequenceBackend) or own.backend is exact:
        return backend
    doubt = backend.precise.threshold
    return MixedPrecisionBackend(replace(exact, referee=own.backend, doubt=doubt), own)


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
    """Return the task of a model with so many outputs, whose own limit on tokens is `positions`, if it has one."""
    outputs = (
        model.weights["unembed.W_U"].shape[1] if isinstance(model, Transformer) else count_named_outputs(model, outputs)
    )
    encoding = encoding_of(model, options) if options.task is None else text_encoding_of(model, outputs, options)
    return task_for(model, encoding, outputs, limit_of(model) or positions, origin_of(model).limited_by, options)


def _converted_backend(model: Transformer, options: Options, float32_from: float) -> MixedPrecisionBackend:
    """Return the backend that runs a converted model's weights in float64, on the words of a task file."""
    config, memory, network = config_of(model), options.memory * 1e9, network_on(model, options.device)
    task = _task(model, model.weights["unembed.W_U"].shape[1], None, options)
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
    calling = partial(_calling, model, task, memory)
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
    caller, vocab = caller_of(model, options.device, options.dtype), config_of(model).vocab or ()
    # The names of its outputs decide how the answers are read, so their number is needed before any word is spelt.
    assert options.task is not None
    first_symbol = TextEncoding(options.task, vocab, origin_of(model).tokenizer).sequences([(0,)])[0]
    function = CheckedFunction.of(caller, TokenLayout(first_symbol[:-1], first_symbol[-1:]), model.positions)
    task = _task(model, function.outputs, None, options)
    backend = _calling(model, task, options.memory * 1e9, caller)
    return MixedPrecisionBackend(backend, OwnForwardPass.of(backend, backend))


def _calling(model: Transformer | BlackBox, task: Task, memory: float, caller: Caller) -> SequenceBackend:
    """Return the backend that gives each word's whole input to a module or a function."""
    (tokens,) = task.encoding.sequences([(0,)], [()])
    layout = TokenLayout((), tokens)  # for trial inputs, which are made of the first symbol's tokens
    function = CheckedFunction.of(caller, layout, model.positions)
    cost = estimate_cost(function, layout, task.encoding.token_count(task.max_length), memory)
    method = SeparatePasses(partial(_function_logits, function, config_of(model), columns_of(task)), cost=cost)
    return SequenceBackend(
        task=task, methods=(method,), dtype=function.dtype, positions=model.positions, is_causal=False
    )


def _function_logits(
    function: CheckedFunction, config: Config, columns: Columns, ids: Tensor, rows: Tensor, _: Tensor
) -> Tensor:
    logits = function(ids.numpy())
    return columns.of(
        (logits[:, 0] if function.is_pooled else pool_positions(logits, ids, config.read_at, config.pad_token))[rows]
    )
