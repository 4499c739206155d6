"""float32 against the float64 reference: logits, labels, and the lengths that are claimed."""

import random
import threading
from bisect import bisect_right
from collections import deque
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest
import torch
from makers import backend_for, nearly_tied, of_a_later_kind, untrained, varied
from oracles import arrays, plain_labels, random_automaton, words_up_to
from schedules import AS_IF_LARGE

import cachestate as cs
from cachestate.automata.counting import count_by_end_state
from cachestate.automata.paths import live_moves, states_along
from cachestate.backends.construction import callable_backend
from cachestate.backends.cost import GRANULE_WORK
from cachestate.backends.labels import label_prefixes
from cachestate.backends.mixed_precision import Approximation, MixedPrecisionBackend, calibrate
from cachestate.backends.simd import operations, weights
from cachestate.backends.simd.backend import MIN_THREADED_WORK, SimdBackend, suits_simd
from cachestate.backends.suffix_trie import SuffixTrie
from cachestate.models.block import HEAD_ACTIVATIONS, Norm
from cachestate.pipeline.expectations import expected_of
from cachestate.pipeline.run import run_once, run_pipeline
from cachestate.result import result_of
from cachestate.tasks.options import Options
from cachestate.tasks.scope import UpTo
from cachestate.util import vector_code
from cachestate.util.budget import Budget
from cachestate.util.executors import SerialExecutor
from cachestate.util.thread_pools import evaluating
from cachestate.verification.comparators import user_comparator_for
from cachestate.verification.counterexamples import confirm
from cachestate.verification.exhaustive.planner import ExhaustiveTest
from cachestate.verification.exhaustive.prefixes import LivePrefixes
from cachestate.verification.hypothesis import Hypothesis
from cachestate.verification.search import edits
from cachestate.verification.search.evolution import CounterexampleSearch
from cachestate.verification.search.mutation import Mutator
from cachestate.verification.search.repair_operator import repair_for

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(autouse=True)
def without_gradients():
    with evaluating():
        yield


