"""Building a `Claim`: the result of comparing a model with one machine, and the caveats that are printed with it.

The caveats say which words and outputs were compared (*scored*), and in which arithmetic. The machine is the one that
was learned from the model, or a *specification*, which the user expects. A *task* says how the model is read, and its
*readout* is the rule from logits to a label. A *margin* is the gap in logits between a label and the next best. A
*backend* computes the model's logits.
"""

import torch

from cachestate.automata.machine import Automaton
from cachestate.automata.moore import reachable, symbol_numbers
from cachestate.automata.paths import live_states
from cachestate.backends.backend import Backend
from cachestate.backends.mixed_precision import MixedPrecisionBackend
from cachestate.backends.sequences.backend import SequenceBackend
from cachestate.pipeline.checking import Checked
from cachestate.pipeline.expectations import Expected
from cachestate.pipeline.run import Run
from cachestate.pipeline.statement import Claim
from cachestate.tasks.readout import Legal, Support
from cachestate.tasks.task import Task
from cachestate.tasks.text_encoding import TextEncoding

NAMED_OUTPUTS = 4  # the most unscored outputs that are listed by name


def type_name(dtype: torch.dtype) -> str:
    """Return a dtype's name, such as "float32"."""
    return str(dtype).removeprefix("torch.")


FOR_LONG_WORDS = "This is proved for its weights in exact arithmetic."


def claim_of(run: Run, checked: Checked, expected: Expected | None = None) -> Claim:
    """Return the claim about `expected` or else the learned machine. `checked` is its comparison with the model."""
    # `spec` is the machine whose labels were compared, and is None if probabilities were. `layout` is the architecture
    # that was assumed for weights that came without code, if any.
    result, spec, layout = checked.result, checked.spec, run.backend.own.assumed_layout
    # Every word agrees up to `exact_length`. That was proved from the weights, without running each word, if it comes
    # from bounds on the logits or from the *cascade*, which merges equal key-value caches.
    is_bounded = result.proof is not None and result.proof.method not in ("enumeration", "cascade")
    by_bounds = is_bounded and result.certified_length >= result.exact_length
    by_cascade = run.is_by_cascade(checked)
    # `definitive` runs the model as the user does, and `exact` stands in for it, usually in float64. Their difference
    # is measured only on words of up to `max_length` symbols, so a claim about longer ones is for exact arithmetic.
    is_long = result.all_lengths or (
        result.exact_length > result.max_length and run.backend.definitive is not run.backend.exact
    )
    assumed = "" if layout is None else f"The weights came without their code, and were read as {layout}. "
    # Whether the model and the machine both give the empty word a label.
    has_empty_word = checked.task.has_empty_word and (spec is None or spec.label(spec.start_states(1))[0] is not None)
    # `rules`, if set, name the specification's state after a word. `refuted` is the shortest known counterexample, and
    # its `written` is None if it is too long to write out.
    rules, refuted = None if expected is None else expected.rules, result.refutation
    word = None if refuted is None or refuted.written is None else symbol_numbers(checked.task.alphabet, refuted.word)
    return Claim(
        result=result,
        closing=_unscored(checked.task)
        + assumed
        + (FOR_LONG_WORDS if is_long else _arithmetic(run.backend, by_bounds or by_cascade)),
        as_typed=checked.task.as_typed,  # gives a token as the user would type it
        has_empty_word=has_empty_word,
        tolerance=run.options.tolerance if spec is None else None,
        # The specification may leave words unlabelled. Its `table` is its explicit automaton, if it has one.
        is_partial=expected is not None and spec is not None and (spec.table is None or spec.table.is_partial),
        is_by_cascade=by_cascade,
        is_legal=isinstance(checked.task.readout, Legal),  # the model's top output only has to be a legal move
        input_text=_input_text(run.backend.definitive, word),
        state=None if rules is None or word is None else rules.name_after(word),
        needed_length=0 if expected is None else max(_needed_length(expected), int(not has_empty_word)),
    )


def _input_text(backend: Backend, word: list[int] | None) -> str | None:
    """Return the model's input for a word as text, if there is a word and its symbols stand for text or token lists."""
    if word is None or not isinstance(backend, SequenceBackend) or not isinstance(backend.task.encoding, TextEncoding):
        return None
    return backend.text_of(tuple(word))


def _needed_length(expected: Expected) -> int:
    """Return the least length within which words reach every state of the specification; 0 if it is no automaton."""
    if not isinstance(expected.machine, Automaton):
        return 0
    minimal = expected.machine.minimal()
    is_defined = live_states(minimal, None)  # all but an unlabelled sink, to which unspecified words lead
    return max(length for state, length in reachable(minimal).items() if is_defined[state])


def _unscored(task: Task) -> str:
    """Return the sentence about outputs that were not scored, if there are any."""
    # With `Support`, a label is a set of outputs, from which the `unscored` ones are left out.
    if not isinstance(readout := task.readout, Support) or not readout.unscored:
        return ""
    names = [task.as_typed(name) for name in readout.outputs if name in readout.unscored]
    names = [name if name.isprintable() else repr(name) for name in names]
    listed = ", ".join(names[:NAMED_OUTPUTS]) + ", ..." * (len(names) > NAMED_OUTPUTS)
    return f"Outputs that the specification never names ({listed}) were not scored. "


def _arithmetic(backend: MixedPrecisionBackend, is_proof: bool) -> str:
    """Return the sentence that names the arithmetic in which a result holds.

    `backend.own` is the model's own forward pass, or cachestate's *imitation* of it if the model's code is not
    available. `backend.exact` stands in for it on most words, and is a `ReferenceBackend` if it runs the weights,
    converted to cachestate's format, in float64. `used_threshold` is the margin below which a word was run again by
    `own`, or None if `own` ran every word.
    """
    own, name = backend.own, type_name(backend.own.dtype)
    if backend.kind != "native":  # cachestate only calls the model, and does not run its weights itself
        return f"This holds for its own forward pass in {name}."
    if own.backend is backend.exact:  # the model's own forward pass is the float64 one
        if backend.has_used_float32 and not is_proof:
            return "This holds in float32; words were run again in float64 wherever rounding could change the answer."
        return "This holds for its weights in float64."
    whose = "cachestate's" if own.is_imitation else "its own"
    if is_proof:
        return f"This is proved in float64, with margins wider than the measured rounding of {whose} pass in {name}."
    if backend.used_threshold is None:
        return f"This holds for {whose} forward pass in {name}."
    return (
        f"This holds in {name}: words were run on its converted weights, and again by {whose} forward pass "
        "wherever rounding could change the answer."
    )
