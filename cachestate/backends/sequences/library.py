"""Chooses how to run a language model of `transformers`, and estimates what its forward passes cost.

A `Method` computes the logits after many token sequences. These are tried, fastest first:

- `TreePasses` runs the prefix tree of the sequences by tree attention.
- `CacheWalk` runs that tree one level at a time, with the library's key-value cache.
- `SharedPasses` runs padded batches, in which a sequence is read from the row of a longer one that begins with it.

Each is compared with the model's *own* forward pass, the plain call that its user makes, and is dropped if it differs
or fails. The last resort is that own pass on each whole sequence. A *backend* uses the methods to get words' logits.

The *task* says how a word is written in tokens, and lists the answers among which the model chooses. `columns_of(task)`
says which logits those answers need. A word of n symbols has at most `encoding.token_count(n)` tokens. A `Cost`
estimates *work*, in units of about one multiplication.
"""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from cachestate.backends.backend import ENUMERATED_LENGTH
from cachestate.backends.cost import GPU_GAIN, Cost
from cachestate.backends.mixed_precision import MixedPrecisionBackend
from cachestate.backends.own_forward_pass import OwnForwardPass
from cachestate.backends.sequences.backend import SequenceBackend, columns_of
from cachestate.backends.sequences.cache_walk import CacheWalk
from cachestate.backends.sequences.library_forward import HALF_TYPES, OwnForward, ReadingForward
from cachestate.backends.sequences.plain import Method, SeparatePasses, SharedPasses
from cachestate.backends.sequences.tree_attention import TreePasses
from cachestate.models.caller import Caller
from cachestate.models.config import UNLIMITED_POSITIONS
from cachestate.models.function_checks import CheckedFunction, TokenLayout
from cachestate.models.library_model import LibraryModel, base_model_of, is_unmodified
from cachestate.tasks.encoding import Tokens
from cachestate.tasks.options import Options
from cachestate.tasks.task import Task
from cachestate.util.budget import WORK_PER_SECOND

# The coefficients of the cost model. They were fitted to timings of models of 2 to 30 blocks, in float32.
WORK_PER_WEIGHT = 0.4  # for each weight and token
WORK_PER_LOADED = 8  # for each weight and pass, to load it from memory; widening it to float32 doubles this
WORK_PER_BLOCK = 1.5e7  # for each block and pass: the calls into torch
WORK_PER_WIDTH = 300  # for each block, token and dimension of the residual stream: norms, rotations and sums
WORK_PER_PAIR = 1.0  # for each block, dimension and pair of tokens in attention
WORK_PER_COPIED = 60  # for each cached float that a pass continues from
ACTIVATIONS_PER_WIDTH = 16  # the floats that a token needs at once, most of them in the MLP
TOKENS_PER_READ = 16  # logits over the whole vocabulary are computed at about one token in this many

TIMED_TOKENS = 32  # the length of the input on which the model's speed is measured
MAX_SLOWDOWN = 2.5  # if the model is this many times slower than estimated, the measured speed is used instead
MIN_TIMED_WORK = 1e9  # a twentieth of a second; a quicker pass shows only how busy the machine is
MAX_POOL_TOKENS = 2**14  # the most tokens in tree attention's key-value cache; more would rarely be reused
# The settings that limit how far a token attends. Tree attention replaces the mask in which the library applies them.
WINDOW_KEY = re.compile(r"(sliding|attention|local)_window(_size)?|window_size|attention_chunk_size|index_topk")


def library_backend(task: Task, model: LibraryModel, positions: int | None, options: Options) -> MixedPrecisionBackend:
    """Return the backend with the fastest methods that agree with the model's own forward pass.

    If rounding could change the model's answer for a word, the backend runs that word again with the own pass.
    `positions` is the most tokens that the model takes, or None if it has no limit.
    """
    memory = options.memory * 1e9
    estimate = _estimated_cost(model, task, memory)
    own_method = SeparatePasses(OwnForward(model, columns_of(task)), cost=estimate)
    own_method.cost = _timed(own_method, task)
    plain = SequenceBackend(
        task=task,
        methods=(own_method,),
        kind="transformers",
        dtype=model.dtype,
        positions=positions or UNLIMITED_POSITIONS,
    )
    methods: list[Method] = []
    checks = []
    for method in _candidates(model, task, estimate, own_method.cost, memory) if is_unmodified(model.module) else ():
        # Sequences of up to `covered_tokens` tokens go to a faster method, or do not occur. `longest_word` is the
        # greatest length that is likely to be run: as far as the model's speed allows, or as the user has asked for.
        covered_tokens = methods[-1].max_tokens if methods else task.encoding.token_count(0) - 1
        longest_word = max(
            _with_methods(plain, [*methods, method]).affordable_length(ENUMERATED_LENGTH), options.needed_length
        )
        if covered_tokens >= min(method.max_tokens, task.encoding.token_count(longest_word)):
            continue  # it would hardly get a sequence, and so is not worth checking
        # The check has few words, and `CacheWalk` would run those in padded batches unless told to use its cache.
        tested = replace(method, always_walks=True) if isinstance(method, CacheWalk) else method
        # `OwnForwardPass.of` raises if the logits differ, and an unexpected form of cache may raise anything.
        with suppress(Exception):
            checks.append(OwnForwardPass.of(_with_methods(plain, [tested]), plain))
            methods.append(method)
    if not methods:
        layout = TokenLayout((), task.encoding.sequences([(0,)], [()])[0])  # trial inputs, made of one word's tokens
        function = CheckedFunction(Caller(model), False, model.text_config.vocab_size, model.dtype)
        plain = replace(plain, is_causal=function.is_causal(layout, min(TIMED_TOKENS, plain.positions)))
        return MixedPrecisionBackend(plain, OwnForwardPass.of(plain, plain))
    # A check's `gap` is the largest difference in logits that it saw. The worst one sets the error that is allowed for.
    return MixedPrecisionBackend(_with_methods(plain, methods), max(checks, key=lambda check: check.gap))


