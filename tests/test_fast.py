"""float32 against the float64 reference: logits, labels, and the lengths that are claimed."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from makers import backend_for, nearly_tied, of_a_later_kind, untrained, varied
from oracles import arrays, plain_labels, random_automaton, words_up_to

import cachestate as cs
from cachestate.automata.counting import count_by_end_state
from cachestate.automata.paths import live_moves, states_along
from cachestate.backends import mixed_precision as mixed
from cachestate.backends.cost import GRANULE_WORK
from cachestate.backends.labels import label_prefixes
from cachestate.backends.mixed_precision import MixedPrecisionBackend, calibrate
from cachestate.backends.simd import backend as lanes
from cachestate.backends.simd import operations, weights
from cachestate.backends.simd.backend import SimdBackend, suits_simd
from cachestate.backends.suffix_trie import SuffixTrie
from cachestate.models.block import HEAD_ACTIVATIONS, Norm
from cachestate.util import vector_code
from cachestate.util.budget import Budget
from cachestate.util.executors import SerialExecutor
from cachestate.util.thread_pools import evaluating
from cachestate.verification.comparators import shown_comparator_for
from cachestate.verification.counterexamples import confirm
from cachestate.verification.exhaustive.planner import ExhaustiveTest
from cachestate.verification.exhaustive.prefixes import LivePrefixes
from cachestate.verification.label_verifier import LabelVerifier
from cachestate.verification.search import edits, mutation
from cachestate.verification.search.evolution import CounterexampleSearch
from cachestate.verification.search.mutation import Mutator

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(autouse=True)
def without_gradients():
    with evaluating():
        yield


@pytest.fixture
def always_fast(monkeypatch):
    """Small models are run as large ones are: in float32, and streamed after the first few words."""
    monkeypatch.setattr(mixed, "SMALL_RANGE", 0)
    monkeypatch.setattr("cachestate.pipeline.engines.SHORT_WORDS", 16)
    monkeypatch.setattr("cachestate.extractor.fitting.Fitted.is_settled", True)


def fast(backend):
    return MixedPrecisionBackend(
        backend, calibrate(backend, SimdBackend.of(backend) if suits_simd(backend) else backend.in_float32())
    )


def assert_same_logits(reference, quick):
    rng, length = np.random.default_rng(0), reference.task.max_length
    words = rng.integers(2, size=(70, length), dtype=np.int32)  # more than one group of lanes, and no multiple of one
    true = torch.stack([reference.word_logits(words[:, :end]) for end in range(length + 1)], 1)
    suffixes = SuffixTrie.along(
        live_moves(cs.Automaton("01", [[1, 0], [2, 0], [2, 2]], ["a", "a", "dead"]), "dead"), 0, 3
    )
    heads = torch.from_numpy(words[:, : length - 3]).long().to(reference.device)
    endings = [row[row >= 0] for row in suffixes.words]
    joined = [np.hstack([words[:, : length - 3], np.tile(ending, (70, 1))]) for ending in endings]
    pairs = [
        (quick.prefix_logits(words), true),
        (quick.word_logits(words), true[:, -1]),
        (quick.trie_logits(heads, suffixes), torch.stack([reference.word_logits(own) for own in joined], 1)),
    ]
    for found, wanted in pairs:
        assert found.dtype == torch.float32 and found.device == wanted.device
        assert (found - wanted).abs().max() < 5e-5 * (1 + wanted.abs().max())


def architecture(seed):
    if seed % 2:
        return of_a_later_kind(seed), {"suffix": ["<bos>"]} if seed % 5 == 0 else {}
    return varied(seed, 5)


@pytest.mark.parametrize("seed", range(36))
def test_lanes_give_the_references_logits(seed):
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
def test_code_for_other_processors_and_on_two_threads(monkeypatch, floats, count, width):
    monkeypatch.setattr(weights, "registers", lambda: vector_code.Registers(floats, count))
    monkeypatch.setattr(lanes, "cores", lambda: 2)
    monkeypatch.setattr(lanes, "SHARED_FROM", 0)
    reference = backend_for(untrained(0, 5, width=width, normalization_type="LNPre"))
    assert_same_logits(reference, SimdBackend.of(reference))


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
def test_heads_are_all_the_live_words_once(device):
    for seed in range(20):
        made = random_automaton(random.Random(seed), 5, 3, labels=3)
        automaton = cs.Automaton("abc", [*made.delta[:4], [4] * 3], [*made.labels[:4], "dead"])
        heads = LivePrefixes(live_moves(automaton, "dead"), seed % 6, torch.device(device))
        words = heads.spelt(0, len(heads)).cpu().numpy()
        live = [word for word in words_up_to("abc", seed % 6, seed % 6) if automaton.label(word) != "dead"]
        assert sorted(tuple("abc"[symbol] for symbol in word) for word in words) == live
        assert states_along(automaton, words)[:, -1].tolist() == np.repeat(range(5), heads.counts).tolist()


def first_wrong(backend, automaton):
    """By a plain pass over every word: the first that differs, and how many of its length do."""
    words = np.array(words_up_to([0, 1], backend.task.max_length, backend.task.max_length), np.int32)
    differing = label_prefixes(backend, words).differing(automaton)
    differing[:, 0] = False
    for length in np.flatnonzero(differing.any(0))[:1]:
        wrong = sorted({tuple(word) for word in words[differing[:, length], :length].tolist()})
        return wrong[0], len(wrong)
    return None


def streamed(mixed, automaton):
    task = mixed.exact.task
    stream = ExhaustiveTest(mixed, automaton, live_moves(automaton, task.sink), [np.inf], SerialExecutor())
    stream.advance(task.max_length, 0, Budget(1e15))
    assert stream.length == (task.max_length if stream.wrong is None else len(stream.wrong.first) - 1)
    return stream.wrong and (stream.wrong.first, stream.wrong.counts.sum())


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
        assert streamed(MixedPrecisionBackend(backend, mixed.Calibration(quick, allowance)), automaton) == wanted, seed
        misled += first_wrong(quick, automaton) != wanted
    assert misled > 10  # so the rechecks were needed


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 7, 8])  # 5 and 6 have so many close calls that float32 is not used
def test_a_whole_run_is_the_same_in_float32(seed, device, monkeypatch, request, recwarn):
    model, options, automaton = nearly_tied(seed)
    plain = cs.extract(model, **options, expect=automaton, engine="tree")
    request.getfixturevalue("always_fast")
    quick = cs.extract(model, **options, expect=automaton, device=device, engine="tree")
    assert plain.report["rechecked_below"] is None and 1e-4 < quick.report["rechecked_below"] < 1e-2
    assert (quick.expect.exact_length, quick.expect.counterexample) == (
        plain.expect.exact_length,
        plain.expect.counterexample,
    )
    assert quick.expect.agreement[:1] == pytest.approx(plain.expect.agreement[:1])
    assert quick.expect.certified_length == plain.expect.certified_length


def test_the_stream_stops_at_the_first_wrong_length_and_counts_it(always_fast):
    model = untrained(4, 40, outputs="uv")
    lead = model.batch_logits(words_up_to("01", 6, 6)).diff()
    shifted = arrays(model)
    shifted["unembed.b_U"][0] += float(lead.max()) + 0.01
    model = cs.Transformer.from_weights(model.config, shifted)
    result = cs.extract(model, expect=cs.Automaton("01", [[0, 0]], ["u"]))
    length = result.expect.exact_length + 1
    wrong = sorted(word for word, label in plain_labels(model, length).items() if label == "v")
    assert 6 < length == result.report["covered_length"] and result.stopped == "difference"
    assert result.expect.counterexample == wrong[0] and set(map(len, wrong)) == {length}
    row = result.expect.agreement[0]
    assert (row.length, row.samples, row.share) == (length, None, pytest.approx(1 - len(wrong) / 2**length))


def test_a_batch_on_each_thread_finds_the_same(monkeypatch):
    monkeypatch.setattr("cachestate.verification.exhaustive.planner.MOST_NODES", 6)
    monkeypatch.setattr("cachestate.verification.exhaustive.planner.THREADED_FROM", 0)
    monkeypatch.setattr("cachestate.verification.exhaustive.planner.cores", lambda: 3)
    monkeypatch.setattr("cachestate.util.executors.cores", lambda: 3)
    monkeypatch.setattr("cachestate.backends.cost.BATCH_WORK", 1)
    monkeypatch.setattr("cachestate.backends.cost.REPAID", 0)
    threads = torch.get_num_threads()
    for seed in range(6):
        model, options, automaton = nearly_tied(seed, 9)
        backend = backend_for(model, **options)
        assert streamed(fast(backend), automaton) == first_wrong(backend, automaton)
    assert torch.get_num_threads() == threads


def test_a_wide_model_still_gets_batches_for_every_core():
    """The fewest words that fill the lanes, each with all the tails that would repay it, would be one batch."""
    automaton = cs.Automaton("01", [[0, 0]], ["u"])
    backend, moves = backend_for(untrained(0, 17, width=256)), live_moves(automaton, None)
    stream = ExhaustiveTest(
        MixedPrecisionBackend(backend, mixed.Calibration(SimdBackend.of(backend))),
        automaton,
        moves,
        [np.inf],
        SerialExecutor(),
    )
    plan = stream.plan(count_by_end_state(moves, 17), 17, 16)
    assert plan.work / plan.batches < GRANULE_WORK < plan.work


def test_a_streamed_proof_passes_the_checker(always_fast, monkeypatch):
    monkeypatch.setattr("cachestate.verification.label_verifier.can_bound", lambda backend: False)
    model, options, automaton = nearly_tied(7)
    untied = arrays(model)
    untied["unembed.b_U"][2] += 1
    model = cs.Transformer.from_weights(model.config, untied)
    assert options
    result = cs.extract(model, **options, expect=automaton, certify=True)
    monkeypatch.setattr("cachestate.pipeline.certification.SLOW_CHECK", 100)
    with pytest.warns(cs.Notice, match="plain float64 passes"):
        assert result.expect.certified_length == 9 and result.certificate["method"] == "enumeration"
    assert cs.check(model, result.certificate).ok


def test_float32_is_given_up_where_the_trial_or_a_recheck_shows_it_far_off(always_fast, monkeypatch):
    model, _, automaton = nearly_tied(2)
    wanted = cs.extract(model, expect=automaton).expect
    cancelling = arrays(model)
    cancelling["blocks.0.attn.b_O"] += 1e7  # which a norm takes out again, with all the digits of float32
    assert cs.extract(cs.Transformer.from_weights(model.config, cancelling)).report["rechecked_below"] is None

    tail_logits = SimdBackend.trie_logits
    monkeypatch.setattr(SimdBackend, "trie_logits", lambda *given: tail_logits(*given) + 0.01)  # no trial runs tails
    with pytest.warns(cs.Notice, match="float64 takes its place"):
        result = cs.extract(model, expect=automaton)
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


def test_a_steep_ramp_is_never_run_in_float32(always_fast, monkeypatch):
    monkeypatch.setattr(mixed, "trial_of", lambda exact, quick: mixed.Calibration(quick))  # a trial that saw no gap
    result = cs.extract(steep_ramp(12), expect=cs.Automaton("01", [[0, 0]], ["u"]), engine="tree")
    assert result.expect.counterexample == ("1",) * 12 and result.report["rechecked_below"] is None


@pytest.mark.parametrize("has_needle", [False, True])
def test_a_word_that_the_two_precisions_label_apart_ends_float32(always_fast, monkeypatch, has_needle):
    """Whether float32 calls it wrong, or float64 does."""
    monkeypatch.setattr(mixed, "STEEPEST", np.inf)
    monkeypatch.setattr(mixed, "trial_of", lambda exact, quick: mixed.Calibration(quick))
    counter = cs.Automaton("01", [[ones, min(ones + 1, 12)] for ones in range(13)], ["u"] * 12 + ["v"])
    other = cs.Automaton("01", [[0, 0]], ["u"])
    if not has_needle:  # float32 agrees with `other` everywhere, so the word has to come from elsewhere
        monkeypatch.setattr(
            LabelVerifier, "bounded", lambda self, hypothesis, *_: confirm(self.mixed, other, ("1",) * 12)
        )
    with pytest.warns(cs.Notice, match="float64 takes its place"):
        verdict = cs.extract(steep_ramp(12), expect=counter if has_needle else other, engine="tree").expect
    assert (verdict.status, verdict.exact_length) == (("agrees", 12) if has_needle else ("differs", 11))


@pytest.mark.parametrize("outputs, symbols, suits", [(256, 256, True), (20_000, 2, False), (1000, 1000, False)])
def test_lanes_are_used_only_where_one_group_of_words_fits_a_batch(outputs, symbols, suits):
    model = untrained(0, length=20)
    tables = {"embed.W_E": np.zeros((symbols + 1, 8)), "unembed.W_U": np.zeros((8, outputs))}
    tables["unembed.b_U"] = np.zeros(outputs)
    names = {"vocab": ["<bos>", *map(str, range(symbols))], "outputs": [f"o{number}" for number in range(outputs)]}
    backend = backend_for(cs.Transformer.from_weights(model.config | names, arrays(model) | tables))
    assert suits_simd(backend) == suits
    assert not suits or SimdBackend.of(backend).trie_cost(19, [symbols]).batch


def test_blocks_without_heads(always_fast):
    model = untrained(0, length=8)
    weights = {name: own[:0] if ".attn." in name and "b_O" not in name else own for name, own in arrays(model).items()}
    model = cs.Transformer.from_weights({key: model.config[key] for key in ("vocab", "outputs")}, weights)
    result = cs.extract(model, engine="tree")
    labels = plain_labels(model, 8)
    assert result.exact_length > 0
    assert all(result.automaton.label(word) == labels[word] for word in words_up_to("01", result.exact_length, 1))


def test_an_overflow_in_float32_is_rechecked(always_fast, monkeypatch):
    model, _, automaton = nearly_tied(2)
    wanted, tail_logits = cs.extract(model, expect=automaton).expect, SimdBackend.trie_logits

    def overflowing(*given):
        logits = tail_logits(*given)
        logits[-1, -1] = torch.tensor([torch.inf, torch.nan])
        return logits

    monkeypatch.setattr(SimdBackend, "trie_logits", overflowing)
    assert cs.extract(model, expect=automaton).expect == wanted


@pytest.mark.parametrize("seed", range(12))
def test_with_accept_the_answer_is_that_of_the_kept_tree(seed, request, recwarn):
    """Here a word can have another set of outputs than the core says, and still the right yes or no."""
    model = untrained(seed, 8, outputs="01xy", scale=1.5)
    biased = arrays(model)
    biased["unembed.b_U"] += [4, 4, 5, 4]
    model = cs.Transformer.from_weights(model.config, biased)
    options = {"labels": "support", "accept": "x", "expect": "regex:[01]*", "engine": "tree"}
    plain = cs.extract(model, **options).expect
    request.getfixturevalue("always_fast")
    quick = cs.extract(model, **options).expect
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
            backend = replace(backend, task=replace(backend_for(model, **options, max_length=3).task, length=5))
        differing = label_prefixes(backend, words).renamed(backend.task.shown).differing(automaton)
        states = states_along(automaton, words)
        given = [torch.from_numpy(part).long().to(device) for part in (words, states)]
        comparator = shown_comparator_for(backend.task, automaton, backend.device)
        is_negative = comparator.signed_margin_along(backend.prefix_logits(words), *given).cpu().numpy() < 0
        is_read = (differing.cumsum(1) - differing == 0) & ~comparator.is_free.cpu().numpy()[states]
        assert (is_negative == differing)[is_read].all()
        seen |= set(differing[is_read].tolist())
    assert seen == {False, True}


@pytest.mark.parametrize("device", DEVICES)
def test_children_are_live_and_mostly_like_their_parents(device):
    automaton = cs.Automaton("012", [[1, 0, 0], [2, 0, 0], [2, 2, 2]], ["a", "a", "dead"])
    mutator = Mutator(live_moves(automaton, "dead"), torch.device(device), np.random.default_rng(0))
    parents, states = mutator.kept_live(mutator.below(3, 500, 30))
    lengths = torch.full((500, 1), 30, device=device)
    children, states = mutator.kept_live(mutator.children(parents, states, lengths, lengths, 30))
    assert (states != 2).all() and (states.cpu().numpy() == states_along(automaton, children.cpu().numpy())).all()
    changed = (children != parents).sum(1).float()
    assert 1 <= changed.median() <= 5 and (changed > 0).float().mean() > 0.6


def test_the_loop_and_the_tensors_make_the_same_children(monkeypatch):
    def children(seed):
        automaton = cs.Automaton("012", [[1, 0, 2], [2, 0, 1], [0, 1, 1]], ["a", "b", "c"])
        mutator = Mutator(live_moves(automaton, None), torch.device("cpu"), np.random.default_rng(seed))
        width = 1 + 3 * seed
        parents = mutator.fresh(300, width + 1)
        lengths, wanted = 1 + mutator.below(width + 1, 300, 1), 1 + mutator.below(width, 300, 1)
        return mutator.children(parents, mutator.states_along(parents), lengths, wanted, width).tolist()

    by_loop = [children(seed) for seed in range(10)]
    monkeypatch.setattr(mutation, "edited_by_loop", edits.edited_by_tensors)
    assert [children(seed) for seed in range(10)] == by_loop


@pytest.mark.parametrize("device", DEVICES)
def test_the_search_finds_the_first_wrong_length(device):
    found = 0
    for seed in range(12):
        model, options, automaton = nearly_tied(seed)
        backend = backend_for(model, **options, device=device)
        starts_right = not confirm(MixedPrecisionBackend.plain(backend), automaton, ())
        if starts_right and (wanted := first_wrong(backend, automaton)):
            (refuted,) = CounterexampleSearch(fast(backend), automaton, Budget(), np.random.default_rng(0)).run(
                1, 9, None
            )
            assert len(refuted.word) == len(wanted[0]), seed
            found += 1
    assert found > 4
