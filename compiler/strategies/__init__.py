"""Strategies for writing an automaton as a RASP program, which Tracr then compiles into transformer weights.

The automaton is a Moore machine, whose outputs are called *labels*. A strategy takes the automaton, the index of the
model's logit for each label, and the maximum word length. Its program reads symbol indices, and writes the logit index
of each prefix's label. A strategy raises `Error` for an automaton outside the class that it supports.
"""

from collections.abc import Callable, Mapping

from tracr.rasp import rasp

from cachestate.automata.machine import Automaton
from cachestate.compiler.strategies.count import count
from cachestate.compiler.strategies.layered import layered
from cachestate.compiler.strategies.relay import relay
from cachestate.compiler.strategies.scan import scan, window

Strategy = Callable[[Automaton, Mapping[str, int], int], rasp.SOp]
STRATEGIES: dict[str, Strategy] = {"count": count, "layered": layered, "scan": scan, "relay": relay, "window": window}
# The strategies that are tried when the user names none. "window" is left out, since it never gives the smallest model.
AUTOMATIC = ("count", "layered", "scan", "relay")
# Each strategy in a phrase, for messages to the user. A "block" is a transformer block.
DESCRIPTIONS = {
    "count": "count each symbol, then look the state up",
    "layered": "a cascade product of cyclic counters with resets",
    "scan": "a parallel prefix scan over the transition monoid",
    "relay": "one block for each position",
    "window": "a prefix scan over windows that double in size",
}
CONSTANT_DEPTH = ("count", "layered")  # their number of blocks does not grow with the word length
