"""Anything that can be called, against a plain call for each word."""

import runpy
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from makers import untrained
from oracles import words_up_to
from own_modules import VOCAB, Lstm, scrambled

import cachestate as cs
from cachestate.models.caller import Caller
from cachestate.verification.schedule import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
EXAMPLES = Path(__file__).parent.parent / "examples"
NAMES = {"vocab": VOCAB, "outputs": ["reject", "accept"]}


def parity(ids):
    return F.one_hot(1 - (ids == 1).cumsum(1) % 2, 2).float()


class WithLogits:
    def __init__(self, logits):
        self.logits = logits


FORMS = {
    "by position": (parity, True),
    "numpy": (lambda ids: np.eye(2)[1 - np.cumsum(ids == 1, 1) % 2], True),
    "an object": (lambda ids: WithLogits(parity(ids)), True),
    "a dictionary": (lambda ids: {"logits": parity(ids)}, True),
    "with a loss": (lambda ids: (parity(ids), None), True),
    "log-probabilities": (lambda ids: parity(ids).log(), True),
    "half precision": (lambda ids: parity(ids).bfloat16(), True),
    "one output by position": (lambda ids: parity(ids)[..., 1] - 0.5, True),
    "pooled": (lambda ids: parity(ids)[:, -1], False),
    "only the last position": (lambda ids: parity(ids)[:, -1:], False),
    "one squeezed output": (lambda ids: (parity(ids)[:, -1, 1] - 0.5).squeeze(), False),
    "yes or no": (lambda ids: (ids == 1).sum(1) % 2 == 0, False),
    "looks ahead": (lambda ids: parity(ids)[:, -1:].expand(-1, ids.shape[1], -1), False),
    "alters its input": (lambda ids: parity(ids) + ids.zero_()[..., None], True),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_answer(form):
    function, is_causal = FORMS[form]
    result = cs.extract(cs.load_model(function, **NAMES, positions=9), expect="zoo:parity")
    assert result.expect.ok and result.expect.isomorphic and result.expect.exact_length == 8
    assert result.report["model"] == {
        "kind": "black box",
        "backend": "callable",
        "causal": is_causal,
        "conversion_error": None,
    }
    assert result.expect.certified_length is None


@pytest.mark.parametrize("seed", range(12))
def test_the_automaton_equals_plain_calls(seed):
    module = scrambled(Lstm(), seed)
    prompt, suffix = [["<bos>"], [], ["<bos>", "1"]][seed % 3], [[], ["<eos>"]][seed % 4 == 3]
    read_at = ["last", "last", "mean"][seed // 4]
    result = cs.extract(module, vocab=VOCAB, prompt=prompt, suffix=suffix, read_at=read_at, max_length=6, fit="exact")
    for word in words_up_to("01", 6, 0 if prompt or suffix else 1):
        logits = module(torch.tensor([[VOCAB.index(name) for name in (*prompt, *word, *suffix)]]))[0]
        assert int(result.automaton.label(word)) == (logits.mean(0) if read_at == "mean" else logits[-1]).argmax()


def test_labels_by_support():
    def no_two_ones(ids):
        return torch.stack([ids * 0 + 1, (ids != 1) * 2 - 1, ids * 0 - 1, ids * 0 + 1], -1).float()

    options = {"vocab": VOCAB, "labels": "support", "accept": "<eos>", "max_length": 9}
    assert cs.extract(no_two_ones, **options, expect="regex:(0|10)*1?").expect.ok


def test_a_causal_function_is_called_only_on_the_longest_words():
    rows = []

    def counting(ids):
        rows.append(len(ids))
        return parity(ids)

    cs.extract(counting, **NAMES, max_length=14, fit="exact")
    assert 2**14 <= sum(rows) < 1.4 * 2**14 and len(rows) < 100  # one pass for each prefix would take 2^15 rows


def test_a_rare_look_ahead_is_noticed_after_the_trial():
    word = torch.tensor([2, *map(int, "0110100110")])

    def rare(ids):
        is_it = (ids == word).all(1) if ids.shape[1] == len(word) else torch.zeros(len(ids), dtype=torch.bool)
        return torch.where(is_it[:, None, None], 1 - parity(ids), parity(ids))

    with pytest.warns(cs.Notice, match="later tokens"):
        result = cs.extract(rare, **NAMES, max_length=10, expect="zoo:parity")
    assert result.expect.counterexample == tuple("0110100110") and not result.report["model"]["causal"]


def test_wrong_words_and_rates_past_the_tree():

    def tires(ids):
        return torch.where(((ids == 1).cumsum(1) > 11)[..., None], 1 - parity(ids), parity(ids))

    verdict = cs.extract(
        tires, **NAMES, expect="zoo:parity", max_length=24, fit="exact", schedule=Schedule(tree_share=5e-4)
    ).expect
    assert verdict.counterexample.count("1") == 12 and verdict.agreement[-1].length == 24
    assert verdict.agreement[-1].samples and abs(verdict.agreement[-1].share - 0.419) < 0.04  # P(Binomial(24) <= 11)


def test_positions_are_found_by_trial():
    table = torch.zeros(7, 2)
    assert cs.extract(lambda ids: parity(ids) + table[torch.arange(ids.shape[1])], **NAMES).max_length == 6


@pytest.mark.parametrize("can_be_copied", [True, False])
def test_the_module_is_left_as_it_was(can_be_copied):
    module = scrambled(Lstm()).train()
    module.out.eval()
    module.lock = None if can_be_copied else threading.Lock()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    model = cs.load_model(module, **NAMES, positions=6)
    logits = model.logits("0110")
    assert cs.extract(model).report["precision"]["evaluated"] == "float32"
    assert [part.training for part in module.modules()] == [True, True, True, True, False]
    assert all(torch.equal(before[name], tensor) for name, tensor in module.state_dict().items())
    if can_be_copied:
        module.out.weight.data += 1
        assert torch.equal(model.logits("0110"), logits)


def test_a_lambda_in_a_module_calls_the_layers_of_the_copy():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.drop = torch.nn.Embedding(3, 2), torch.nn.Dropout(0.5)
            self.steps = lambda ids, table=self.table: self.drop(table(ids))

        def forward(self, ids):
            return self.steps(ids)

    module = Net()  # in training mode, where no two calls agree
    model, wanted = cs.load_model(module, vocab=VOCAB, outputs=["u", "v"]), module.table.weight[1].tolist()
    torch.nn.init.zeros_(module.table.weight)
    assert model.logits("01")[-1].tolist() == wanted and module.drop.training


def test_a_slow_function_is_priced_by_the_clock(monkeypatch):
    elapsed, reached = [0.0], []
    monkeypatch.setattr("time.perf_counter", lambda: elapsed[0])
    for seconds_a_token in 0, 1e-3:

        def slow(ids, each=seconds_a_token):
            elapsed[0] += each * ids.numel()
            return parity(ids)

        report = cs.extract(slow, **NAMES, max_length=13).report
        reached.append((report["covered_length"] == 13, report["capped"]))
    assert reached == [(True, False), (False, True)]


def test_a_function_that_compiles_for_each_batch_size_is_not_priced_by_the_clock(monkeypatch):
    elapsed, shapes = [0.0], set()
    monkeypatch.setattr("time.perf_counter", lambda: elapsed[0])

    def compiling(ids):
        elapsed[0] += ids.shape not in shapes
        shapes.add(ids.shape)
        return parity(ids)

    report = cs.extract(compiling, **NAMES, max_length=13).report
    assert report["covered_length"] == 13 and not report["capped"]


SCRIPT = """
import torch
from helper import NAMES as vocab
outputs, positions = ["reject", "accept"], 6
def model(ids):
    return {}
if __name__ == "__main__":
    raise SystemExit("this is for training")
"""
GOOD = "torch.eye(2)[1 - (ids == 1).cumsum(1) % 2]"


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "own").mkdir(exist_ok=True)
        (tmp_path / "own/helper.py").write_text("NAMES = {'1': 1, '0': 0, '<bos>': 2}")
        (tmp_path / "own/m.py").write_text(SCRIPT.format(body))
        return "own/m.py"

    return write


def test_a_python_file(run, script):
    code, out, _ = run("extract", script(GOOD), "--expect", "zoo:parity")
    assert code == 0 and "called as a black box (it tested as causal)" in out and "prompt <bos>" in out
    assert "helper" not in sys.modules
    assert run("verify", "zoo:parity", "--model", "own/m.py")[0] == 0


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("1 / 0", "raises ZeroDivisionError"),
        ("exit(4)", "raises SystemExit"),
        (f"{GOOD} if len(ids) != 32 else {{}}[0]", "raises KeyError"),
        (f"{GOOD}.transpose(0, 1)", "returns shape [5, 7, 2]"),
        (f"{GOOD}[..., None]", "it must return logits [batch, position, output]"),
        (f"{GOOD}[:, 1:]", "returns shape [7, 4, 2]"),
        (f"{GOOD}.argmax(2)", "whole numbers"),
        (f"{GOOD}.argmax(2, keepdim=True)", "whole numbers"),
        ("None", "returns a NoneType"),
        ("torch.zeros(*ids.shape, 3)", "names 2 outputs, but the model returns 3"),
        (f"{GOOD} * torch.nan", "NaN"),
        (f"{GOOD} + torch.rand(1)", "not deterministic"),
        (f"{GOOD}.cumsum(0)", "other words in the batch"),
        ("(", "SyntaxError"),
    ],
)
def test_bad_functions(refused, script, body, cause):
    assert cause in refused("extract", script(body), "--out", "a.json") and not Path("a.json").exists()


