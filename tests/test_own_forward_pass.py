"""A verdict is about the model that the user runs: its own code, in its own type, on the task's own tokens."""

import copy

import numpy as np
import pytest
import torch
from makers import untrained
from oracles import words_up_to
from quirks import VOCAB, Net, library_model, outcome, planted
from schedules import NO_PROBES
from test_black_box import NAMES, parity

import cachestate as cs
from cachestate.backends.construction import callable_backend
from cachestate.backends.own_forward_pass import OwnForwardPass
from cachestate.models.caller import Caller
from cachestate.models.function_checks import CheckedFunction, TokenLayout
from cachestate.models.model import origin_of
from cachestate.tasks.options import Options
from cachestate.verification.schedule import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
TASK = {"prompt": ["t2"], "alphabet": ["t0", "t1"], "outputs": VOCAB[:3], "max_length": 8}


def net(seed=0, **options):
    torch.manual_seed(seed)
    return Net(**options).eval()


@torch.no_grad()
def own_logits(module, word):
    answer = module(torch.tensor([[2, *map(int, word)]]))
    return getattr(answer, "logits", answer)[0, -1, :3]


def differing(result, module):
    words = words_up_to("01", result.exact_length)
    tops = [VOCAB[own_logits(module, word).argmax()] for word in words]
    return [word for word, top in zip(words, tops) if result.automaton.label([f"t{s}" for s in word]) != top]


@pytest.mark.parametrize("seed", range(1, 54, 4))
def test_no_word_up_to_the_exact_length_gets_another_label(seed):
    """`benchmarks/bench_differential.py` runs a thousand of these."""
    found = outcome(seed)
    assert found.words > 30 and not found.wrong


def after_a_pair():
    """Random rows of 300 tokens seldom hold the pair, and every word of the task that begins with t0 does."""

    def change(ids, logits):
        has_pair = ((ids[:, :-1] == 2) & (ids[:, 1:] == 0)).cumsum(1) > 0
        return logits + torch.nn.functional.pad(has_pair, (1, 0))[..., None] * torch.tensor([0.0, 2.0, 0.0])

    return planted(net(), change)


def test_a_conversion_is_checked_on_the_tasks_own_tokens(recwarn):
    module = after_a_pair()
    model = cs.load_model(module, vocab=VOCAB)
    assert isinstance(model, cs.Transformer)
    with pytest.warns(cs.Notice, match="black box.*conversion is rejected") as said:
        result = cs.extract(model, fit="exact", **TASK)
    assert result.exact_length == 8 and not differing(result, module)
    assert result.report["model"] == {
        "kind": "black box",
        "backend": "callable",
        "causal": True,
        "conversion_error": pytest.approx(2, 1e-4),
    }
    assert not [warning for warning in said if "rounding" in str(warning.message) or "float64" in str(warning.message)]
    with pytest.raises(cs.Error, match="conversion is rejected"):
        cs.extract(model, **TASK, certify=True)
    with pytest.warns(cs.Notice, match="black box"):
        assert not cs.explain(model, **TASK, schedule=NO_PROBES).report["summaries"]
    assert cs.extract(model, **TASK | {"prompt": ["t7"]}).report["model"]["kind"] != "black box"


def test_a_certificate_for_the_weights_is_not_one_for_a_module_that_departs_from_them():
    certificate = cs.extract(cs.load_model(net(), vocab=VOCAB), fit="exact", certify=True, **TASK).certificate
    assert cs.check(cs.load_model(net(), vocab=VOCAB), certificate).ok
    assert "conversion is rejected" in cs.check(cs.load_model(after_a_pair(), vocab=VOCAB), certificate).message


def test_a_rule_for_one_token_of_thousands_is_found_on_loading():
    module = planted(net(tokens=3000), lambda ids, logits: logits + ((ids == 1234).cumsum(1) > 0)[..., None])
    model = cs.load_model(module, vocab=[f"t{token}" for token in range(3000)])
    with pytest.raises(cs.Error, match="conversion was rejected"):
        model.save("never.pt")


