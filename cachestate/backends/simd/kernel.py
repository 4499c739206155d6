"""The forward pass as one function of machine code, for a word in each lane.

The function follows a list of *steps*, the same for all words. A step puts a token at a position, runs some positions
through the blocks, and may read logits. Keys and values are kept by position, so steps that visit a tree depth first
share every prefix, and nothing is copied.
"""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from cachestate.backends.simd.operations import activate, exp, multiply, normalise, rotate, tiled, total
from cachestate.util.vector_code import Code, Compiled, Floats, Index, Vectors

OWN_TOKEN = -1  # in a step, for the token that each word has at that position
# What a step holds: where it puts which token, the positions that it runs, those that it reads, and its row of logits.
STEP = "position", "token", "first", "end", "read_first", "read_end", "answer"

FLOATS = (
    "embeddings",  # [token, width]
    "positions",  # [position, width]
    "turns",  # [position, rotated pair, 2]
    "inner",  # [block, weight], as `Shape.inner` says
    "outer",  # [weight], as `Shape.outer` says
    "work",  # [`Shape.work_vectors`, lane]
    "stream",  # [position, 2, width, lane] the residual vector, and what the heads see of it
    "cache",  # [block, position, keys and values, lane]
    "scores",  # [position, lane]
    "logits",  # [answer, output, row]
)
INTS = (
    "steps",  # [step, field]
    "windows",  # [block] how many positions a head sees
    "given",  # [position, row] the words' own tokens
    "common",  # [position] the tokens that the steps have put
)
NUMBERS = "step_count", "block_count", "position_count", "rows", "first_group", "end_group"


@dataclass(frozen=True, kw_only=True)
class Shape:
    """All that the code depends on. A table of weights is described by the names and sizes of its parts, in order."""

    lanes: int
    tile: int  # sums that fit in the registers at once
    width: int
    heads: int
    kv_heads: int
    d_head: int
    d_value: int
    d_mlp: int
    d_hidden: int  # of the head after the read-out; 0 if there is none
    outputs: int
    inner: tuple[tuple[str, int], ...]
    outer: tuple[tuple[str, int], ...]
    norms: tuple[tuple[str, str | None], ...]  # the kind of each
    activation: str
    head_activation: str | None
    is_gated: bool
    is_parallel: bool
    is_post_norm: bool
    is_causal: bool
    has_slopes: bool
    rotated_pairs: int
    rotates_adjacent: bool

    @property
    def keys(self) -> int:
        return self.kv_heads * self.d_head

    @property
    def cached(self) -> int:
        return self.keys + self.kv_heads * self.d_value

    @property
    def room(self) -> int:
        """For any one vector in between."""
        return max(self.width, self.heads * max(self.d_head, self.d_value), self.d_mlp, self.d_hidden)

    @property
    def work_vectors(self) -> int:
        return 2 * self.room


@cache
def kernel(shape: Shape) -> Compiled:
    """It runs the groups of `lanes` rows from `first_group` to `end_group`."""
    writer = _Writer(shape)
    writer.write()
    return writer.code.compiled()


def _parts(table: Floats, layout: tuple[tuple[str, int], ...]) -> dict[str, Floats]:
    starts = accumulate((size for _, size in layout), initial=0)
    return {name: table.at(start) for (name, _), start in zip(layout, starts)}


