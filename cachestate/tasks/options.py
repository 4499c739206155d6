"""The `Options` of an extraction, and their validation.

Each is both a keyword argument of the Python API and a flag of the command line. A word's *label* is the model's answer
for it, and an *output* is the name of one logit. A *specification* is an automaton that the model is verified against.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from cachestate.tasks.task_file import TaskFile, read_task
from cachestate.util.errors import Error

PROBABILISTIC_FITS = "probabilistic", "hidden"  # the values of `fit` that learn from probabilities instead of labels
CHOICES = {
    "labels": ("argmax", "legal", "support", "distribution"),
    "fit": ("exact", "core", *PROBABILISTIC_FITS),
    "engine": ("auto", "cascade", "tree"),
    "read_at": ("last", "first", "mean"),
    "dtype": ("float64", "float32", "bfloat16", "float16"),
}
ALL = "all"  # the value of `max_length` that sets no limit
SAMPLING_MODES = "uniform", "balanced", "model"
SET_BY_TASK = "alphabet", "prompt", "prompt_text", "suffix", "outputs", "read_at"
RANGES = {  # the lowest and highest value, and whether it must be an integer
    "max_length": (0, math.inf, True),
    "max_states": (1, math.inf, True),
    "seed": (0, 2**63 - 1, True),
    "threshold": (0, 1, False),
    "tolerance": (0, 1, False),
    "seconds": (0, math.inf, False),
    "memory": (1e-6, 1e6, False),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options that all commands which run a model share. They are validated when they are made.

    Attributes:
        max_length: Consider words of up to this many symbols, or of "all" lengths. By default, as many as fit in the
            model's context. If that has no limit, the default is "all" for a model whose weights were converted to
            cachestate's own transformer, and 64 for a black box, which can only be run.
        config: What a bare state dict does not show, such as its number of heads, as a dictionary, JSON text or a
            JSON file.
        vocab: The token names in the order of their ids, for a model that carries none.
        tokenizer: A tokenizer of transformers, or its folder or name, for a model that carries none.
        task: How words are spelt if a symbol is text or several tokens, as a TOML file or a dictionary. Its tables
            `symbols` and `outputs` give the text of each symbol and answer. It may add a `prompt` before the word and a
            `question` and `suffix` after it, and set `chat` (apply the chat template) or `feedback` (write the model's
            answer after each symbol into its input).
        alphabet: The tokens that words are made of. By default, all but special tokens such as "<bos>".
        prompt: The tokens before every word. By default, the start token.
        prompt_text: The prompt as text, for a model with a tokenizer.
        suffix: The tokens after every word, for a classifier that answers at a closing token.
        outputs: The outputs that labels are made from or, for a classifier, new names for all of its outputs.
        read_at: The token whose logits label a word: "last", "first", or the "mean" of all. By default, the model's
            own rule.
        dtype: The arithmetic in which the model is judged: "float64", "float32", "bfloat16" or "float16". By default,
            the model's own.
        labels: What a word's label is: the top output ("argmax", the default), the set of outputs that may come next
            ("support"), or the nearest cluster of output distributions ("distribution"). With "legal", the top output
            must be a move that the specification allows; that is the default for a `World` (rules given as code, such
            as a game's) without labels.
        threshold: A next symbol with a lower probability counts as impossible. Without it, "support" keeps the outputs
            whose logit is above 0.
        accept: With "support", the output whose presence means that a word is accepted. The result is then a DFA.
            With "legal", the output that is right where no move is legal.
        tolerance: How far two distributions may be apart, in total variation, and still count as the same.
        fit: The machine to learn: the automaton that equals the model ("exact"), a small one that the model follows
            apart from occasional errors ("core"), a PDFA ("probabilistic"), or a weighted automaton of least rank
            ("hidden"). The last two are learned from the next-symbol probabilities on words that the model itself
            generates. By default, "exact" with the "cascade" engine, and "core" with the "tree".
        max_states: The most states of a "core" or "probabilistic" automaton.
        engine: How the labels of all words are found: from the weights, by merging equivalent key-value caches
            ("cascade"); by running the words ("tree"); or by the first of these that works on the model ("auto").
        certify: Whether to prove that the model agrees with the automaton, and keep the proof as the result's
            `certificate`.
        seconds: A limit on the time, which also sets the budget of computation. By default there is no time limit, and
            the budget lasts about 30 s on two cores: 90 s with `certify`, and 30 s more for each specification.
        memory: The gigabytes that the algorithms may use, beside the model's weights.
        words: How words are sampled to estimate how often the model agrees with the automaton: "uniform", "balanced" by
            label, from the "model", or from a file's lines. The "probabilistic" and "hidden" fits choose their own
            words, so with them only "uniform" and "model" are accepted, and neither changes which words are drawn.
        seed: The seed for sampling and search.
        device: The torch device for forward passes, such as "cuda".
        scheduler: The address of a Dask scheduler, among whose workers the words to check are divided.
        progress: Whether to show progress bars.
    """

    max_length: int | str | None = None
    config: Any = None
    vocab: Sequence[str] | None = None
    tokenizer: Any = None
    task: Any = None  # a `TaskFile`, once the options have been validated
    alphabet: Sequence[str] | None = None
    prompt: Sequence[str] | None = None
    prompt_text: str | None = None
    suffix: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    read_at: str | None = None
    dtype: str | None = None
    labels: str | None = None
    threshold: float | None = None
    accept: str | None = None
    tolerance: float = 0.1
    fit: str | None = None
    max_states: int = 1000
    engine: str = "auto"
    certify: bool = False
    seconds: float | None = None
    memory: float = 4.0
    words: str = "uniform"
    seed: int = 0
    device: str = "cpu"
    scheduler: str | None = None
    progress: bool = False

    @classmethod
    def of(cls, **given: Any) -> Self:
        """Return the options with these values. An unknown name raises an `Error` that lists the valid ones."""
        names = [field.name for field in fields(cls)]
        if unknown := sorted(set(given) - set(names)):
            raise Error(f"there is no option {unknown[0]}; the options are {', '.join(names)}")
        return cls(**given)

    @property
    def length_limit(self) -> int | None:
        """The number that was given as `max_length`, or None if there is none."""
        return self.max_length if isinstance(self.max_length, int) else None

    @property
    def defaults_to_all_lengths(self) -> bool:
        """Whether `max_length` defaults to "all" for a converted model whose context has no limit."""
        return True

    @property
    def needed_length(self) -> int:
        """The least value that the maximum word length may have, even if its default is lower."""
        return 0

    @property
    def scores_world_model(self) -> bool:
        """Whether the world-model metrics of Vafa et al. (2024) are asked for, which always need probabilities."""
        return False

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices and (value, getattr(Options, name)) != (None, None):
                raise Error(f"`{name}=` must be one of {', '.join(choices)}, not {value!r}")
        for name, (low, high, whole) in RANGES.items():
            if (name, value := getattr(self, name)) == ("max_length", ALL):
                continue
            if (value, getattr(Options, name)) != (None, None) and not (
                isinstance(value, int if whole else int | float) and low <= value <= high
            ):
                span = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
                raise Error(f"`{name}=` must be a {'whole ' * whole}number {span}, not {value!r}")
        if self.accept is not None and self.labels not in ("support", "legal"):
            raise Error('`accept=` needs `labels="support"` or `labels="legal"`')
        if self.fit in PROBABILISTIC_FITS:
            self._check_probabilistic_fit()
        elif self.threshold is not None and self.labels in (None, "argmax", "legal") and not self.scores_world_model:
            raise Error('`threshold=` needs `labels="support"` or `labels="distribution"`, or a probabilistic `fit=`')
        if self.task is not None:
            self._read_task()
        if self.prompt is not None and self.prompt_text is not None:
            raise Error("give `prompt=` or `prompt_text=`, not both")
        if not isinstance(self.words, str | os.PathLike):
            raise Error(f"`words=` must be {', '.join(SAMPLING_MODES)} or a file's name")
        object.__setattr__(self, "words", os.fspath(self.words))
        for name in ("vocab", "alphabet", "prompt", "suffix", "outputs"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, tuple(map(str, getattr(self, name))))

    def _read_task(self) -> None:
        """Replace `task` by its content. Raise if an option is given that the task sets."""
        for name in (name for name in SET_BY_TASK if getattr(self, name) is not None):
            raise Error(f"`task=` says how words are spelt and answers are read, so leave out `{name}=`")
        object.__setattr__(self, "task", self.task if isinstance(self.task, TaskFile) else read_task(self.task))

    def _check_probabilistic_fit(self) -> None:
        """Raise if an option is given that applies only to learning from labels.

        `words="uniform"` is allowed because it is the default, and so cannot be told from no choice.
        """
        inapplicable = {
            f'`labels="{self.labels}"`': self.labels in ("support", "legal"),
            "`certify=True`": self.certify,
            "`engine=`": self.engine != "auto",
            "`scheduler=`": self.scheduler is not None,
            f'`words="{self.words}"`': self.words not in ("uniform", "model"),
        }
        for flag in (flag for flag, is_given in inapplicable.items() if is_given):
            raise Error(
                f'`fit="{self.fit}"` works on the model\'s own words and their probabilities, and takes no {flag}'
            )
