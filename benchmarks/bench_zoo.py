"""Every zoo entry and 20 random DFAs, compiled and verified at a length that makes the answer unique."""

from harness import header, isolated, row, timed, warm_up

import cachestate as cs
from cachestate.automata.zoo import FAMILIES
from cachestate.compiler.plan import plan_automaton

RANDOM = [f"random:{5 + 45 * seed // 19}:{2 + seed % 2}:{seed}" for seed in range(20)]


def telling_length(machine: cs.Automaton) -> int:
    """Long enough to reach every state, take each of its moves, and tell the target from all other states."""
    classes, rounds = list(machine.labels), 0
    while len(set(classes)) < machine.states:
        rows = [(classes[state], *(classes[target] for target in moves)) for state, moves in enumerate(machine.delta)]
        classes, rounds = [rows.index(signature) for signature in rows], rounds + 1
    return max(map(len, machine.access_words().values())) + 1 + rounds


def measure(name: str) -> list:
    warm_up()
    machine = cs.load_automaton(f"zoo:{name}")
    plan = plan_automaton(machine, length := max(telling_length(machine), 16), "auto")
    found, seconds = timed(lambda: cs.verify(machine, max_length=length))
    verdict = "isomorphic" if found.ok and found.source.isomorphic and found.result.unique else "FAILED"
    return [
        name,
        machine.states,
        plan.strategy,
        len(plan.layout.stages),
        f"{plan.layout.size:,}",
        length,
        verdict,
        seconds,
    ]


def main() -> None:
    header("Entry", "States", "Strategy", "Blocks", "Weights", "N", "Result", "Seconds", "Peak MB")
    for name in [*FAMILIES, *RANDOM]:
        cells, peak = isolated(measure, name)
        row(*cells, peak)
