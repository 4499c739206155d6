"""The image of an automaton under a substitution of token strings for its symbols, by the subset construction.

The automaton is a Moore machine, whose output for a word is called its label. The image reads tokens. After the
tokens of a word, it outputs the token that stands for that word's label. So a model that reads each symbol as several
tokens agrees with the automaton if it agrees with the image. A token string that spells no whole word has no label in
the image, which means that any answer is right there.

With *feedback*, the model's answer after each symbol is appended to its input before the next symbol. The image expects
the automaton's answers at those positions (teacher forcing). That is sound by induction on the length, since a model
that is right on all shorter words has given exactly those answers.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from cachestate.automata.machine import Automaton
from cachestate.automata.moore import Moore, Word
from cachestate.util.errors import Error

MAX_IMAGE_STATES = 20_000  # a proof about a larger automaton would not finish


class _Parse(NamedTuple):
    """A state of the image before the subset construction: one way to parse the tokens so far as symbols."""

    state: int  # of the original automaton, after the symbol that is being read
    symbols: int  # the number of symbols that have been begun, capped at 1 if no limit on the length is enforced
    unread: Word  # the rest of that symbol's tokens


@dataclass(frozen=True)
class Substitution:
    """How words and labels are written in tokens.

    Attributes:
        spellings: The tokens of each symbol, at least one. With feedback, they include the fixed tokens that ask
            the model for its answer after each symbol.
        answers: The token that stands for each label.
        feedback: Whether each answer is written into the input.
    """

    spellings: Mapping[str, Word]
    answers: Mapping[str, str]
    feedback: bool

    @cached_property
    def tokens(self) -> Word:
        """The alphabet of the image: the tokens of the symbols and, with feedback, those of the answers."""
        return tuple(dict.fromkeys(chain(*self.spellings.values(), self.answers.values() if self.feedback else ())))

    def token_counts(self, length: int) -> range:
        """Return the range from the fewest to the most tokens in a word of that length, with any fed-back answers."""
        sizes, written = [*map(len, self.spellings.values())], max(length - 1, 0) * self.feedback
        return range(length * min(sizes) + written, length * max(sizes) + written + 1)

    def image(self, automaton: Moore, max_length: int) -> Automaton:
        """Return the minimal automaton that labels the tokens of each word of up to `max_length` symbols.

        If symbols differ in their numbers of tokens, a longer word may have no more tokens than one of those. The image
        then counts symbols, and leaves the longer word without a label, so that the model is not tested on it.

        Raises:
            Error: If two words have the same tokens and different labels, or the image is too large.
        """
        limit = max_length if len(self.token_counts(1)) > 1 else None

        def step(parses: frozenset[_Parse], token: str) -> frozenset[_Parse]:
            return frozenset(after for parse in parses for after, _ in self._moves(automaton, parse, token, limit))

        def label(parses: frozenset[_Parse]) -> str | None:
            # The parses that end at the end of a symbol. With feedback, the empty word has no label.
            ends = (parse for parse in parses if not parse.unread and (parse.symbols or not self.feedback))
            if len(labels := {automaton.labels[parse.state] for parse in ends} - {None}) > 1:
                raise Error("two words with different labels have the same tokens")
            # A label without an answer token gets a name that no token has, so that any model counts as wrong there.
            return next((self.answers.get(str(name), f"\0{name}") for name in labels), None)

        start = frozenset([_Parse(automaton.start, 0, ())])
        return Automaton.from_function(
            alphabet=self.tokens, start=start, step=step, label=label, max_states=MAX_IMAGE_STATES
        ).minimal()

    def preimage(self, automaton: Moore, tokens: Sequence[str]) -> Word | None:
        """Return a shortest word that has those tokens and a label, or None if there is none."""
        words: dict[_Parse, Word] = {_Parse(automaton.start, 0, ()): ()}
        for token in tokens:
            by_length = sorted(words.items(), key=lambda item: -len(item[1]))  # the last word for a parse is kept below
            moves = ((move, word) for parse, word in by_length for move in self._moves(automaton, parse, token, None))
            words = {after: word + begun for (after, begun), word in moves}
        whole = (
            word for parse, word in words.items() if not parse.unread and automaton.labels[parse.state] is not None
        )
        return min(whole, key=len, default=None)

    def _moves(self, automaton: Moore, parse: _Parse, token: str, limit: int | None) -> Iterator[tuple[_Parse, Word]]:
        """Yield each parse that extends `parse` by a token, with the symbol that the token begins, if any, as a word.

        No more than `limit` symbols are begun. With feedback, a symbol's tokens start with the previous answer.
        """
        if parse.unread:
            if parse.unread[0] == token:
                yield _Parse(parse.state, parse.symbols, parse.unread[1:]), ()
        elif parse.symbols != limit:
            count = 1 if limit is None else parse.symbols + 1
            for written in self._fed_back(automaton.labels[parse.state]) if parse.symbols else [()]:
                for symbol, target in zip(automaton.alphabet, automaton.delta[parse.state]):
                    if (tokens := written + self.spellings[symbol])[0] == token:
                        yield _Parse(target, count, tokens[1:]), (symbol,)

    def _fed_back(self, label: str | None) -> list[Word]:
        """Return the token strings that may be fed back after a word with that label.

        If the label is None or has no answer token, any answer may be fed back. Without feedback, the string is empty.
        """
        if not self.feedback:
            return [()]
        tokens = [self.answers[label]] if label is not None and label in self.answers else self.answers.values()
        return [(token,) for token in tokens]
