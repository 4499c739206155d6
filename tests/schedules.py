"""Schedules that take small models down the paths of large ones, or that keep a test short."""

import signal

from cachestate.util.interrupts import INTERRUPT_REQUESTED
from cachestate.verification.schedule import Schedule

# In float32, and with all but the first few words left to the exhaustive test.
AS_IF_LARGE = Schedule(float32_from=0, short_words=16, deepens_tree=False)
# `explain` without its probes, and on few words.
NO_PROBES = Schedule(
    max_probed_states=0, probe_words=60, formula_pool_words=3000, formula_test_words=250, replaced_prefixes=40
)


class InterruptedAtOnce(Schedule):
    """Presses Ctrl-C once, when the run asks for its budget."""

    def total_seconds(self, certify, specifications=0):
        if not INTERRUPT_REQUESTED.is_set():
            signal.raise_signal(signal.SIGINT)
        return super().total_seconds(certify, specifications)