@pytest.fixture
def torch_threads():
    """Gives a function that sets their number for this test. Our own loops take as many."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def fast(backend, kind=MixedPrecisionBackend):
    quick = SimdBackend.of(backend) if suits_simd(backend) else backend.in_float32()
    return kind(backend, float32=calibrate(backend, quick))


def extracted_with(float32, model, expect, **options):
    """As `cs.extract`, with the approximation that `float32` makes of the float64 backend."""
    exact, options = backend_for(model, **options), Options(**options)
    backend = MixedPrecisionBackend(exact, float32=float32(exact))
    return result_of(
        model, run_pipeline(run_once, backend, options, expected_of(expect, exact.task, options), AS_IF_LARGE)
    )


def with_a_fault(change):
    """For `extracted_with`. It changes the logits of tries, which calibration never runs."""

    class Faulty(SimdBackend):
        def run_trie(self, prefixes, suffixes):
            return change(super().run_trie(prefixes, suffixes))

    return lambda exact: calibrate(exact, Faulty(**vars(SimdBackend.of(exact))))


def assert_same_logits(reference, quick, count=70):
    """The default count is more than one SIMD group of words, and no multiple of one."""
    rng, length = np.random.default_rng(0), reference.task.max_length
    words = rng.integers(2, size=(count, length), dtype=np.int32)
    true = torch.stack([reference.word_logits(words[:, :end]) for end in range(length + 1)], 1)
    suffixes = SuffixTrie.along(
        live_moves(cs.Automaton("01", [[1, 0], [2, 0], [2, 2]], ["a", "a", "dead"]), "dead"), 0, 3
    )
    prefixes = torch.from_numpy(words[:, : length - 3]).long().to(reference.device)
    endings = [row[row >= 0] for row in suffixes.words]
    joined = [np.hstack([words[:, : length - 3], np.tile(ending, (count, 1))]) for ending in endings]
    pairs = [
        (quick.prefix_logits(words), true),
        (quick.word_logits(words), true[:, -1]),
        (quick.trie_logits(prefixes, suffixes), torch.stack([reference.word_logits(own) for own in joined], 1)),
    ]
    for found, wanted in pairs:
        assert found.dtype == torch.float32 and found.device == wanted.device
        assert (found - wanted).abs().max() < 5e-5 * (1 + wanted.abs().max())


def architecture(seed):
    if seed % 2:
        return of_a_later_kind(seed), {"suffix": ["<bos>"]} if seed % 5 == 0 else {}
    return varied(seed, 5)


@pytest.mark.parametrize("seed", range(36))
def test_simd_gives_the_references_logits(seed):
    model, options = architecture(seed)
    reference = backend_for(model, **options)
    assert suits_simd(reference)
    assert_same_logits(reference, SimdBackend.of(reference))


@pytest.mark.parametrize("device", DEVICES)
def test_so_does_torch_in_float32(device):
    for seed in range(36):
        model, options = architecture(seed)
        reference = backend_for(model, **options, device=device)
        assert_same_logits(reference, reference.in_float32())


@pytest.mark.parametrize(("floats", "count", "width"), [(4, 32, 10), (8, 16, 10), (16, 32, 128)])
def test_code_for_other_processors_and_on_two_threads(monkeypatch, torch_threads, floats, count, width):
    monkeypatch.setattr(weights, "registers", lambda: vector_code.Registers(floats, count))
    torch_threads(2)
    reference = backend_for(untrained(0, 5, width=width, normalization_type="LNPre"))
    groups = 2 + MIN_THREADED_WORK // (5 * reference.cost.weights)  # enough to be shared between the threads
    assert_same_logits(reference, SimdBackend.of(reference), 64 * groups + 6)


@pytest.mark.parametrize("kind", ["LN", "LNPre", "RMS"])
def test_a_norm_in_steps_is_torchs(kind):
    x, weight, bias = torch.randn(3, 8, generator=torch.Generator().manual_seed(0)).double()
    norm = Norm(kind, *((None, None) if kind == "LNPre" else (weight, bias)), 1e-2)
    assert torch.allclose(norm._in_steps(x), norm(x), atol=1e-12)


def test_padding_after_the_answer_and_the_mean_over_a_suffix():
    model = untrained(3, 8, attention_dir="bidirectional", pad_token=0)
    for options in {}, {"read_at": "mean"}:
        reference = backend_for(model, suffix=["1", "<bos>", "<bos>"], **options)
        assert_same_logits(reference, SimdBackend.of(reference))
    assert not suits_simd(backend_for(untrained(3, attention_dir="bidirectional", pad_token=1)))


@pytest.mark.parametrize("name", operations.ACTIVATIONS)
def test_activations_are_right_to_float32_and_keep_nan(name):
    assert set(operations.ACTIVATIONS) == set(HEAD_ACTIVATIONS)
    given = np.concatenate([np.linspace(-12, 12, 4088), [-1e6, -100, -61, 0, 61, 100, 1e6, np.nan]]).astype(np.float32)
    code, found = vector_code.Code(8, ["x"], [], []), given.copy()
    operations.activate(code, name, code.floats["x"].vectors(), len(given) // 8)
    code.compiled()({"x": found})
    wanted = HEAD_ACTIVATIONS[name](torch.from_numpy(given).double()).numpy()
    np.testing.assert_allclose(found, wanted, rtol=3e-7, atol=6e-7)


@pytest.mark.parametrize("device", DEVICES)
def test_live_prefixes_are_all_the_live_words_once(device):
    for seed in range(20):
        made = random_automaton(random.Random(seed), 5, 3, labels=3)
        automaton = cs.Automaton("abc", [*made.delta[:4], [4] * 3], [*made.labels[:4], "dead"])
        prefixes = LivePrefixes(live_moves(automaton, "dead"), seed % 6, torch.device(device))
        words = prefixes.words(0, len(prefixes)).cpu().numpy()
        live = [word for word in words_up_to("abc", seed % 6, seed % 6) if automaton.label(word) != "dead"]
        assert sorted(tuple("abc"[symbol] for symbol in word) for word in words) == live
        assert states_along(automaton, words)[:, -1].tolist() == np.repeat(range(5), prefixes.counts).tolist()


def first_wrong(backend, automaton):
    """By a plain pass over every word: the first that differs, and how many of its length do."""
    words = np.array(words_up_to([0, 1], backend.task.max_length, backend.task.max_length), np.int32)
    differing = label_prefixes(backend, words).differing(automaton)
    differing[:, 0] = False
    for length in np.flatnonzero(differing.any(0))[:1]:
        wrong = sorted({tuple(word) for word in words[differing[:, length], :length].tolist()})
        return wrong[0], len(wrong)
    return None


def exhaustively_tested(backend, automaton, **settings):
    task = backend.exact.task
    test = ExhaustiveTest(backend, automaton, live_moves(automaton, task.sink), [np.inf], SerialExecutor(), **settings)
    test.advance(task.max_length, 0, Budget(1e15))
    assert test.length == (task.max_length if test.wrong is None else len(test.wrong.first) - 1)
    return test.wrong and (test.wrong.first, test.wrong.counts.sum())


@pytest.mark.parametrize("device", DEVICES)
def test_near_ties_fall_as_in_float64_on_two_hundred_models(device):
    misled = 0
    for seed in range(200):
        model, options, automaton = nearly_tied(seed, 7)
        backend = backend_for(model, **options, device=device)
        quick = SimdBackend.of(backend) if device == "cpu" else backend.in_float32()
        wanted = first_wrong(backend, automaton)
        allowance = 64 * float(
            (backend.word_logits(words := np.eye(7, dtype=int)) - quick.word_logits(words)).abs().max()
        )
        assert (
            exhaustively_tested(MixedPrecisionBackend(backend, float32=Approximation(quick, allowance)), automaton)
            == wanted
        ), seed
        misled += first_wrong(quick, automaton) != wanted
    assert misled > 10  # so the rechecks were needed


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 7, 8])  # 5 and 6 have so many close calls that float32 is not used
def test_a_whole_run_is_the_same_in_float32(seed, device, recwarn):
    model, options, automaton = nearly_tied(seed)
    plain = cs.extract(model, **options, expect=automaton, engine="tree")
    quick = cs.extract(model, **options, expect=automaton, device=device, engine="tree", schedule=AS_IF_LARGE)
    assert plain.report["rechecked_below"] is None and 1e-4 < quick.report["rechecked_below"] < 1e-2
    assert (quick.expect.exact_length, quick.expect.counterexample) == (
        plain.expect.exact_length,
        plain.expect.counterexample,
    )
    assert quick.expect.agreement[:1] == pytest.approx(plain.expect.agreement[:1])
    assert quick.expect.certified_length == plain.expect.certified_length


def test_the_exhaustive_test_stops_at_the_first_wrong_length_and_counts_it():
    model = untrained(4, 40, outputs="uv")
    lead = model.batch_logits(words_up_to("01", 6, 6)).diff()
    shifted = arrays(model)
    shifted["unembed.b_U"][0] += float(lead.max()) + 0.01
    model = cs.Transformer.from_weights(model.config, shifted)
    result = cs.extract(model, expect=cs.Automaton("01", [[0, 0]], ["u"]), schedule=AS_IF_LARGE)
    length = result.expect.exact_length + 1
    wrong = sorted(word for word, label in plain_labels(model, length).items() if label == "v")
    assert 6 < length == result.report["covered_length"] and result.stopped == "difference"
    assert result.expect.counterexample == wrong[0] and set(map(len, wrong)) == {length}
    row = result.expect.agreement[0]
    assert (row.length, row.samples, row.share) == (length, None, pytest.approx(1 - len(wrong) / 2**length))


def test_a_batch_on_each_thread_finds_the_same(torch_threads):
    threads = set()

    class InSmallBatches(MixedPrecisionBackend):
        def trie_cost(self, length, levels):
            return replace(super().trie_cost(length, levels), batch=1)

        def trie_logits(self, prefixes, suffixes, budget=None):
            threads.add(threading.current_thread())
            return super().trie_logits(prefixes, suffixes, budget)

    torch_threads(3)
    for seed in range(6):
        model, options, automaton = nearly_tied(seed, 9)
        backend = backend_for(model, **options)
        found = exhaustively_tested(fast(backend, InSmallBatches), automaton, max_suffixes=6)
        assert found == first_wrong(backend, automaton)
    assert len(threads) > 3 and torch.get_num_threads() == 3


def test_a_wide_model_still_gets_batches_for_every_core():
    """The fewest words that fill a SIMD group, each with all the suffixes that would repay it, would be one batch."""
    automaton = cs.Automaton("01", [[0, 0]], ["u"])
    backend, moves = backend_for(untrained(0, 17, width=256)), live_moves(automaton, None)
    test = ExhaustiveTest(SimdBackend.of(backend), automaton, moves, [np.inf], SerialExecutor())
    plan = test.plan(count_by_end_state(moves, 17), 17, 16)
    assert plan.work / plan.batches < GRANULE_WORK < plan.work


def test_a_proof_by_the_exhaustive_test_passes_the_checker(monkeypatch):
    model, options, automaton = nearly_tied(7)
    untied = arrays(model)
    untied["unembed.b_U"][2] += 1
    model = cs.Transformer.from_weights(model.config, untied)
    assert options
    result = cs.extract(model, **options, expect=automaton, certify=True, schedule=AS_IF_LARGE.without("bounds"))
    monkeypatch.setattr("cachestate.pipeline.certification.SLOW_CHECK", 100)
    with pytest.warns(cs.Notice, match="plain float64 passes"):
        assert result.expect.certified_length == 9 and result.certificate["method"] == "enumeration"
    assert cs.check(model, result.certificate).ok


def test_float32_is_given_up_where_calibration_or_a_recheck_shows_it_far_off():
    model, _, automaton = nearly_tied(2)
    wanted = cs.extract(model, expect=automaton, schedule=AS_IF_LARGE).expect
    cancelling = arrays(model)
    cancelling["blocks.0.attn.b_O"] += 1e7  # which a norm takes out again, with all the digits of float32
    assert (
        cs.extract(cs.Transformer.from_weights(model.config, cancelling), schedule=AS_IF_LARGE).report[
            "rechecked_below"
        ]
        is None
    )

    with pytest.warns(cs.Notice, match="float64 takes its place"):
        result = extracted_with(with_a_fault(lambda logits: logits + 0.01), model, automaton)
    assert result.expect == wanted and result.report["rechecked_below"] is None


def steep_ramp(length):
    """Its label changes on the word of all ones alone, by a ramp that float32 rounds away."""
    weights = {"embed.W_E": np.eye(4)[[0, 3, 0]], "unembed.W_U": np.zeros((4, 2)), "unembed.b_U": np.array([0.5, 0])}
    weights["embed.W_E"][0, [1, 3]] = weights["embed.W_E"][2, 3] = weights["unembed.W_U"][2, 1] = 1
    own = {f"attn.W_{part}": np.zeros((1, 4, 1)) for part in "QKV"} | {"attn.W_O": np.eye(4)[None, 1:2]}
    own["attn.W_Q"][0, 3], own["attn.W_K"][0, 0], own["attn.W_V"][0, 1] = 1, 50, 1  # it reads 1 / (1 + the ones)
    own |= {
        "mlp.W_in": np.zeros((4, 2)),
        "mlp.b_in": 1e10 / (length + 0.5) - np.arange(2),
        "mlp.W_out": np.zeros((2, 4)),
    }
    own["mlp.W_in"][1], own["mlp.W_out"][:, 2] = -1e10, [1, -1]
    weights |= {f"blocks.0.{name}": weight for name, weight in own.items()}
    weights["pos_embed.W_pos"] = np.zeros((length + 1, 4))
    return cs.Transformer.from_weights({"vocab": ["<bos>", "0", "1"], "outputs": ["u", "v"]}, weights)


def test_a_steep_ramp_is_never_run_in_float32(monkeypatch):
    """Not even if calibration sees no error."""
    monkeypatch.setattr("cachestate.backends.mixed_precision.calibrate", lambda exact, quick: Approximation(quick))
    result = cs.extract(steep_ramp(12), expect=cs.Automaton("01", [[0, 0]], ["u"]), engine="tree", schedule=AS_IF_LARGE)
    assert result.expect.counterexample == ("1",) * 12 and result.report["rechecked_below"] is None


@pytest.mark.parametrize("has_needle", [False, True])
def test_a_word_that_the_two_precisions_label_apart_ends_float32(tmp_path, has_needle):
    """Whether float32 calls it wrong, or float64 does."""

    def uncalibrated(exact):
        return Approximation(SimdBackend.of(exact) if suits_simd(exact) else exact.in_float32())

    expect = cs.Automaton("01", [[ones, min(ones + 1, 12)] for ones in range(13)], ["u"] * 12 + ["v"])
    options = {"engine": "tree"}
    if not has_needle:  # float32 agrees with this automaton everywhere, so the word has to come from elsewhere
        (tmp_path / "words.txt").write_text("1" * 12)
        expect, options["words"] = cs.Automaton("01", [[0, 0]], ["u"]), str(tmp_path / "words.txt")
    with pytest.warns(cs.Notice, match="float64 takes its place"):
        verdict = extracted_with(uncalibrated, steep_ramp(12), expect, **options).expect
    assert (verdict.status, verdict.exact_length) == (("agrees", 12) if has_needle else ("differs", 11))


@pytest.mark.parametrize("outputs, symbols, suits", [(256, 256, True), (20_000, 2, False), (1000, 1000, False)])
def test_simd_is_used_only_where_one_group_of_words_fits_a_batch(outputs, symbols, suits):
    model = untrained(0, length=20)
    tables = {"embed.W_E": np.zeros((symbols + 1, 8)), "unembed.W_U": np.zeros((8, outputs))}
    tables["unembed.b_U"] = np.zeros(outputs)
    names = {"vocab": ["<bos>", *map(str, range(symbols))], "outputs": [f"o{number}" for number in range(outputs)]}
    backend = backend_for(cs.Transformer.from_weights(model.config | names, arrays(model) | tables))
    assert suits_simd(backend) == suits
    assert not suits or SimdBackend.of(backend).trie_cost(19, [symbols]).batch


def test_blocks_without_heads():
    model = untrained(0, length=8)
    weights = {name: own[:0] if ".attn." in name and "b_O" not in name else own for name, own in arrays(model).items()}
    model = cs.Transformer.from_weights({key: model.config[key] for key in ("vocab", "outputs")}, weights)
    result = cs.extract(model, engine="tree", schedule=AS_IF_LARGE)
    labels = plain_labels(model, 8)
    assert result.exact_length > 0
    assert all(result.automaton.label(word) == labels[word] for word in words_up_to("01", result.exact_length, 1))


def test_an_overflow_in_float32_is_rechecked():
    model, _, automaton = nearly_tied(2)
    wanted = cs.extract(model, expect=automaton, schedule=AS_IF_LARGE).expect

    def overflowing(logits):
        logits[-1, -1] = torch.tensor([torch.inf, torch.nan])
        return logits

    result = extracted_with(with_a_fault(overflowing), model, automaton)
    assert result.expect == wanted and result.report["rechecked_below"]


@pytest.mark.parametrize("seed", range(12))
def test_with_accept_the_answer_is_that_of_the_kept_tree(seed, recwarn):
    """Here a word can have another set of outputs than the core says, and still the right yes or no."""
    model = untrained(seed, 8, outputs="01xy", scale=1.5)
    biased = arrays(model)
    biased["unembed.b_U"] += [4, 4, 5, 4]
    model = cs.Transformer.from_weights(model.config, biased)
    options = {"labels": "support", "accept": "x", "expect": "regex:[01]*", "engine": "tree"}
    plain = cs.extract(model, **options).expect
    quick = cs.extract(model, **options, schedule=AS_IF_LARGE).expect
    assert (quick.status, quick.exact_length) == (plain.status, plain.exact_length)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"outputs": ["0", "0", "1"]},
        {"labels": "distribution", "tolerance": 0.3},
        {"labels": "support"},
        {"labels": "support", "threshold": 0.1},
        {"labels": "support", "accept": "x"},
    ],
)
def test_signed_margin_is_negative_first_where_labels_first_differ(options, device):
    words, seen = np.array(words_up_to([0, 1], 5, 5), np.int32), set()
    for seed in range(10):
        model = untrained(seed, 5, outputs="01x")
        model = cs.Transformer.from_weights(model.config, arrays(model) | {"unembed.b_U": np.array([2.0, 2.0, 1.0])})
        backend = backend_for(model, **options, device=device)
        automaton = cs.extract(model, **options, max_length=3, fit="exact").automaton
        if options.get("labels") == "distribution":
            backend = replace(backend, task=replace(backend_for(model, **options, max_length=3).task, scope=UpTo(5)))
        differing = label_prefixes(backend, words).renamed(backend.task.user_label).differing(automaton)
        states = states_along(automaton, words)
        given = [torch.from_numpy(part).long().to(device) for part in (words, states)]
        comparator = user_comparator_for(backend.task, automaton.labels, backend.device)
        is_negative = comparator.signed_margin_along(backend.prefix_logits(words), *given).cpu().numpy() < 0
        is_read = (differing.cumsum(1) - differing == 0) & ~comparator.is_free.cpu().numpy()[states]
        assert (is_negative == differing)[is_read].all()
        seen |= set(differing[is_read].tolist())
    assert seen == {False, True}


@pytest.mark.parametrize("device", DEVICES)
def test_children_are_live_and_mostly_like_their_parents(device):
    automaton = cs.Automaton("012", [[1, 0, 0], [2, 0, 0], [2, 2, 2]], ["0,1,2", "1,2", "dead"])
    model = cs.load_model(lambda ids: torch.ones(*ids.shape, 3), vocab=[*"012", "<bos>"])
    task, rng = callable_backend(model, Options(labels="support", max_length=30)).task, np.random.default_rng(0)
    mutator = Mutator(3, torch.device(device), rng)
    repair = repair_for(task, Hypothesis.of(task, automaton), mutator, rng)
    parents, states, *_ = repair(mutator.below(3, 500, 30))
    lengths = torch.full((500, 1), 30, device=device)
    children, states, *_ = repair(mutator.children(parents, states, lengths, lengths, 30))
    assert (states != 2).all() and (states.cpu().numpy() == states_along(automaton, children.cpu().numpy())).all()
    changed = (children != parents).sum(1).float()
    assert 1 <= changed.median() <= 5 and (changed > 0).float().mean() > 0.6


def plainly_resized(word, states, length, wanted, mark):
    """One piece is cut out or repeated. A piece that ends in the state in which it began has better odds."""
    size = max(min(abs(length - wanted), length), 1)
    odds = [edits.LOOP_ODDS if states[at] == states[at + size] else 1 for at in range(length - size + 1)]
    first = bisect_right(list(accumulate(odds)), np.float32(mark) * np.float32(sum(odds)))
    if wanted <= length:
        return word[:first] + word[first + length - wanted :]
    return word[:first] + (word[first : first + size] * wanted)[: wanted - length] + word[first:]


def plainly_moved(word, change):
    """The changes that only move the word's own symbols."""
    word, first, end = list(word), change.first, change.end
    if change.kind == edits.ROTATE:
        low, high = min(first, change.elsewhere), max(first, change.elsewhere) + 1
        stretch = deque(word[low:high])
        stretch.rotate(-change.rotation)
        word[low:high] = stretch
    elif change.kind == edits.COPY:
        word[first:end] = (word[: change.lengths] * 2)[change.elsewhere :][: end - first]
    return word


