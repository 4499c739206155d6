"""The image of an automaton under a substitution of token strings for its symbols, by the subset construction.

A model that reads each symbol as several tokens is right on a word just if it is right on that word's tokens. So a
proof about the image, whose symbols are tokens, is a proof about the original. A token string that spells no whole word
has no label in the image.

With *feedback*, the answer after each symbol is written into the input before the next symbol. The image holds the
automaton's own answers there (teacher forcing). A model that is right on all shorter words has written just those.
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


class _Place(NamedTuple):
    """A state of the nondeterministic image: one way to have read the tokens so far."""

    state: int  # of the original automaton, after the symbol that is being read
    symbols: int  # how many have been begun; if they need no counting, at most 1
    unread: Word  # the rest of that symbol's tokens


@dataclass(frozen=True)
class Substitution:
    """How words and labels are written in tokens.

    Attributes:
        spellings: The tokens of each symbol, at least one. With feedback, they end with the question.
        answers: The token that stands for each label.
        feedback: Whether each answer is written into the input.
    """

    spellings: Mapping[str, Word]
    answers: Mapping[str, str]
    feedback: bool

    @cached_property
    def tokens(self) -> Word:
        """The alphabet of the image."""
        return tuple(dict.fromkeys(chain(*self.spellings.values(), self.answers.values() if self.feedback else ())))

    def token_counts(self, length: int) -> range:
        """Return the numbers of tokens from the fewest to the most that a word of that length has."""
        sizes, written = [*map(len, self.spellings.values())], max(length - 1, 0) * self.feedback
        return range(length * min(sizes) + written, length * max(sizes) + written + 1)

    def image(self, automaton: Moore, max_length: int) -> Automaton:
        """Return the minimal automaton that labels the tokens of each word of up to `max_length` symbols.

        Within that many tokens it labels nothing else, since a longer word of short symbols is outside the claim.

        Raises:
            Error: If two words have the same tokens and different labels, or the image is too large.
        """
        limit = max_length if len(self.token_counts(1)) > 1 else None

        def step(places: frozenset[_Place], token: str) -> frozenset[_Place]:
            return frozenset(after for place in places for after, _ in self._moves(automaton, place, token, limit))

        def label(places: frozenset[_Place]) -> str | None:
            ends = (place for place in places if not place.unread and (place.symbols or not self.feedback))
            if len(labels := {automaton.labels[place.state] for place in ends} - {None}) > 1:
                raise Error("two words with different labels have the same tokens")
            # A label that no answer stands for gets a name that no token has, so the model is wrong there.
            return next((self.answers.get(str(name), f"\0{name}") for name in labels), None)

        start = frozenset([_Place(automaton.start, 0, ())])
        return Automaton.from_function(
            alphabet=self.tokens, start=start, step=step, label=label, max_states=MAX_IMAGE_STATES
        ).minimal()

    def preimage(self, automaton: Moore, tokens: Sequence[str]) -> Word | None:
        """Return a shortest word that has those tokens and a label, or None if there is none."""
        words: dict[_Place, Word] = {_Place(automaton.start, 0, ()): ()}
        for token in tokens:
            by_length = sorted(words.items(), key=lambda item: -len(item[1]))  # so the shortest is the one that is kept
            moves = ((move, word) for place, word in by_length for move in self._moves(automaton, place, token, None))
            words = {after: word + begun for (after, begun), word in moves}
        whole = (
            word for place, word in words.items() if not place.unread and automaton.labels[place.state] is not None
        )
        return min(whole, key=len, default=None)

    def _moves(self, automaton: Moore, place: _Place, token: str, limit: int | None) -> Iterator[tuple[_Place, Word]]:
        """Yield each place that follows on a token, with the symbol that the token begins, or the empty word."""
        if place.unread:
            if place.unread[0] == token:
                yield _Place(place.state, place.symbols, place.unread[1:]), ()
        elif place.symbols != limit:
            count = 1 if limit is None else place.symbols + 1
            for written in self._written(automaton.labels[place.state]) if place.symbols else [()]:
                for symbol, target in zip(automaton.alphabet, automaton.delta[place.state]):
                    if (tokens := written + self.spellings[symbol])[0] == token:
                        yield _Place(target, count, tokens[1:]), (symbol,)

    def _written(self, label: str | None) -> list[Word]:
        """Return what may be written after a word with that label. If it has none, the model may answer anything."""
        if not self.feedback:
            return [()]
        tokens = [self.answers[label]] if label is not None and label in self.answers else self.answers.values()
        return [(token,) for token in tokens]
