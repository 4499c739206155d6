"""Restates a task whose symbols are lists of tokens as a task whose symbols are single tokens.

Only in that form can it be proved from the weights that a model gives words the same labels as an automaton.

A *task* says how words are written in a model's tokens, and how its logits give a label. The original one comes from a
*task file*, in which the user gives each `Part` of the input as text or as a list of tokens. The input is a fixed
prompt, the word's symbols, a fixed question and a fixed suffix. The model then predicts an *answer*, the token that
stands for a label. With *feedback*, the question, the suffix and the model's answer are also written after every symbol
but the last.

A `Substitution` maps each of the original symbols to its tokens, and each label to its answer.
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
    """Return the substitution for a task whose input has only token lists, and whose answers are single tokens."""
    encoding = task.encoding
    assert isinstance(encoding, TextEncoding)
    file = encoding.file

    def names(*parts: Part) -> tuple[str, ...]:
        return tuple(encoding.vocab[token] for part in parts for token in encoding.ids_of(part))

    # With feedback, the question and the suffix follow every symbol, so they count among its tokens.
    closing = (file.question, file.suffix) if file.feedback else ()
    spellings = {symbol: names(part, *closing) for symbol, part in file.symbols.items()}
    output_names = encoding.vocab if encoding.classes is None else encoding.classes  # set for a classifier
    answers = {label: output_names[output] for label, (output,) in zip(file.outputs, encoding.answers)}
    return Substitution(spellings, answers, file.feedback)


def token_task_of(model: Model, task: Task) -> Task | None:
    """Return the task over single tokens, or None unless the task is as `substitution_of` requires.

    Its label is the answer with the greatest logit. Its maximum length is the most tokens that a word of the original
    task takes, apart from the fixed tokens before and after the word.
    """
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