def _with_methods(plain: SequenceBackend, methods: list[Method]) -> SequenceBackend:
    """Return the backend that tries these methods in order, and then the own forward pass of `plain`."""
    merges_prefixes = not isinstance(methods[0], SharedPasses)
    return replace(plain, methods=(*methods, *plain.methods), merges_prefixes=merges_prefixes)


def _candidates(model: LibraryModel, task: Task, estimate: Cost, timed: Cost, memory: float) -> Iterator[Method]:
    """Yield the methods that may work, fastest first. `timed` is the `estimate`, corrected by a timing of the model."""
    config, columns = model.text_config, columns_of(task)
    # LongRoPE changes the rotary frequencies once a sequence passes a certain length, for its earlier tokens too. So
    # sequences can share computation only up to that length.
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [part for part in (rope, *rope.values()) if isinstance(part, dict) and part.get("rope_type") == "longrope"]
    max_shared = min((part.get("original_max_position_embeddings", 0) for part in ropes), default=np.inf)
    windows = [
        size for key, size in config.to_dict().items() if WINDOW_KEY.fullmatch(key) and type(size) is int and size > 0
    ]
    # The tokens in tree attention's cache, which gets a sixteenth of `memory`. Each takes `estimate.cached` floats.
    pool_size = int(min(memory / 16 / torch.float32.itemsize / estimate.cached, MAX_POOL_TOKENS))
    # A model with this flag takes its positions and its mask only from its arguments, and has no ALiBi.
    takes_mask = getattr(base_model_of(model.module), "_supports_attention_backend", False)
    has_only_attention = all(
        re.match("full|sliding|chunked", kind) for kind in getattr(config, "layer_types", None) or ()
    )

    def readers() -> Iterator[tuple[ReadingForward, Cost]]:
        """Yield the forward passes to try, which can return the logits at any chosen positions, with their costs.

        On a CPU, a half-precision model is first tried in float32.
        """
        if model.dtype in HALF_TYPES and model.device.type == "cpu":
            yield ReadingForward(model, columns, is_widened=True), replace(estimate, fixed_work=2 * estimate.fixed_work)
        yield ReadingForward(model, columns, is_widened=False), timed

    for forward, cost in readers() if takes_mask and has_only_attention else ():
        yield TreePasses(forward, pool_size, cost=cost, max_tokens=min(max_shared, pool_size // 2, *windows))
    yield from (CacheWalk(forward, cost=cost, max_tokens=max_shared) for forward, cost in readers())
    yield from (SharedPasses(forward, cost=cost, max_tokens=max_shared) for forward, cost in readers())


def _estimated_cost(model: LibraryModel, task: Task, memory: float) -> Cost:
    """Estimate the cost of a pass in float32 from the model's sizes. `Cost` documents the fields."""
    config, module = model.text_config, base_model_of(model.module)
    vocabulary, width = module.get_input_embeddings().weight.shape
    tables = {module.get_input_embeddings().weight, module.get_output_embeddings().weight}
    weights = model.weights - sum(table.numel() for table in tables)  # without the embedding and the unembedding
    blocks, heads = getattr(config, "num_hidden_layers", 1), getattr(config, "num_attention_heads", None) or 1
    # If the layers differ, `kv_heads` is a list. The cache is then estimated as if no heads shared keys and values.
    kv_heads, head_width = map(config.to_dict().get, ("num_key_value_heads", "head_dim"))
    cached_width = kv_heads * (head_width or width // heads) if type(kv_heads) is int else width
    is_cpu = model.device.type == "cpu"
    return Cost(
        weights=weights,
        fixed_work=WORK_PER_BLOCK * (blocks + 1) + WORK_PER_LOADED * weights * is_cpu,
        token_work=WORK_PER_WEIGHT * weights + WORK_PER_WIDTH * blocks * width,
        pair_work=WORK_PER_PAIR * blocks * width,
        activations=ACTIVATIONS_PER_WIDTH * width + len(task.outputs) + vocabulary // TOKENS_PER_READ,
        scores=heads,
        cached=2 * blocks * cached_width,
        batch_bytes=memory / 16 if is_cpu else memory,  # `memory` is in bytes
        gain=1 if is_cpu else GPU_GAIN,
        work_per_copied=WORK_PER_COPIED,
    )


def _timed(method: Method, task: Task) -> Cost:
    """Time the method, and return its cost, with more work per token if it is far slower than estimated.

    That happens in bfloat16 on most CPUs.
    """
    cost, count = method.cost, min(TIMED_TOKENS, task.encoding.token_count(task.max_length))
    token = task.encoding.sequences([(0,)], [()])[0][:1]  # a sequence of one token that the model is known to take

    def work_of(tokens: Tokens) -> float:
        started = time.perf_counter()
        method.run([tokens])
        return WORK_PER_SECOND * (time.perf_counter() - started)

    fixed = min(work_of(token), work_of(token))  # the first call also reads the weights from the disk
    work = work_of(token * max(count, 1)) - fixed
    if work > max(MAX_SLOWDOWN * cost.row_work(count, count), MIN_TIMED_WORK):
        # The factor is rounded to a power of two, so that repeated runs mostly get the same one.
        factor = 2 ** round(np.log2(work / (cost.row_work(count, count) + 1)))
        return replace(cost, token_work=factor * cost.token_work, is_timed=True)
    return cost
