"""Restates a task whose symbols are lists of tokens as one whose symbols are single tokens, which is what proofs need.

A `Substitution` says how the words and labels of the one are written in the tokens of the other.
"""

from cachestate.automata.substitution import Substitution
from cachestate.models.model import Model, config_of
from cachestate.models.tokens import token_ids
from cachestate.tasks.encoding import SymbolEncoding, labels_empty_word
from cachestate.tasks.readout import Argmax
from cachestate.tasks.scope import UpTo
from cachestate.tasks.task import Task
from cachestate.tasks.task_file import Part
from cachestate.tasks.text_encoding import TextEncoding


def substitution_of(task: Task) -> Substitution:
    """Return the substitution for a task file that `allows_proofs`."""
    encoding = task.encoding
    assert isinstance(encoding, TextEncoding)
    file = encoding.file

    def names(*parts: Part) -> tuple[str, ...]:
        return tuple(encoding.vocab[token] for part in parts for token in encoding.ids_of(part))

    closing = (file.question, file.suffix) if file.feedback else ()
    spellings = {symbol: names(part, *closing) for symbol, part in file.symbols.items()}
    output_names = encoding.vocab if encoding.classes is None else encoding.classes
    answers = {label: output_names[output] for label, (output,) in zip(file.outputs, encoding.answers)}
    return Substitution(spellings, answers, file.feedback)


def token_task_of(model: Model, task: Task) -> Task | None:
    """Return the task over single tokens, or None if the task has text, or an answer of several tokens."""
    encoding, config = task.encoding, config_of(model)
    if not isinstance(encoding, TextEncoding) or not encoding.file.allows_proofs:
        return None
    file, substitution = encoding.file, substitution_of(task)
    prompt = encoding.ids_of(file.prompt)
    suffix = () if file.feedback else encoding.ids_of(file.question) + encoding.ids_of(file.suffix)
    symbols = tuple(token_ids(encoding.vocab, substitution.tokens, "the task"))
    output_ids, outputs = zip(*sorted(zip(task.output_ids, substitution.answers.values())))
    return Task(
        alphabet=substitution.tokens,
        encoding=SymbolEncoding(prompt, symbols, suffix, config.read_at, config.pad_token),
        scope=UpTo(substitution.token_counts(task.max_length)[-1]),
        readout=Argmax(outputs),
        outputs=outputs,
        output_ids=output_ids,
        has_empty_word=labels_empty_word(model, prompt, suffix),
    )