def test_the_closest_call_of_each_length_is_run_by_the_module_itself():
    module, words = net(), words_up_to("01", 11, 11)
    with torch.no_grad():
        rows = torch.tensor([[2, *map(int, word)] for word in words])
        closest = rows[module(rows)[:, -1].topk(2).values.diff().abs().argmin()]

    def change(ids, logits):
        is_it = (ids == closest).all(1) if ids.shape[1] == 12 else torch.zeros(len(ids), dtype=torch.bool)
        return torch.where(is_it[:, None, None] & (torch.arange(ids.shape[1]) == 11)[:, None], -logits, logits)

    result = cs.extract(planted(module, change), vocab=VOCAB, fit="exact", **TASK | {"max_length": 11})
    assert result.report["model"]["kind"] == "black box" and not differing(result, module)


def test_lengths_past_the_first_check_are_checked_once_they_are_claimed(monkeypatch):
    monkeypatch.setattr("cachestate.backends.own_forward_pass.CHECK_WORK", 1)
    module = net()
    module.head.bias.data[0] = 20
    planted(module, lambda ids, logits: -logits if ids.shape[1] == 10 else logits)
    found = cs.extract(
        module, vocab=VOCAB, expect=cs.Automaton(["t0", "t1"], [[0, 0]], ["t0"]), **TASK | {"max_length": 13}
    )
    assert (found.expect.exact_length, len(found.expect.counterexample)) == (8, 9)


@pytest.mark.parametrize(("dtype", "never"), [(torch.bfloat16, -20), (torch.float32, -9999), (torch.float32, -1e9)])
def test_a_constant_logit_does_not_hide_that_a_model_looks_ahead(dtype, never):
    module = planted(net(1, is_causal=False).to(dtype), lambda ids, x: x.index_fill(2, torch.tensor(2), never))
    result = cs.extract(module, vocab=VOCAB, fit="exact", **TASK)
    assert not result.report["model"]["causal"] and result.exact_length >= 4 and not differing(result, module)


def test_nor_does_an_offset_that_all_logits_share():
    module = net(1, is_causal=False)
    assert not cs.extract(lambda ids: module(ids) + 5000, vocab=VOCAB, **TASK).report["model"]["causal"]


