"""A backend, a specification, an encoding and a scope that are written here go through verification unchanged."""

import inspect
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pytest
import torch
from makers import backend_for, untrained

import cachestate as cs
from cachestate.automata.processes.process import Pdfa
from cachestate.automata.spec import Spec
from cachestate.automata.tabulation import AutomatonSpec, unroll
from cachestate.backends.backend import Backend
from cachestate.backends.cost import Cost
from cachestate.backends.sequences.backend import SequenceBackend
from cachestate.backends.sequences.plain import SeparatePasses
from cachestate.backends.suffix_trie import SuffixTrie
from cachestate.tasks.encoding import SymbolEncoding
from cachestate.tasks.readout import Argmax, Support
from cachestate.tasks.scope import UpTo
from cachestate.tasks.task import Task
from cachestate.util.budget import Budget
from cachestate.util.executors import SerialExecutor
from cachestate.verification.schedule import Schedule, Stage
from cachestate.verification.verifier import Settings
from cachestate.verification.verify import verify


class LeakyCounter(Backend):
    """A recurrent model that says whether brackets are closed. It cannot count past `capacity`."""

    cost = Cost.per_token(work=100, floats=4)

    def __init__(self, max_length, capacity):
        outputs, self.capacity = ("closed", "open"), capacity
        self.task = Task(
            alphabet=("(", ")"),
            encoding=SymbolEncoding(prompt=(), symbols=(0, 1)),
            scope=UpTo(max_length),
            readout=Argmax(outputs),
            outputs=outputs,
            output_ids=(0, 1),
        )

    def start(self):
        return np.zeros(1)

    def extend(self, state, symbols):
        for column in symbols.T:
            state = np.minimum(state + 1 - 2 * column, self.capacity)
        return state

    def select(self, state, rows):
        return state[rows]

    def logits(self, state):
        return torch.from_numpy(np.stack([0.5 - state, state - 0.5], 1))


class Brackets(Spec):
    """Brackets of any depth, so there is no table. A word that closes too many is undefined."""

    alphabet = "(", ")"

    def start_states(self, count):
        return np.zeros(count, np.int64)

    def step(self, states, symbols):
        return states + 1 - 2 * symbols

    def label(self, states):
        return ["open" if depth else "closed" for depth in states]

    def allowed(self, states):
        return np.stack([states >= 0, states > 0], 1)


def only(*methods, **changes):
    return Schedule(label_stages=tuple(Stage(method, 0.9) for method in ("observations", *methods)), **changes)


def checked(backend, schedule, spec=None, work=2e10, **settings):
    return verify(backend, spec or Brackets(), backend.task.scope, schedule, Budget(work), Settings(**settings))


def depths(word):
    return np.cumsum([0, *(1 if symbol == "(" else -1 for symbol in word)])


def is_wrong(word, capacity):
    depth = 0
    for symbol in word:
        depth = min(depth + (1 if symbol == "(" else -1), capacity)
    return (depth > 0) != (depths(word)[-1] > 0)


def test_each_takes_under_forty_lines():
    assert all(len(inspect.getsourcelines(own)[0]) < 40 for own in (LeakyCounter, Brackets))


@pytest.mark.parametrize("capacity", [1, 3, 6])
def test_the_exhaustive_test_finds_the_first_wrong_word_and_counts_its_length(capacity):
    result = checked(LeakyCounter(40, capacity), only("exhaustive", max_suffixes=30))
    length = 2 * capacity + 1
    defined = [word for word in product("()", repeat=length) if depths(word).min() >= 0]
    wrong = [word for word in defined if is_wrong(word, capacity)]
    assert (result.exact_length, result.refutation.word) == (length - 1, wrong[0])
    assert result.agreement[0].share == pytest.approx(1 - len(wrong) / len(defined))


def test_a_right_model_is_settled_and_a_small_budget_claims_less():
    assert checked(LeakyCounter(16, 16), Schedule()).status == "agrees"
    budget, backend = Budget(2e8), LeakyCounter(60, 60)
    result = verify(backend, Brackets(), backend.task.scope, only("exhaustive"), budget)
    assert result.status == "unsettled" and 4 < result.exact_length < 30 and -2e7 < budget.work < 2e8


def test_sampling_estimates_the_rate_of_a_random_walk():
    result = checked(LeakyCounter(12, 2), only("sampling"))
    defined = [word for word in product("()", repeat=12) if depths(word).min() >= 0]
    truth = sum(0.5 ** np.count_nonzero(depths(word)[:-1]) for word in defined if not is_wrong(word, 2))
    last = result.agreement[-1]
    assert (last.length, last.samples) == (12, 2000) and last.low < truth < last.high < 1
    assert result.exact_length == 1 and is_wrong(result.refutation.word, 2)


class TwoWorkers(SerialExecutor):
    workers = 2


