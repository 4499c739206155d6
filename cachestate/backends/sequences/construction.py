"""Builds a `SequenceBackend`: for a language model that `transformers` runs, and for any model with a task file.

A *backend* computes a model's logits on words. Its *task* says how a word is written in tokens, and has the *readout*,
the rule from logits to a label. A *task file* (`options.task`) is the user's TOML file that spells each symbol, and
each *answer* that the model may give, as text or as a list of tokens.

A *converted* model is one whose weights were read into cachestate's own `Transformer`. Any other is a *black box*.
`config_of` gives a model's architecture and token names, `origin_of` what it was loaded from, and `limit_of` the most
tokens that it takes. `read_at` says at which position the logits are read: "last" (the last token that is not
`pad_token`), "first", or the "mean" of all. `options.memory` is in gigabytes.

The model's *own* forward pass is the one that its user runs. A `MixedPrecisionBackend` computes most logits in a
faster way that is checked against the own pass, and lets the own pass decide the labels that rounding could change.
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
    """Return the backend, or None if there is no task file and the model is not to be run by `transformers`.

    Args:
        model: The loaded model.
        options: The user's options.
        max_converted: A converted language model with more weights than this is run by `transformers` too.
        float32_from: float32 is tried only if running all words in float64 takes at least this many multiplications.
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
    """Return the task of a model with `outputs` logits and room for `positions` tokens (None if it has no limit)."""
    outputs = (
        model.weights["unembed.W_U"].shape[1] if isinstance(model, Transformer) else count_named_outputs(model, outputs)
    )
    encoding = encoding_of(model, options) if options.task is None else text_encoding_of(model, outputs, options)
    # `limited_by` says what set the limit on tokens. One that was not known at loading was measured on the model.
    limited_by = origin_of(model).limited_by if positions == limit_of(model) else "model"
    task = task_for(model, encoding, outputs, positions, limited_by, options)
    # With "support", a label is a set of outputs: by default those with a positive logit. Answers of several tokens are
    # scored by log probabilities, which are never positive, so they need a threshold.
    if options.labels == "support" and options.threshold is None and columns_of(task).are_normalised:
        raise Error(NEEDS_THRESHOLD.format("log probabilities for answers of several tokens"))
    return task


def _converted_backend(model: Transformer, options: Options, float32_from: float) -> MixedPrecisionBackend:
    """Return the backend that runs a converted model's weights in float64, on the words of a task file."""
    config, memory, network = config_of(model), options.memory * 1e9, network_on(model, options.device)
    task = _task(model, model.weights["unembed.W_U"].shape[1], limit_of(model), options)
    is_causal = config.attention_dir == "causal"
    # If answers are read at the last token of a causal model, one batch row also gives those of its prefixes.
    shares_rows = is_causal and config.read_at == "last" and config.pad_token is None
    method = (SharedPasses if shares_rows else SeparatePasses)(
        partial(_network_logits, network, columns_of(task), shares_rows), cost=Cost.of(network, memory)
    )
    exact = SequenceBackend(
        task=task, methods=(method,), kind="native", dtype=torch.float64, positions=model.positions, is_causal=is_causal
    )
    # Proofs about the model's labels need one token for each symbol. So if the task file gives lists of tokens and no
    # text, they get a second backend, for which each token is a symbol.
    if (token_task := token_task_of(model, task)) is not None:
        by_token = ReferenceBackend.of(token_task, network, memory)
        own = own_forward_pass_of(model, by_token, options)
        exact = replace(exact, token_backend=MixedPrecisionBackend(by_token, own, float32_from=float32_from))

    def calling(caller: Caller) -> SequenceBackend:
        """Return the backend that calls a module, such as the one from which the weights were converted."""
        layout = TokenLayout((), task.encoding.sequences([(0,)], [()])[0])
        return _calling(model, task, CheckedFunction.of(caller, layout, model.positions), layout, memory)

    return MixedPrecisionBackend(exact, own_forward_pass_of(model, exact, options, calling))


def _network_logits(
    network: Network, columns: Columns, is_read_anywhere: bool, ids: Tensor, rows: Tensor, positions: Tensor
) -> Tensor:
    """Return the wanted logits [read, column] of ids [row, position], at those rows [read] and positions [read].

    A *read* is one pair of a row and a position, and `columns` selects the logits that the answers need.
    Unless `is_read_anywhere`, `positions` is ignored, and each row is read as the model's `read_at` says.
    """
    ids, config = ids.to(network.device), network.config
    if is_read_anywhere:
        return columns.of(network.unembed(network.run(ids)[0][rows, positions]))
    return columns.of(network.pooled_logits(ids, config.read_at, config.pad_token)[rows])


def _function_backend(model: BlackBox, options: Options) -> MixedPrecisionBackend:
    """Return the backend that calls a black box once for each word of a task file."""
    # The task cannot be made until the number of logits is known, so `CheckedFunction` first calls the black box on
    # trial inputs. `layout` makes those from the tokens of the word `(0,)`, which is the first symbol alone.
    assert options.task is not None
    require_tokenizer(options.task, tokenizer := origin_of(model).tokenizer)
    layout = TokenLayout((), TextEncoding(options.task, config_of(model).vocab or (), tokenizer).sequences([(0,)])[0])
    function = CheckedFunction.of(caller_of(model, options.device, options.dtype), layout, model.positions)
    task = _task(model, function.outputs, measured_limit(model, function, layout, None) or limit_of(model), options)
    tokens = task.encoding.token_count(task.max_length)
    # The function may return probabilities, for example, which `to_logits` turns into logits.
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
    """Return the backend that gives each word's whole input to the function. Trial calls use `layout`'s tokens."""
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
    """Call the function on ids [row, position], and return the wanted logits [read, column] of those rows [read].

    A *pooled* function gives one prediction for a whole row. Any other is read as the config's `read_at` says.
    """
    outputs = function(ids.numpy())
    outputs = outputs if to_logits is None else to_logits(outputs)
    answers = outputs[:, 0] if function.is_pooled else pool_positions(outputs, ids, config.read_at, config.pad_token)
    return columns.of(answers[rows])
