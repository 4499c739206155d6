"""Writes words in a model's tokens, where a symbol is a piece of text or a list of tokens.

A *task file* is the user's TOML file that gives the *parts* of the input, each as text or as a list of token names. The
input for a word is a fixed prompt, the word's symbols, a fixed question, and a fixed *suffix* that opens the model's
reply. The model then gives one of the file's `outputs` as its *answer*. A word is a tuple of symbol indices, and a list
of answers is a tuple of output indices.

Adjacent text is always tokenised as a whole, so a tokenizer may merge characters across two symbols. With `feedback`,
the question, the suffix and the model's answer are also written after every symbol but the last. With `chat`, the
tokenizer's chat template is applied, and each suffix with its answer is one message of the assistant.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby, product

from cachestate.models.checkpoints.tokenizer import Tokenizer
from cachestate.models.tokens import token_ids
from cachestate.tasks.encoding import Symbols, Tokens
from cachestate.tasks.task_file import Part, TaskFile
from cachestate.util.errors import Error, warn

Piece = str | Tokens  # text, or token ids

# Pairs of symbols are tokenised to see how many tokens a symbol adds. If there are more pairs than this, each symbol is
# paired only with itself.
MAX_PAIRS = 4096
MAX_CONTEXTS = 8  # an answer is tokenised after at most this many one-symbol words, to see whether it merges with them
QUOTED_CHARACTERS = 12  # how much of the end of an input a warning quotes


@dataclass(frozen=True, eq=False)
class TextEncoding:
    """Writes words in tokens as a task file says.

    Attributes:
        file: The task file.
        vocab: The model's token names.
        tokenizer: The model's tokenizer, if it has one.
        classes: The names of the model's outputs, or None if it predicts the next token.
        closing: The tokens that a classifier's tokenizer puts after a text.
        answers: [output] The token ids of each answer. For a classifier, each has just the index of its class.
    """

    file: TaskFile
    vocab: Sequence[str]
    tokenizer: Tokenizer | None
    classes: Sequence[str] | None = None
    closing: Tokens = ()
    answers: tuple[Tokens, ...] = ()

    @staticmethod
    def of(
        file: TaskFile,
        vocab: Sequence[str],
        tokenizer: Tokenizer | None,
        classes: Sequence[str] | None,
        closing: Tokens,
    ) -> TextEncoding:
        """Return the encoding for a model.

        Raises:
            Error: If the model lacks a tokenizer, a chat template, a token or a class, or two answers are the same.
        """
        require_tokenizer(file, tokenizer, has_text_answers=classes is None and str in map(type, file.outputs.values()))
        encoding = TextEncoding(file, vocab, tokenizer, classes, closing)
        encoding._check_known_tokens()
        answers = encoding._answer_tokens() if classes is None else _class_ids(file, classes)
        _check_distinct(dict(zip(file.outputs, answers)))
        return replace(encoding, answers=answers)

    @property
    def has_empty_word(self) -> bool:
        """Whether the model answers for the empty word. With feedback, it answers only after a symbol."""
        return not self.file.feedback and bool(self.sequences([()])[0])

    def sequences(self, words: Sequence[Symbols], written: Sequence[Symbols] | None = None) -> list[Tokens]:
        """Return the token ids of the model's input for each word.

        With feedback, `written` must give for each word the model's answer after each of its symbols but the last.
        """
        inputs = [self._pieces(word, answers) for word, answers in zip(words, written or [()] * len(words))]
        texts = [piece for pieces in inputs for piece in pieces if isinstance(piece, str)]
        encoded = iter(self.tokenizer.encode_plain(texts) if self.tokenizer and texts else ())
        before, after = self._added_tokens
        return [
            (*before, *chain(*(next(encoded) if isinstance(piece, str) else piece for piece in pieces)), *after)
            for pieces in inputs
        ]

    def text_of(self, word: Symbols, written: Symbols = ()) -> str:
        """Return the input for a word as text to paste into the tokenizer, or as token names if it has no text."""
        pieces = self._pieces(word, written)
        if not self.file.has_text:
            return " ".join(self.vocab[token] for piece in pieces for token in piece if isinstance(token, int))
        assert self.tokenizer is not None
        return "".join(piece if isinstance(piece, str) else self.tokenizer.decode(piece) for piece in pieces)

    def ids_of(self, part: Part) -> Tokens:
        """Return the token ids of a part that is a list of names."""
        piece = self._piece_of[part]
        assert not isinstance(piece, str)
        return piece

    # Numbers of tokens. They are measured on words of up to two symbols, since a tokenizer merges only nearby text.

    def token_count(self, length: int) -> int:
        """Return the most tokens in the input for a word of that length.

        That includes all but the last token of the longest answer, since those must be run to score that answer.
        """
        return self._fixed_tokens + length * max(self._token_increments)

    def prefix_token_count(self, length: int) -> int:
        """Estimate how many tokens of the input for a word of that length also begin that of a longer word."""
        return self.token_count(length) - self._closing_tokens

    def longest_word(self, positions: int) -> int:
        """Return the greatest length at which `token_count` is at most `positions`; negative if there is none."""
        return (positions - self._fixed_tokens) // max(self._token_increments)

    @property
    def tokens_per_symbol(self) -> float:
        """The mean number of tokens that a symbol adds to the input."""
        return sum(self._token_increments) / len(self._token_increments)

    @cached_property
    def _token_increments(self) -> list[int]:
        """How many tokens the second symbol of a pair adds to the input, for each pair that is tried; at least 1.

        With feedback, the longest answer is written between the two symbols, and is counted too.
        """
        symbols = range(len(self.file.symbols))
        pairs = [*(product(symbols, repeat=2) if len(symbols) ** 2 <= MAX_PAIRS else zip(symbols, symbols))]
        longest = max(range(len(self.answers)), key=lambda output: len(self.answers[output]))
        singles, doubles = self._single_symbols, self.sequences(pairs, [(longest,)] * len(pairs))
        steps = [len(tokens) - len(singles[first]) for (first, _), tokens in zip(pairs, doubles)]
        # Pairs may all merge into few tokens while longer words do not, so then each symbol is also counted by itself.
        if self.file.has_text and max(steps) < 2:
            steps += [len(tokens) for tokens in self._plain([*self.file.symbols.values()])]
        return [max(step, 1) for step in steps]

    @cached_property
    def _single_symbols(self) -> list[Tokens]:
        """[symbol] The input for the word that has just that symbol."""
        return self.sequences([(symbol,) for symbol in range(len(self.file.symbols))])

    @cached_property
    def _fixed_tokens(self) -> int:
        """The constant term of `token_count`, which covers the prompt, the question, the suffix and an answer."""
        empty = len(self.sequences([()])[0]) if self.has_empty_word else 0
        fixed = max(empty, max(map(len, self._single_symbols)) - max(self._token_increments))
        return fixed + max(map(len, self.answers)) - 1

    @cached_property
    def _closing_tokens(self) -> int:
        """The number of tokens that are run for a word, and are of no use to a longer word that begins with it.

        These are the end of its input, such as the question, and one token for each nonempty proper prefix of an
        answer.
        """
        short, (long,) = self._single_symbols[0], self.sequences([(0, 0)], [(0,)])
        shared = next((index for index, (one, other) in enumerate(zip(short, long)) if one != other), len(short))
        return len(short) - shared + len({answer[:end] for answer in self.answers for end in range(1, len(answer))})

    # Assembling the input.

    @cached_property
    def _piece_of(self) -> dict[Part, Piece]:
        """Each part of the input, with token names replaced by ids."""
        lists = [part for part in self.file.input_parts if not isinstance(part, str)]
        ids = iter(token_ids(self.vocab, chain(*lists), "the task"))
        return {
            part: part if isinstance(part, str) else tuple(next(ids) for _ in part) for part in self.file.input_parts
        }

    @cached_property
    def _spellings(self) -> tuple[list[Part], list[Part]]:
        """The parts of the symbols, and those of the answers, each by index."""
        return [*self.file.symbols.values()], [*self.file.outputs.values()]

    @cached_property
    def _added_tokens(self) -> tuple[Tokens, Tokens]:
        """The tokens that the tokenizer puts before and after a whole text. A chat template writes its own."""
        first = self.file.prompt or self._spellings[0][0]
        if self.tokenizer is None or self.file.chat or not isinstance(first, str):
            return (), ()
        return self.tokenizer.before, self.closing

    def _pieces(self, word: Symbols, written: Symbols) -> list[Piece]:
        """Return the input for a word as alternating text and token ids. `written` is as for `sequences`."""
        file, (symbols, outputs) = self.file, self._spellings
        # A *turn* is a pair: the user's parts (symbols and the question) and the model's (the suffix and an answer).
        # With feedback each symbol has a turn, and otherwise the whole word has one. The last answer is left empty.
        by_turn = [[symbols[symbol]] for symbol in word] if file.feedback and word else [[symbols[s] for s in word]]
        answers: list[Part] = [*(outputs[answer] for answer in written if file.feedback), ()]
        turns = [
            ([*parts, file.question], [file.suffix, answer]) for parts, answer in zip(by_turn, answers, strict=True)
        ]
        turns[0][0].insert(0, file.prompt)
        if file.chat:
            assert self.tokenizer is not None
            *messages, opening = (_text(parts) for turn in turns for parts in turn)
            return [self.tokenizer.chat_text(messages) + opening]
        pieces = (self._piece_of[part] for turn in turns for part in chain(*turn) if part)
        return [
            _text([*group]) if is_text else tuple(token for piece in group for token in piece if isinstance(token, int))
            for is_text, group in groupby(pieces, lambda piece: isinstance(piece, str))
        ]

    # Answers, and checks.

    def _plain(self, parts: Sequence[Part]) -> list[Tokens]:
        """Return the tokens of each part when it is tokenised alone, without added tokens such as <bos>."""
        return [
            tuple(self.tokenizer.encode_plain([part])[0])
            if self.tokenizer and isinstance(part, str)
            else tuple(token_ids(self.vocab, part, "the task"))
            for part in parts
        ]

    def _answer_tokens(self) -> tuple[Tokens, ...]:
        """Return the tokens that each answer adds when it is appended to an input.

        If the tokenizer merges an answer with the end of an input, that gives a warning. If it does so for every input
        that is tried, the answer is tokenised alone.
        """
        symbols = range(min(len(self.file.symbols), MAX_CONTEXTS))
        # The last piece of the input for some words of one symbol, where that piece is text.
        ends = [end for symbol in symbols if isinstance(end := self._pieces((symbol,), ())[-1], str)]

        merged: list[str] = []  # for the warning: each answer that merges, and the text that it merges with

        def tokens_of(answer: Part) -> Tokens:
            found = []
            for end in ends if isinstance(answer, str) else ():
                context, whole = self._plain([end, f"{end}{answer}"])
                if len(whole) > len(context) and whole[: len(context)] == context:
                    found.append(whole[len(context) :])
                else:
                    merged.append(f"{answer!r} after {end[-QUOTED_CHARACTERS:]!r}")
            return found[0] if found else self._plain([answer])[0]

        answers = tuple(map(tokens_of, self.file.outputs.values()))
        has_spaced_answer = any(_text([answer]).startswith(" ") for answer in self.file.outputs.values())
        if ends and ends[0].endswith(" ") and (merged or has_spaced_answer):
            warn("the task's input ends in a space, which belongs to the answer's token; keep it in the answers alone")
        elif merged:
            warn(
                f"the tokenizer merges the answer {merged[0]}, so the model is scored on a split that it is not used "
                "to; begin each answer and each symbol with a space"
            )
        return answers

    def _check_known_tokens(self) -> None:
        """Raise if the tokenizer drops a part, or gives it the unknown token or one that the model lacks."""
        parts = [*self.file.input_parts, *(() if self.classes else self.file.outputs.values())]
        texts = [part for part in dict.fromkeys(parts) if isinstance(part, str) and not part.isspace()]
        for text, tokens in zip(texts, self._plain(texts)):
            assert self.tokenizer is not None
            unknown = self.tokenizer.unknown
            is_unknown = unknown is not None and unknown in tokens and self.vocab[unknown] not in text
            if not tokens or is_unknown or max(tokens) >= len(self.vocab):
                is_written = self.file.feedback and text in self.file.outputs.values()
                reason = ", which feedback = true writes into the input" * is_written
                raise Error(f"the model has no tokens for some of the task's text {text!r:.60}{reason}; reword it")


def require_tokenizer(file: TaskFile, tokenizer: Tokenizer | None, has_text_answers: bool = False) -> None:
    """Raise if the task needs a tokenizer or a chat template that the model lacks."""
    if tokenizer is None and (file.has_text or has_text_answers):
        raise Error(
            "the task has text, and the model has no tokenizer; name one with `tokenizer=`, "
            'or write each part as a list of token names, such as ["a", "b"]'
        )
    if file.chat and not (tokenizer and tokenizer.has_chat_template):
        raise Error("the task has chat = true, and the model's tokenizer has no chat template; set chat = false")


def _text(parts: Sequence[Piece | Part]) -> str:
    return "".join(part for part in parts if isinstance(part, str))


def _class_ids(file: TaskFile, classes: Sequence[str]) -> tuple[Tokens, ...]:
    """Return the one output of a classifier that each answer names."""
    names = [[part] if isinstance(part, str) else part for part in file.outputs.values()]
    if any(len(answer) > 1 for answer in names):
        raise Error("this model's outputs are classes, so each entry of [outputs] must name just one of them")
    return tuple((output,) for output in token_ids(classes, chain(*names), "[outputs]"))


def _check_distinct(answers: dict[str, Tokens]) -> None:
    """Raise if two answers have the same tokens, and warn if one extends another and so can never win."""
    ordered = sorted(answers, key=answers.__getitem__)
    for one, other in zip(ordered, ordered[1:]):
        if answers[one] == answers[other]:
            raise Error(f"the answers {one} and {other} have the same tokens; reword one of them in [outputs]")
        if answers[other][: len(answers[one])] == answers[one]:
            warn(f"the answer {other} begins with {one}, and so is never likelier; end both with a full stop")