@pytest.mark.parametrize("executor", [SerialExecutor(), TwoWorkers()])
def test_the_search_finds_a_word_that_sampling_misses(executor):
    backend = LeakyCounter(34, 15)
    assert checked(backend, only("sampling")).refutation is None
    word = checked(backend, only("search"), work=1e11, executor=executor).refutation.word
    assert is_wrong(word, 15) and depths(word).min() >= 0


def test_the_default_schedule_gives_a_shortest_word():
    result = checked(LeakyCounter(30, 7), Schedule())
    assert (result.exact_length, "".join(result.refutation.word)) == (14, "(" * 8 + ")" * 7)


def test_the_new_backend_against_a_table_and_the_new_specification_against_a_transformer():
    table, length = unroll(Brackets(), 12, None, np.inf)
    assert length == 12 and len(checked(LeakyCounter(12, 3), Schedule(), AutomatonSpec(table)).refutation.word) == 7
    model = cs.compile(unroll(Brackets(), 3, "open", np.inf)[0], max_length=10)  # which is lost past depth 3
    result = checked(backend_for(model), Schedule())
    assert (result.exact_length, result.status) == (5, "differs") and result.refutation.word[:3] == ("(",) * 3


def test_a_specification_of_which_symbols_may_come_next():
    class Allowing(LeakyCounter):
        def logits(self, state):
            return torch.from_numpy(np.stack([np.ones_like(state), state - 0.5], 1))

    class Allowed(Brackets):
        def label(self, states):
            return ["(,)" if depth else "(" for depth in states]

    backend = Allowing(20, 4)
    backend = backend.with_task(replace(backend.task, outputs=("(", ")"), readout=Support(("(", ")"), None)))
    for methods in ["exhaustive"], ["search"]:
        assert "".join(checked(backend, only(*methods), Allowed()).refutation.word) == "((((())))"


def test_a_specification_that_scores_no_word_ends_the_exhaustive_test():
    nothing = AutomatonSpec(cs.Automaton("()", [[0, 0]], [None]))
    assert checked(LeakyCounter(20, 3), Schedule(), nothing).refutation is None


def test_the_same_entry_point_compares_distributions():
    backend = LeakyCounter(8, 1)
    backend = backend.with_task(replace(backend.task, outputs=("(", ")")))
    fair = Pdfa.of(cs.Automaton("()", [[0, 0]], ["fair"], emissions={"fair": [0.5, 0.5]}))
    distance = checked(backend, Schedule(), fair).distance
    assert distance.worst_word == (")",) * 8 and distance.max_tv == pytest.approx(1 / (1 + np.exp(-17)) - 0.5)


def test_a_scope_decides_what_is_settled():
    @dataclass(frozen=True)
    class AllLengths(UpTo):
        def is_covered_by(self, length):
            return False

    backend = LeakyCounter(12, 4)
    assert verify(backend, Brackets(), UpTo(8), Schedule(), Budget(2e10)).status == "agrees"
    result = verify(backend, Brackets(), AllLengths(8), Schedule(), Budget(2e10))
    assert (result.status, result.exact_length) == ("unsettled", 8)


def test_an_encoding_with_two_tokens_for_each_symbol():
    class Doubled:
        tokens_per_symbol = 2

        def token_count(self, length):
            return 1 + 2 * length

        prefix_token_count = token_count

        def sequences(self, words, written=None):
            return [(2, *np.repeat(word, 2).astype(int).tolist()) for word in words]

    def ones_are_a_multiple_of_four(ids, rows, positions):
        remainders = (ids == 1).sum(1)[rows] % 4
        return torch.stack([remainders > 0, remainders == 0], 1).double()

    task = replace(LeakyCounter(9, 1).task, alphabet=("0", "1"), encoding=Doubled(), outputs=("reject", "accept"))
    method = SeparatePasses(ones_are_a_multiple_of_four, cost=Cost.per_token(10, 2))
    task = replace(task, readout=Argmax(task.outputs))
    backend = SequenceBackend(task=task, methods=(method,), dtype=torch.float64, positions=19)
    assert checked(backend, Schedule(), AutomatonSpec(cs.load_automaton("zoo:parity"))).status == "agrees"
    assert checked(backend, Schedule(), AutomatonSpec(cs.load_automaton("regex:0*1*"))).refutation.word == ("1",)


@pytest.mark.parametrize("options", [{}, {"suffix": ["<bos>"]}, {"read_at": "mean"}])
def test_the_reference_backends_shortcuts_equal_the_protocols_defaults(options):
    backend, suffixes = backend_for(untrained(1, 8), **options), SuffixTrie.complete(2, 3)
    words = torch.from_numpy(np.random.default_rng(0).integers(2, size=(5, 3)))
    assert torch.allclose(backend.run_words(words), Backend.run_words(backend, words))
    assert torch.allclose(backend.run_prefixes(words), Backend.run_prefixes(backend, words))
    assert torch.allclose(backend.run_trie(words, suffixes), Backend.run_trie(backend, words, suffixes))
