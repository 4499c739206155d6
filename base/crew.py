"""Who does the parts of a job: this process, or the workers of a cluster."""

from collections.abc import Callable, Generator, Iterable
from typing import Protocol, TypeVar

from cachestate.base.budget import Budget

Part = TypeVar("Part")
Answer = TypeVar("Answer")


class Crew(Protocol):
    @property
    def hands(self) -> int:
        """How many parts it does at once."""

    @property
    def pace(self) -> float:
        """How many times the work of a budget it gets through in the same time."""

    @property
    def part_work(self) -> float:
        """A part should take at least this, to repay handing it out."""

    def answers(
        self, job: Callable[[Part], Answer], parts: Iterable[Part], budget: Budget
    ) -> Generator[Answer, None, None]:
        """In the order of the parts, which are taken only a little ahead. Raises `Late` if the budget's time ends."""


class Alone:
    hands = 1
    pace = 1.0
    part_work = 0.0

    def answers(
        self, job: Callable[[Part], Answer], parts: Iterable[Part], budget: Budget
    ) -> Generator[Answer, None, None]:
        for part in parts:
            budget.keep_time()
            yield job(part)
