"""Machines with probabilities from trained language models, beside AALpy's Alergia on words that they draw."""

import numpy as np
from aalpy.learning_algs import run_Alergia
from checkpoints import available, checkpoint
from harness import backend_for, header, isolated, row, timed, warm_up

import cachestate as cs
from cachestate.automata.compare import without_empty_word
from cachestate.automata.words import choose
from cachestate.backends.backend import Backend
from cachestate.backends.generation import generate
from cachestate.backends.mixed_precision import MixedPrecisionBackend
from cachestate.pipeline.checking import check_distribution
from cachestate.util.budget import WORK_PER_SECOND, Budget
from cachestate.util.thread_pools import evaluating
from cachestate.verification.schedule import Schedule
from cachestate.verification.verifier import Settings

MODELS = "examples/ring.pt", "shai/rrxor", "shai/mess3"
WORDS = 20_000, 200_000  # for Alergia
EPSILONS = 0.5, 0.05, 0.005  # of its test; the one whose result is nearest to the model is shown
START = "start"  # the output that Alergia wants in front of every word


def cells(states: int, distance: object, seconds: float) -> list:
    return [states, distance.mean_tv, distance.kl, seconds]


def ours(name: str, fit: str) -> list:
    """With loading the model, and measuring the distance."""
    warm_up()
    path, options = checkpoint(name).path, checkpoint(name).options
    result, seconds = timed(lambda: cs.extract(path, fit=fit, **options))
    dead = fit == "probabilistic" and "dead" in result.automaton.labels
    return cells(result.states - dead, result.distance, seconds)


def as_automaton(chain: object, alphabet: tuple[str, ...]) -> cs.Automaton:
    """A state that has no moves, since no word went on from it, gives even chances and stays."""
    states = [chain.initial_state, *(state for state in chain.states if state is not chain.initial_state)]
    number = {id(state): place for place, state in enumerate(states)}
    delta, probabilities = (
        np.arange(len(states))[:, None].repeat(len(alphabet), 1),
        np.zeros((len(states), len(alphabet))),
    )
    for place, state in enumerate(states):
        for target, chance in state.transitions:
            symbol = alphabet.index(target.output)
            delta[place, symbol], probabilities[place, symbol] = number[id(target)], chance
    probabilities[~probabilities.any(1)] = 1 / len(alphabet)
    labels = list(map(str, range(len(states))))
    return cs.Automaton(alphabet, delta.tolist(), labels, emissions=dict(zip(labels, probabilities.tolist())))


def drawn(backend: Backend, count: int) -> list[list[str]]:
    rng = np.random.default_rng(0)
    words = generate(
        backend, count, backend.task.max_length, lambda _, probabilities: choose(probabilities, rng), Budget()
    )[0]
    return [[START, *backend.task.decode(word)] for word in words]


@evaluating()
def alergia(name: str, count: int) -> list:
    """With drawing the words, and one run of the learner."""
    path, options = checkpoint(name).path, checkpoint(name).options
    backend = backend_for(cs.load_model(path), **options)
    words, drawing = timed(lambda: drawn(backend, count))
    tried = []
    for epsilon in EPSILONS:
        chain, learning = timed(lambda epsilon=epsilon: run_Alergia(words, "mc", epsilon))
        automaton = as_automaton(chain, backend.task.alphabet)
        distance = check_distribution(
            MixedPrecisionBackend(backend, float32_from=Schedule.float32_from),
            automaton if backend.task.has_empty_word else without_empty_word(automaton),
            Schedule(),
            Settings(),
            Budget(10 * WORK_PER_SECOND),
        ).result.distance
        tried.append(cells(automaton.states, distance, drawing + learning))
    return min(tried, key=lambda found: found[1])


def main() -> None:
    header("Model", "Method", "Live states", "Mean total variation", "KL", "Seconds", "Peak MB")
    for name in available(*MODELS):
        for fit in "hidden", "probabilistic":
            found, peak = isolated(ours, name, fit)
            row(name, f"`--fit {fit}`", *found, peak)
        for count in WORDS[: 1 if name == MODELS[0] else None]:  # the ring's longer words would take 6 GB
            found, peak = isolated(alergia, name, count)
            row(name, f"Alergia, {count:,} words", *found, peak)