@pytest.mark.parametrize("command", ["extract --certify", "extract --certificate c", "check c"])
def test_what_needs_weights_says_how_to_get_them(refused, script, command):
    name, *rest = command.split()
    assert "from_weights" in refused(name, script(GOOD), *rest)


def test_the_examples_of_an_lstm_and_of_jax():
    lstm = cs.extract(EXAMPLES / "models/lstm.py", expect="zoo:parity", max_length=10)
    assert lstm.expect.ok and lstm.report["model"]["kind"] == "black box"
    in_jax = cs.extract(EXAMPLES / "models/jax_counter.py", expect="zoo:parity", max_length=5)
    assert in_jax.expect.ok and in_jax.report["model"]["causal"]


def test_jax_compiles_a_larger_batch_only_once_it_keeps_coming():
    import jax

    shapes = []
    caller = Caller(jax.jit(lambda ids: shapes.append(ids.shape) or 1.0 * ids[..., None]))
    for rows in [7, 3, 50, 16, *[200] * 50]:
        ids = np.random.default_rng(rows).integers(9, size=(rows, 5))
        assert np.array_equal(caller(ids)[..., 0], ids)
        assert rows == 200 or set(shapes) == {(7, 5)}
    assert set(shapes) == {(7, 5), (256, 5)}