def plainly_changed(word, change, words):
    def spelt(symbol):
        return symbol if symbol >= 0 else word[-1 - symbol]

    child = list(word)
    if change.kind == edits.SPLICE:
        child[: change.first] = words[change.partner][: change.first]
    elif change.kind == edits.RUN:
        child[change.first : change.end] = [spelt(change.run_symbol)] * (change.end - change.first)
    elif change.kind == edits.POINTS:
        points = zip(change.point_positions[: change.points], map(spelt, change.point_symbols))
        for place, symbol in sorted(points):  # so the highest symbol for a place wins
            child[place] = symbol
    return child


def test_the_edits_equal_those_of_plain_lists():
    automaton, kinds = cs.Automaton("012", [[1, 0, 2], [2, 0, 1], [0, 1, 1]], ["a", "b", "c"]), set()
    for seed in range(10):
        mutator, width = Mutator(3, torch.device("cpu"), np.random.default_rng(seed)), 1 + 3 * seed
        parents = mutator.fresh(300, width + 1)
        states = torch.from_numpy(states_along(automaton, parents.numpy())).long()
        lengths, wanted = 1 + mutator.below(width + 1, 300, 1), 1 + mutator.below(width, 300, 1)
        resizing = edits.Resizing(lengths, wanted, mutator.uniform(300, 1))
        change = mutator._change(mutator.below(edits.UNCHANGED + 1, 300, 1), wanted)

        changes = [edits.Change(*row) for row in zip(*(field.squeeze(1).tolist() for field in change))]
        rows = zip(parents.tolist(), states.tolist(), *(field.squeeze(1).tolist() for field in resizing))
        resized = [(plainly_resized(*row) + row[0][-1:] * width)[:width] for row in rows]  # the last symbol pads
        moved = list(map(plainly_moved, resized, changes))
        children = [plainly_changed(word, own, moved) for word, own in zip(moved, changes)]
        assert edits.edited(parents, states, resizing, change, width).tolist() == children
        kinds |= {own.kind for own in changes}
    assert len(kinds) == edits.UNCHANGED + 1


@pytest.mark.parametrize("device", DEVICES)
def test_the_search_finds_the_first_wrong_length(device):
    found = 0
    for seed in range(12):
        model, options, automaton = nearly_tied(seed)
        backend = backend_for(model, **options, device=device)
        spec = Hypothesis.of(backend.task, automaton)
        starts_right = not confirm(backend, spec, ())
        if starts_right and (wanted := first_wrong(backend, automaton)):
            (refuted,) = CounterexampleSearch(fast(backend), spec, Budget(), np.random.default_rng(0)).run(1, 9, None)
            assert len(refuted.word) == len(wanted[0]), seed
            found += 1
    assert found > 4