@pytest.mark.parametrize("tokens", [1, 2, 5, 8, 11, 12, 15, 17])
def test_a_black_box_that_is_wrong_on_one_number_of_tokens(tokens):
    def model(ids):
        return 1 - parity(ids) if ids.shape[1] == tokens else parity(ids)

    verdict = cs.extract(model, **NAMES, max_length=16, expect="zoo:parity").expect
    assert (len(verdict.counterexample), verdict.exact_length) == (tokens - 1, tokens - 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_judged_in_its_own_type_unless_another_is_asked_for(tmp_path, dtype):
    torch.manual_seed(4)
    module, name = library_model("gpt2").to(dtype), str(dtype).removeprefix("torch.")
    head = module.lm_head.weight.data
    head[1], head[2] = head[0] * (1 + 8 * torch.finfo(dtype).eps * torch.randn(16)), 0
    module.save_pretrained(tmp_path)
    own, wide = (cs.extract(tmp_path, vocab=VOCAB, fit="exact", dtype=kind, **TASK) for kind in (None, "float64"))
    assert own.report["precision"] == {"stored": name, "evaluated": name} and f"in {name}" in own.statement
    assert wide.report["precision"]["evaluated"] == "float64" and name not in wide.statement
    assert not differing(own, module) and not differing(wide, copy.deepcopy(module).double())
    assert own.exact_length >= 6 and differing(wide, module)


def test_a_proof_says_in_which_arithmetic_it_holds_and_leaves_room_for_the_models_own():
    module, always = net(), cs.Automaton(["t0", "t1"], [[0, 0]], ["t0"])
    module.head.bias.data[0] = 30
    half = copy.deepcopy(module).bfloat16()
    found = [cs.extract(own, vocab=VOCAB, expect=always, certify=True, **TASK) for own in (module, half)]
    assert "proved in float64" in found[0].statement and found[0].statement.endswith("in float32.")
    assert found[1].statement.endswith("in bfloat16.") and found[1].expect.certified_length == 8
    assert found[1].expect.certification["min_margin"] < found[0].expect.certification["min_margin"] - 1
    assert cs.check(cs.load_model(half, vocab=VOCAB), found[1].certificate).ok


def test_a_label_that_depends_on_the_way_of_calling_ends_the_exact_length():
    def model(ids):
        lead = torch.where(ids.sum(1, keepdim=True) == 2 + 4, 0.0, 1.0).expand(ids.shape)[:, -1]
        return torch.stack([lead + (-1e-7 if len(ids) > 1 else 1e-7), 0 * lead], -1)

    result = cs.extract(model, **NAMES, max_length=6, expect=cs.Automaton("01", [[0, 0]], ["reject"])).expect
    assert result.exact_length == 3 and "4 symbols, two labels are within rounding of a tie" in result.statement


def test_half_precision_weights_without_their_code_claim_no_close_call():
    from own_modules import MinGpt, scrambled

    module = scrambled(MinGpt(0, True), 4).bfloat16()
    given = {"vocab": ["0", "1", "<bos>", "<eos>"], "config": {"n_head": module.n_head}, "fit": "exact"}
    result = cs.extract(module.state_dict(), **given)
    with torch.no_grad():
        for word in words_up_to("01", result.exact_length):
            assert (
                result.automaton.label(word)
                == given["vocab"][module(torch.tensor([[2, *map(int, word)]]))[0][0, -1].argmax()]
            )
    assert 0 <= result.exact_length < 8 == cs.extract(module.state_dict(), dtype="float64", **given).exact_length


def test_words_that_ran_in_float32_are_claimed_in_float32():
    model = untrained(0, normalization_type="LNPre", act_fn="gelu")
    assert cs.extract(model, fit="exact").statement.endswith("This holds for its weights in float64.")
    statement = cs.extract(model, fit="exact", schedule=Schedule(float32_from=0)).statement
    assert "This holds in float32; words were run again in float64 wherever" in statement


@pytest.mark.parametrize(
    ("has_end", "given", "options", "limited_by", "phrase"),
    [
        (True, {}, {}, "model", "6 symbols, the whole range."),
        (True, {}, {"max_length": 6}, "model", "6 symbols, the whole range."),
        (True, {}, {"max_length": 4}, "user", "4 symbols, the limit that was asked for."),
        (True, {"positions": 5}, {}, "user", "4 symbols, the limit that was asked for."),
        (False, {}, {}, None, "of every length"),
        (False, {}, {"max_length": 64}, "user", "64 symbols, the limit that was asked for."),
    ],
)
def test_only_the_models_own_limit_is_the_whole_range(has_end, given, options, limited_by, phrase):
    model = untrained(0, length=6, blocks=1, outputs="uv", scale=0.1)
    config, weights = model.config, model.weights | {"unembed.b_U": torch.tensor([100.0, 0.0])}
    if not has_end:
        del weights["pos_embed.W_pos"]
        config["positional_embedding_type"] = "none"
    model = cs.load_model(cs.Transformer.from_weights(config, weights), **given)
    result = cs.extract(model, expect=cs.Automaton("01", [[0, 0]], ["u"]), **options)
    assert phrase in result.statement and result.report["limited_by"] == limited_by


def alternating(ids):
    """Logits for what may follow in (ab)*a?."""
    wants_b = (torch.as_tensor(ids) == 0).float()
    return 8 * torch.stack([1 - 2 * wants_b, 2 * wants_b - 1], -1)


@pytest.mark.parametrize(
    ("scale", "threshold", "cause"),
    [
        (torch.sigmoid, None, None),
        (torch.sigmoid, 0.1, None),
        (lambda x: (x > 0).float(), None, None),
        (lambda x: x.softmax(-1), 0.1, None),
        (lambda x: x.log_softmax(-1), 0.1, None),
        (lambda x: x.softmax(-1), None, "returns probabilities.*`threshold="),
        (lambda x: x.log_softmax(-1), None, "returns log probabilities.*`threshold="),
        (lambda x: 0.9 / (1 + np.exp(-x.numpy())), None, "may be probabilities or logits"),
    ],
)
def test_outputs_that_are_probabilities_already(scale, threshold, cause):
    given = {
        "vocab": ["a", "b", "<bos>"],
        "outputs": "ab",
        "labels": "support",
        "max_length": 6,
        "threshold": threshold,
    }
    if cause is None:
        assert cs.extract(lambda ids: scale(alternating(ids)), expect="regex:(ab)*a?", **given).expect.ok
    else:
        with pytest.raises(cs.Error, match=cause):
            cs.extract(lambda ids: scale(alternating(ids)), **given)


def test_one_output_after_a_sigmoid_and_one_after_a_linear_layer():
    assert cs.extract(
        lambda ids: (8 * parity(ids).diff()).sigmoid(), vocab=NAMES["vocab"], max_length=6, expect="zoo:parity"
    ).expect.ok
    small = net(outputs=1)
    small.head.weight.data *= 0.01
    small.head.bias.data[0] = 0.3
    result = cs.extract(lambda ids: small(ids), vocab=VOCAB, prompt=["t2"], alphabet=["t0", "t1"], max_length=4)
    assert result.automaton.labels == ("accept",)


def test_a_language_model_that_returns_probabilities_keeps_them():
    def coin(ids):
        return np.broadcast_to([0.9, 0.1], (*ids.shape, 2))

    result = cs.extract(coin, vocab=["0", "1", "<bos>"], outputs="01", fit="probabilistic", max_length=6)
    assert result.automaton.emissions["d0"] == pytest.approx([0.9, 0.1])


def test_a_statement_names_the_layout_that_it_assumes():
    from own_modules import MinGpt, scrambled

    module, vocab = scrambled(MinGpt(0, True)), ["0", "1", "<bos>", "<eos>"]
    bare = cs.extract(module.state_dict(), vocab=vocab, config={"n_head": module.n_head})
    assert "came without their code, and were read as minGPT, with the activation gelu." in bare.statement
    assert "read as" not in cs.extract(module, vocab=vocab).statement + cs.extract(untrained(0)).statement


@pytest.mark.parametrize(
    ("squash", "cause"),
    [
        (torch.nn.functional.hardsigmoid, None),
        (torch.nn.functional.logsigmoid, None),
        (lambda x: x.sigmoid().log(), None),
        (lambda x: torch.nn.functional.pad(x, (1, 0)).log_softmax(-1)[..., 1], None),
        (lambda x: 1 / (1 + np.exp(-x.detach().numpy())), "may be probabilities or logits"),
        (lambda x: -np.logaddexp(0, -x.detach().numpy()), "may be log probabilities or logits"),
        (lambda x: -np.logaddexp(0, -x.detach().numpy()) + np.log(2), None),
        (lambda x: (1 + x.erf()) * 0.49 + 0.01, "may be probabilities or logits"),
    ],
)
def test_one_output_that_is_squashed_after_a_linear_layer(squash, cause):
    def model(ids):
        return squash(torch.nn.functional.linear(parity(torch.as_tensor(ids)).float(), torch.tensor([[-2.0, 2.0]])))

    if cause is None:
        assert cs.extract(model, vocab=NAMES["vocab"], max_length=6, expect="zoo:parity").expect.ok
    else:
        with pytest.raises(cs.Error, match=cause):
            cs.extract(model, vocab=NAMES["vocab"], max_length=6)


def test_log_probabilities_that_accept_only_a_rare_word_are_not_read_as_logits():
    def model(yes, ids):
        ids = np.asarray(ids)
        return np.where(((ids == 1).cumsum(1) == 12) & ((ids == 0).cumsum(1) == 0), yes, -5.0)

    options = {"vocab": ["0", "1", "<bos>"], "max_length": 12, "expect": "regex:1{12}"}
    with pytest.raises(cs.Error, match="may be log probabilities or logits"):
        cs.extract(lambda ids: model(-0.01, ids), **options)
    assert cs.extract(lambda ids: model(3.0, ids), **options).expect.counterexample is None


def test_the_arithmetic_is_that_of_the_pass_and_not_of_its_result():
    module = net()

    def under_autocast(ids):
        with torch.autocast("cpu", torch.bfloat16):
            return module(ids).float()

    for model, name in (under_autocast, "bfloat16"), (lambda ids: module(ids).double(), "float32"):
        assert cs.extract(model, vocab=VOCAB, **TASK).statement.endswith(f"its own forward pass in {name}.")


def test_half_precision_weights_without_their_code_are_not_called_wrong_on_a_close_call():
    from own_modules import MinGpt, scrambled

    module = scrambled(MinGpt(0, True), 4).bfloat16()
    given = {"vocab": ["0", "1", "<bos>", "<eos>"], "config": {"n_head": module.n_head}}
    own = cs.extract(module, vocab=given["vocab"], fit="exact").automaton
    assert own != cs.extract(module, vocab=given["vocab"], fit="exact", dtype="float64").automaton
    assert cs.extract(module.state_dict(), expect=own, **given).expect.status == "unsettled"
    assert "by cachestate's forward pass" in cs.extract(module.state_dict(), dtype="float32", **given).statement


def test_a_module_that_crops_its_input_has_no_whole_range():
    class Cropping(Net):
        def forward(self, ids):
            return super().forward(ids[:, -self.positions.num_embeddings :])[:, -1]

    result = cs.extract(Cropping().eval(), vocab=VOCAB, **TASK | {"max_length": None}, fit="exact")
    assert result.report["limited_by"] == "default" and "the whole range" not in result.statement


def test_a_conversion_of_half_precision_is_checked_in_float32():
    assert isinstance(cs.load_model(library_model("llama").bfloat16(), vocab=VOCAB), cs.Transformer)
    model = cs.load_model(library_model("gpt2").bfloat16(), vocab=VOCAB)
    assert origin_of(model).conversion_error < 1e-4 < cs.extract(model, **TASK).report["model"]["conversion_error"]
    assert model.weights["embed.W_E"].dtype == torch.bfloat16


def test_a_large_vocabulary_keeps_the_trials_small():
    shapes = []

    def model(ids):
        shapes.append(ids.shape)
        return torch.zeros(1).expand(*ids.shape, 50_000)

    frame = TokenLayout((), (0, 1))
    assert (
        CheckedFunction.of(Caller(model), frame, 1000).is_causal(frame, 999) and max(shape[1] for shape in shapes) < 32
    )


def test_a_large_alphabet_keeps_the_check_small():
    rows = []

    def model(ids):
        rows.append(len(ids))
        return torch.nn.functional.one_hot(ids % 400, 400).float()

    backend = callable_backend(cs.load_model(model, vocab=[*map(str, range(400)), "<bos>"]), Options(max_length=2))
    rows.clear()
    assert OwnForwardPass.of(backend, backend).checked == 2 and 400 < sum(rows) < 400**2 / 10


def test_weights_with_a_function_as_their_reference_can_be_asked_in_another_type():
    model = untrained(0)
    checked = cs.Transformer.from_weights(model.config, model.weights, reference=lambda ids: model._forward(ids))
    assert cs.extract(checked, dtype="float64").statement.endswith("This holds for its weights in float64.")