class _Writer:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.code = code = Code(shape.lanes, FLOATS, INTS, NUMBERS)
        self.outer = _parts(code.floats["outer"], shape.outer)
        self.one = code.floats["work"].vectors()
        self.other = self.one.at(shape.room)

    def write(self) -> None:
        code, numbers = self.code, self.code.numbers
        with code.loop(numbers["first_group"], numbers["end_group"]) as group:
            row = group * self.shape.lanes
            with code.loop(0, numbers["step_count"]) as number:
                step = {name: code.ints["steps"][number * len(STEP) + field] for field, name in enumerate(STEP)}
                code.ints["common"][step["position"]] = step["token"]
                with code.loop(step["first"], step["end"]) as position:
                    self.embed(position, row, self.residual(position - step["first"]))
                with code.loop(0, numbers["block_count"]) as block:
                    self.block(block, step)
                with code.when_negative(step["read_first"] - step["read_end"]):
                    self.read_out(step, row)

    def residual(self, place: Index) -> Vectors:
        return self.code.floats["stream"].vectors().at(place * (2 * self.shape.width))

    def norm(self, name: str, weights: dict[str, Floats], x: Vectors, y: Vectors, applies: bool = True) -> None:
        kind = dict(self.shape.norms)[name] if applies else None
        if kind is not None or y is not x:
            normalise(self.code, kind, x, y, self.shape.width, weights[name])

    def multiply(self, weights: Floats, x: Vectors, y: Vectors, inputs: int, outputs: int, adds: bool = False) -> None:
        multiply(self.code, x, y, (inputs, outputs), weights, self.shape.tile, adds)

    def embed(self, position: Index, row: Index, x: Vectors) -> None:
        code, width, lanes = self.code, self.shape.width, self.shape.lanes
        common, added = code.ints["common"][position], code.floats["positions"].at(position * width)
        with code.when_negative(common):
            with code.loop(0, lanes) as lane, code.loop(0, width) as i:
                token = code.ints["given"][position * code.numbers["rows"] + row + lane]
                x.floats.copy(i * lanes + lane, code.floats["embeddings"], token * width + i)
            with code.loop(0, width) as i:
                x[i] += added[i]
        with code.when_negative(common.if_negative(0, -1)), code.loop(0, width) as i:
            x[i] = code.floats["embeddings"][common * width + i] + added[i]
        self.norm("embedding_norm", self.outer, x, x)

    def block(self, block: Index, step: dict[str, Index]) -> None:
        """Of the last block's outputs, only those that are read are worked out."""
        code, shape, numbers = self.code, self.shape, self.code.numbers
        weights = _parts(code.floats["inner"].at(block * sum(size for _, size in shape.inner)), shape.inner)
        cache = code.floats["cache"].vectors().at(block * numbers["position_count"] * shape.cached)
        with code.loop(step["first"], step["end"]) as position:
            x = self.residual(position - step["first"])
            seen, own = x.at(shape.width), cache.at(position * shape.cached)
            self.norm("norm1", weights, x, seen, not shape.is_post_norm)
            self.multiply(weights["keys_and_values"], seen, own, shape.width, shape.cached)
            self.rotate(own, shape.kv_heads, position)

        before_last = block + 1 - numbers["block_count"]
        first = before_last.if_negative(step["first"], step["read_first"])
        with code.loop(first, before_last.if_negative(step["end"], step["read_end"])) as position:
            x = self.residual(position - step["first"])
            self.multiply(weights["queries"], x.at(shape.width), self.one, shape.width, shape.heads * shape.d_head)
            self.rotate(self.one, shape.heads, position)
            earliest = position + 1 - code.ints["windows"][block]
            span = earliest.if_negative(0, earliest), position + 1 if shape.is_causal else step["end"]
            with code.loop(0, shape.heads) as head:
                self.attend(head, position, span, cache, weights["slopes"])
            self.finish(x, weights)

    def rotate(self, x: Vectors, heads: int, position: Index) -> None:
        shape = self.shape
        if shape.rotated_pairs:
            turns = self.code.floats["turns"].at(position * (2 * shape.rotated_pairs))
            rotate(self.code, x, heads, shape.d_head, shape.rotated_pairs, shape.rotates_adjacent, turns)

    def attend(self, head: Index, position: Index, span: tuple[Index, Index], cache: Vectors, slopes: Floats) -> None:
        """From its query in `one`, which is scaled already, to its read in `other`."""
        code, shape, scores = self.code, self.shape, self.code.floats["scores"].vectors()
        kv_head = head // (shape.heads // shape.kv_heads)
        query, read = self.one.at(head * shape.d_head), self.other.at(head * shape.d_value)
        keys, values = cache.at(kv_head * shape.d_head), cache.at(kv_head * shape.d_value + shape.keys)
        top, weight = code.variable(float("-inf")), code.variable(0)
        with code.loop(*span) as j:
            score = total(code, shape.d_head, lambda i: query[i] * keys[j * shape.cached + i])
            if shape.has_slopes:
                score -= slopes[head] * abs((position - j).as_vector())
            scores[j] = score
            top.value = top.value.at_least(score)
        with code.loop(*span) as j:
            scores[j] = odds = exp(scores[j] - top.value)
            weight.value += odds
        scale = 1 / weight.value

        def average(first: Index, size: int) -> None:
            sums = [code.variable(0) for _ in range(size)]
            with code.loop(*span) as j:
                for offset, running in enumerate(sums):
                    running.value += scores[j] * values[j * shape.cached + first + offset]
            for offset, running in enumerate(sums):
                read[first + offset] = running.value * scale

        tiled(code, shape.d_value, shape.tile, average)

    def finish(self, x: Vectors, weights: dict[str, Floats]) -> None:
        """Adds what the heads have read, in `other`, and then what the MLP makes."""
        shape = self.shape
        seen = x.at(shape.width)
        if shape.is_parallel:
            self.norm("norm2", weights, x, seen)
        self.multiply(weights["out"], self.other, x, shape.heads * shape.d_value, shape.width, adds=True)
        self.norm("norm1", weights, x, x, shape.is_post_norm)
        if not shape.is_parallel:
            self.norm("norm2", weights, x, seen, not shape.is_post_norm)
        self.multiply(weights["gate" if shape.is_gated else "up"], seen, self.one, shape.width, shape.d_mlp)
        if shape.is_gated:
            self.multiply(weights["up"], seen, self.other, shape.width, shape.d_mlp)
        activate(self.code, shape.activation, self.one, shape.d_mlp, self.other if shape.is_gated else None)
        self.multiply(weights["down"], self.one, x, shape.d_mlp, shape.width, adds=True)
        self.norm("norm2", weights, x, x, shape.is_post_norm)

    def read_out(self, step: dict[str, Index], row: Index) -> None:
        """The mean over the positions that are read, which are mostly one."""
        code, shape, mean = self.code, self.shape, self.one
        share = 1 / (step["read_end"] - step["read_first"]).as_vector()
        with code.loop(0, shape.width) as i:
            mean[i] = code.vector(0)
        with code.loop(step["read_first"], step["read_end"]) as position:
            self.norm("norm", self.outer, self.residual(position - step["first"]), self.other)
            with code.loop(0, shape.width) as i:
                mean[i] += self.other[i] * share
        last, size = mean, shape.width
        if shape.head_activation is not None:
            last, size = self.other, shape.d_hidden
            self.multiply(self.outer["head"], mean, last, shape.width, size)
            activate(code, shape.head_activation, last, size)
        logits = code.floats["logits"].at(row).vectors(code.numbers["rows"]).at(step["answer"] * shape.outputs)
        self.multiply(self.outer["output"], last, logits, size, shape.outputs)
