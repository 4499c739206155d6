"""Generates a transformer's forward pass as one machine-code function, which runs one word in each SIMD lane.

The function executes a list of *steps* that is the same for all words. A step writes a token at a position, runs a
range of positions through the blocks, and may read out logits. Keys and values are stored by position, so steps that
visit a trie of continuations depth first share every prefix, and no cache is copied.

The code is emitted through `Code`. There an `Index` is an integer that is known only at run time, `Floats` is an array
of scalars that all lanes share, and `Vectors` is an array with one number for each lane in each element. An array's
`at(i)` is the array that starts at its element i. The only test is for a negative number: `code.when_negative(n)` is a
branch, and `n.if_negative(a, b)` is a if n < 0 and else b. A *group* is the words that fill the lanes once.
"""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from cachestate.backends.simd.operations import activate, exp, multiply, normalise, rotate, tiled, total
from cachestate.util.vector_code import Code, Compiled, Floats, Index, Vectors

WORD_TOKEN = -1  # as a step's token: use the token that each word has at that position
# The fields of a step: where it writes which token, the range of positions that it runs, the range whose mean is
# unembedded (empty if no logits are wanted), and the index (`answer`) at which the logits are stored.
STEP = "position", "token", "first", "end", "read_first", "read_end", "answer"

# The kernel's parameters, by type. A row is a word.
FLOATS = (
    "embeddings",  # [token, width]
    "positions",  # [position, width]
    "turns",  # [position, rotated pair, 2] the cosine and the sine of each rotary angle
    "inner",  # [block, weight] the blocks' weights, laid out as in `Shape.inner`
    "outer",  # [weight] the weights outside the blocks, laid out as in `Shape.outer`
    "work",  # [`Shape.work_vectors`, lane] scratch space
    "stream",  # [position, 2, width, lane] the residual stream, and the normalised input of a sublayer
    "cache",  # [block, position, keys and values, lane]
    "scores",  # [position, lane]
    "logits",  # [answer, output, row]
)
INTS = (
    "steps",  # [step, field]
    "windows",  # [block] how many positions a head attends to
    "given",  # [position, row] each word's tokens
    "common",  # [position] the tokens that the steps have written, which all words share
)
# Integer scalars. `rows` is the number of words.
NUMBERS = "step_count", "block_count", "position_count", "rows", "first_group", "end_group"


@dataclass(frozen=True, kw_only=True)
class Shape:
    """Everything that the generated code depends on. Models of equal shape share one kernel."""

    lanes: int  # the number of words that run side by side
    tile: int  # how many outputs of a matrix product are summed at once, in registers
    width: int  # of the residual stream
    heads: int
    kv_heads: int
    d_head: int
    d_value: int  # the size of one head's values, where `d_head` is that of its queries and keys
    d_mlp: int
    d_hidden: int  # the width of a classification head's hidden layer; 0 if there is none
    outputs: int  # the number of logits
    inner: tuple[tuple[str, int], ...]  # the name and size of each part of one block's weights, in order
    outer: tuple[tuple[str, int], ...]  # the same for the weights outside the blocks
    norms: tuple[tuple[str, str | None], ...]  # the name and kind of each norm, such as "LN"; None if it is absent
    activation: str
    head_activation: str | None  # of the classification head's hidden layer
    is_gated: bool  # whether the MLP is gated
    is_parallel: bool  # whether attention and the MLP read the same residual
    is_post_norm: bool
    is_causal: bool
    has_slopes: bool  # whether attention has ALiBi biases
    rotated_pairs: int  # pairs of a head's coordinates that get a rotary embedding
    rotates_adjacent: bool  # whether those pairs are neighbouring coordinates

    @property
    def keys(self) -> int:
        """The number of floats in one position's keys, in one block."""
        return self.kv_heads * self.d_head

    @property
    def cached(self) -> int:
        """The number of floats in one position's keys and values, in one block."""
        return self.keys + self.kv_heads * self.d_value

    @property
    def buffer_size(self) -> int:
        """The size of a scratch buffer that can hold any intermediate activation."""
        return max(self.width, self.heads * max(self.d_head, self.d_value), self.d_mlp, self.d_hidden)

    @property
    def work_vectors(self) -> int:
        """The size of the `work` parameter, which holds two scratch buffers."""
        return 2 * self.buffer_size


