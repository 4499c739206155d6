"""Ways to write an automaton as a RASP program.

A strategy takes the automaton, the output number of each label, and the length. Its program reads symbol
numbers and writes output numbers. It raises `Error` for an automaton outside its class.
"""

from collections.abc import Callable, Mapping

from tracr.rasp import rasp

from cachestate.automata.machine import Automaton
from cachestate.compiler.strategies.count import count
from cachestate.compiler.strategies.scan import scan

Strategy = Callable[[Automaton, Mapping[str, int], int], rasp.SOp]
STRATEGIES: dict[str, Strategy] = {"count": count, "scan": scan}
AUTOMATIC = ("count", "scan")