def test_likely_slips_are_warned_of():
    with pytest.raises(cs.Error, match="expected labels are 'accept', 'reject'.*`outputs="):
        cs.extract(cs.load_model(parity, vocab=VOCAB), expect="zoo:parity", max_length=3)
    with pytest.warns(cs.Notice, match="names 2 tokens, from id 0 on, but the module's embedding has 4 rows"):
        cs.load_model(Lstm(), vocab=VOCAB[:2])
    with pytest.warns(cs.Notice, match="own answer is read at mean"):
        cs.extract(untrained(0, 3, read_at="mean"), read_at="first")


def test_a_script_sees_none_of_our_flags_and_its_fault_is_told_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["cachestate", "extract", "--seconds", "3"])
    lines = (
        "import argparse, torch",
        "argparse.ArgumentParser().parse_args()",
        "torch.nn.Linear(1, 1).load_state_dict({})",
    )
    (tmp_path / "m.py").write_text("\n".join(lines))
    with pytest.raises(cs.Error, match="for Linear: Missing key"):
        cs.load_model(tmp_path / "m.py")
    assert len(sys.argv) == 4


def test_the_readmes_own_model(monkeypatch, capsys):
    readme = (EXAMPLES.parent / "README.md").read_text()
    code = readme.split("```python\n")[1].split("```")[0]
    net = runpy.run_path(EXAMPLES / "models/encoder.py")["model"]
    monkeypatch.setitem(sys.modules, "my_code", SimpleNamespace(net=net))
    exec(code.replace("expect=", "max_length=17, expect="), {})  # the same statement, sooner
    printed = capsys.readouterr().out
    assert len(code.splitlines()) == 5 and printed.startswith("The model does not") and printed in readme


@pytest.mark.parametrize(("classes", "names"), [(8, None), (8, list("abcdefgh")), (3, list("012"))])
def test_a_classifier_keeps_all_its_classes(classes, names):
    def counter(ids):
        return F.one_hot((ids == 1).cumsum(1) % classes, classes).float()

    assert cs.extract(counter, vocab=VOCAB[:3], outputs=names, max_length=9, fit="exact").states == classes


def test_markers_are_no_symbols_and_odd_tensors_are_priced():
    table = torch.tensor([[0.0, 0], [1, -1], [0, 0], [0, 0]])
    function = torch.func.vmap(lambda row: table[row].cumsum(0))
    result = cs.extract(function, vocab=["0", "1", "[CLS]", "EOS"], prompt=["[CLS]"], max_length=3)
    assert result.automaton.alphabet == ("0", "1")


def test_a_threshold_within_rounding_is_judged_alike_on_short_words_and_in_the_exhaustive_test():
    logits = torch.tensor([0.36, 0.64, 1e-30]).log()
    threshold = float(logits.double().softmax(0)[0]) - 1e-12
    model = cs.load_model(lambda ids: logits.repeat(*ids.shape, 1), vocab=["0", "1", "<bos>"], positions=13)
    for own in threshold, threshold + 2e-12:
        with pytest.warns(cs.Notice, match="near tie"):
            assert (
                cs.extract(model, labels="support", threshold=own, schedule=Schedule(short_words=16)).exact_length == 12
            )