@cache
def kernel(shape: Shape) -> Compiled:
    """Compile the kernel. A call runs the groups from `first_group` up to `end_group`, each of `lanes` words."""
    writer = _Writer(shape)
    writer.write()
    return writer.code.compiled()


def _parts(table: Floats, layout: tuple[tuple[str, int], ...]) -> dict[str, Floats]:
    """Split a flat table of weights into its named parts."""
    starts = accumulate((size for _, size in layout), initial=0)
    return {name: table.at(start) for (name, _), start in zip(layout, starts)}


class _Writer:
    """Emits the kernel's code. Intermediate activations pass through two scratch buffers, `buffer_a` and `buffer_b`."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.code = code = Code(shape.lanes, FLOATS, INTS, NUMBERS)
        self.outer = _parts(code.floats["outer"], shape.outer)
        self.buffer_a = code.floats["work"].vectors()  # `vectors` views `Floats` as `Vectors`
        self.buffer_b = self.buffer_a.at(shape.buffer_size)

    def write(self) -> None:
        """Emit the whole function: for each group of words, a loop over the steps."""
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

    def residual(self, offset: Index) -> Vectors:
        """Return the residual vector of the position that is `offset` after the step's first."""
        return self.code.floats["stream"].vectors().at(offset * (2 * self.shape.width))

    def norm(self, name: str, weights: dict[str, Floats], x: Vectors, y: Vectors, applies: bool = True) -> None:
        """Emit y = the named norm of x, or y = x if it is absent or `applies` is false."""
        kind = dict(self.shape.norms)[name] if applies else None
        if kind is not None or y is not x:
            normalise(self.code, kind, x, y, self.shape.width, weights[name])

    def multiply(self, weights: Floats, x: Vectors, y: Vectors, inputs: int, outputs: int, adds: bool = False) -> None:
        """Emit y = the affine map `weights` of x, or add that to y if `adds` is true."""
        multiply(self.code, x, y, (inputs, outputs), weights, self.shape.tile, adds)

    def embed(self, position: Index, row: Index, x: Vectors) -> None:
        """Emit x = the embedding at a position, for the group of words that starts at `row`."""
        code, width, lanes = self.code, self.shape.width, self.shape.lanes
        common, position_embedding = code.ints["common"][position], code.floats["positions"].at(position * width)
        with code.when_negative(common):  # `WORD_TOKEN`: each lane has its own token
            with code.loop(0, lanes) as lane, code.loop(0, width) as i:  # sets x[i] in this lane only
                token = code.ints["given"][position * code.numbers["rows"] + row + lane]
                x.floats.copy(i * lanes + lane, code.floats["embeddings"], token * width + i)
            with code.loop(0, width) as i:
                x[i] += position_embedding[i]
        with code.when_negative(common.if_negative(0, -1)), code.loop(0, width) as i:  # else: one token for all lanes
            x[i] = code.floats["embeddings"][common * width + i] + position_embedding[i]
        self.norm("embedding_norm", self.outer, x, x)

    def block(self, block: Index, step: dict[str, Index]) -> None:
        """Emit one block for a step's positions. The last block computes outputs only where logits are read."""
        code, shape, numbers = self.code, self.shape, self.code.numbers
        weights = _parts(code.floats["inner"].at(block * sum(size for _, size in shape.inner)), shape.inner)
        cache = code.floats["cache"].vectors().at(block * numbers["position_count"] * shape.cached)
        with code.loop(step["first"], step["end"]) as position:
            x = self.residual(position - step["first"])
            normed, entry = x.at(shape.width), cache.at(position * shape.cached)
            self.norm("norm1", weights, x, normed, not shape.is_post_norm)
            self.multiply(weights["keys_and_values"], normed, entry, shape.width, shape.cached)
            self.rotate(entry, shape.kv_heads, position)

        before_last = block + 1 - numbers["block_count"]  # negative except in the last block
        first = before_last.if_negative(step["first"], step["read_first"])
        with code.loop(first, before_last.if_negative(step["end"], step["read_end"])) as position:
            x = self.residual(position - step["first"])
            self.multiply(weights["queries"], x.at(shape.width), self.buffer_a, shape.width, shape.heads * shape.d_head)
            self.rotate(self.buffer_a, shape.heads, position)
            earliest = position + 1 - code.ints["windows"][block]
            span = earliest.if_negative(0, earliest), position + 1 if shape.is_causal else step["end"]
            with code.loop(0, shape.heads) as head:
                self.attend(head, position, span, cache, weights["slopes"])
            self.finish(x, weights)

    def rotate(self, x: Vectors, heads: int, position: Index) -> None:
        """Emit the rotary embedding of the queries or keys in x, if the model has one."""
        shape = self.shape
        if shape.rotated_pairs:
            rotations = self.code.floats["turns"].at(position * (2 * shape.rotated_pairs))
            rotate(self.code, x, heads, shape.d_head, shape.rotated_pairs, shape.rotates_adjacent, rotations)

    def attend(self, head: Index, position: Index, span: tuple[Index, Index], cache: Vectors, slopes: Floats) -> None:
        """Emit one head's attention over the positions in `span`.

        Its query, already scaled, is in `buffer_a`. The weighted mean of the values goes to `buffer_b`.
        """
        code, shape, scores = self.code, self.shape, self.code.floats["scores"].vectors()
        kv_head = head // (shape.heads // shape.kv_heads)
        query, output = self.buffer_a.at(head * shape.d_head), self.buffer_b.at(head * shape.d_value)
        keys, values = cache.at(kv_head * shape.d_head), cache.at(kv_head * shape.d_value + shape.keys)
        top, denominator = code.variable(float("-inf")), code.variable(0)
        with code.loop(*span) as j:
            score = total(code, shape.d_head, lambda i: query[i] * keys[j * shape.cached + i])
            if shape.has_slopes:
                score -= slopes[head] * abs((position - j).as_vector())
            scores[j] = score
            top.value = top.value.at_least(score)
        with code.loop(*span) as j:
            scores[j] = weight = exp(scores[j] - top.value)
            denominator.value += weight
        scale = 1 / denominator.value

        def average(first: Index, size: int) -> None:
            """Emit `size` coordinates of the weighted mean, from `first` on. `tiled` calls it to cover them all."""
            sums = [code.variable(0) for _ in range(size)]
            with code.loop(*span) as j:
                for offset, running in enumerate(sums):
                    running.value += scores[j] * values[j * shape.cached + first + offset]
            for offset, running in enumerate(sums):
                output[first + offset] = running.value * scale

        tiled(code, shape.d_value, shape.tile, average)

    def finish(self, x: Vectors, weights: dict[str, Floats]) -> None:
        """Emit the rest of a block: project the heads' outputs from `buffer_b` into x, and then add the MLP's."""
        shape = self.shape
        normed = x.at(shape.width)
        if shape.is_parallel:
            self.norm("norm2", weights, x, normed)
        self.multiply(weights["out"], self.buffer_b, x, shape.heads * shape.d_value, shape.width, adds=True)
        self.norm("norm1", weights, x, x, shape.is_post_norm)
        if not shape.is_parallel:
            self.norm("norm2", weights, x, normed, not shape.is_post_norm)
        self.multiply(weights["gate" if shape.is_gated else "up"], normed, self.buffer_a, shape.width, shape.d_mlp)
        if shape.is_gated:
            self.multiply(weights["up"], normed, self.buffer_b, shape.width, shape.d_mlp)
        activate(self.code, shape.activation, self.buffer_a, shape.d_mlp, self.buffer_b if shape.is_gated else None)
        self.multiply(weights["down"], self.buffer_a, x, shape.d_mlp, shape.width, adds=True)
        self.norm("norm2", weights, x, x, shape.is_post_norm)

    def read_out(self, step: dict[str, Index], row: Index) -> None:
        """Emit the final norm, the mean over the positions that are read (usually one), and the unembedding."""
        code, shape, mean = self.code, self.shape, self.buffer_a
        share = 1 / (step["read_end"] - step["read_first"]).as_vector()
        with code.loop(0, shape.width) as i:
            mean[i] = code.vector(0)
        with code.loop(step["read_first"], step["read_end"]) as position:
            self.norm("norm", self.outer, self.residual(position - step["first"]), self.buffer_b)
            with code.loop(0, shape.width) as i:
                mean[i] += self.buffer_b[i] * share
        last, size = mean, shape.width
        if shape.head_activation is not None:
            last, size = self.buffer_b, shape.d_hidden
            self.multiply(self.outer["head"], mean, last, shape.width, size)
            activate(code, shape.head_activation, last, size)
        # The argument of `vectors` is the stride between elements.
        logits = code.floats["logits"].at(row).vectors(code.numbers["rows"]).at(step["answer"] * shape.outputs)
        self.multiply(self.outer["output"], last, logits, size, shape.outputs)
