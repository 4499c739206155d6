"""Task files: reading them, proofs for token lists, feedback, and the commands that take them."""

import copy
import csv
import itertools
import json
import random
from pathlib import Path

import pytest
import torch
import transformers as hf
from language_models import TASK, merging_tokenizer, plain_scores, tiny, words_of

import cachestate as cs
from cachestate.automata.substitution import Substitution
from cachestate.tasks.task_file import read_task

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
ROOT = Path(__file__).parent.parent
SCRATCHPAD = ROOT.parent / "shared" / "models" / "scratchpad"
VOCAB = ["0", "1", "E", "O", "<bos>"]
PARITY = {"prompt": ["<bos>"], "feedback": True, "symbols": {"0": ["0"], "1": ["1"]}}
PARITY["outputs"] = {"accept": ["E"], "reject": ["O"]}
TOML = """prompt = "ca:"
suffix = " s:"

[symbols]
0 = "a"
1 = "b cc"

[outputs]
accept = " y"
reject = "no"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("olmo")
    tiny("olmo2").save_pretrained(path)
    merging_tokenizer().save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def scratchpad():
    """A GPT-2 that is trained to write the parity after each of 6 symbols."""
    torch.manual_seed(0)
    config = hf.GPT2Config(vocab_size=5, n_positions=12, n_embd=16, n_layer=2, n_head=2, bos_token_id=4, eos_token_id=4)
    module = hf.GPT2LMHeadModel(config).eval()
    bits = torch.tensor([*itertools.product([0, 1], repeat=6)])
    answers = 2 + bits.cumsum(1) % 2
    ids = torch.nn.functional.pad(torch.stack([bits, answers], 2).flatten(1)[:, :-1], (1, 0), value=4)
    optimiser = torch.optim.Adam(module.parameters(), 5e-3)
    for _ in range(2000):
        loss = torch.nn.functional.cross_entropy(module(ids).logits[:, 1::2].transpose(1, 2), answers)
        if loss < 2e-3:
            return module
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    raise AssertionError("the model did not learn")


@torch.no_grad()
def generated_wrong_words(module, longest):
    """The shortest wrong words, by a plain loop that writes the model's own answers."""
    ids, words = torch.tensor([[4]]), [()]
    for _ in range(longest):
        words = [(*word, bit) for word in words for bit in "01"]
        ids = torch.cat([ids.repeat_interleave(2, 0), torch.tensor([[int(word[-1])] for word in words])], 1)
        answers = torch.cat([module(rows).logits[:, -1, 2:4].argmax(1) for rows in ids.split(2048)])
        if wrong := [word for word, odd in zip(words, answers.tolist()) if odd != word.count("1") % 2]:
            return wrong
        ids = torch.cat([ids, 2 + answers[:, None]], 1)
    return []


def with_flaw(module, position, seed):
    flawed = copy.deepcopy(module)
    row = flawed.transformer.wpe.weight.data[position]
    row += 3 * row.norm() * torch.randn(len(row), generator=torch.Generator().manual_seed(seed)) / len(row) ** 0.5
    return flawed


def test_feedback_is_proved_and_its_certificate_checks(scratchpad):
    evaluation = cs.evaluate(scratchpad, "zoo:parity", task=PARITY, vocab=VOCAB, certify=True)
    assert evaluation.ok and evaluation.exact_length == evaluation.expect.certified_length == 6
    assert evaluation.report["model"]["backend"] == "native" and not generated_wrong_words(scratchpad, 6)
    checked = cs.check(cs.load_model(scratchpad, vocab=VOCAB), evaluation.certificate)
    assert checked.ok and "up to 6 symbols with feedback" in checked.message
    assert cs.extract(scratchpad, task=PARITY, vocab=VOCAB, expect="zoo:parity").expect.isomorphic


@pytest.mark.parametrize(
    "change",
    [
        {"length": 7, "image_length": 7},
        {"feedback": False},
        {"symbols": {"0": ["1"], "1": ["0"]}},
        {"symbols": {"0": [], "1": ["1"]}},
        {"outputs": {"accept": "O", "reject": "E"}},
        {"outputs": {"accept": "E"}},
        {"automaton": {"alphabet": ["0", "1"], "start": 0, "delta": [[0, 1], [1, 1]], "labels": ["accept", "reject"]}},
        {"automaton": None},
    ],
    ids=str,
)
def test_a_forged_task_in_a_certificate_is_rejected(scratchpad, change):
    certificate = cs.evaluate(scratchpad, "zoo:parity", task=PARITY, vocab=VOCAB, certify=True).certificate
    forged = certificate | {"task": certificate["task"] | change}
    assert not cs.check(cs.load_model(scratchpad, vocab=VOCAB), forged).ok


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("way", ["converted", "library", "function"])
def test_a_planted_flaw_gives_the_word_of_a_generation_loop(scratchpad, seed, way):
    flawed = with_flaw(scratchpad, 7 + seed, seed)
    if way == "library":  # a change that no conversion follows
        flawed.transformer.h[0].mlp.act = torch.nn.Mish()
    wrong = generated_wrong_words(flawed, 6)
    model = cs.load_model((lambda ids: flawed(ids).logits) if way == "function" else flawed, vocab=VOCAB, positions=12)
    evaluation = cs.evaluate(model, "zoo:parity", task=PARITY)
    backend = {"converted": "native", "library": "transformers", "function": "callable"}[way]
    assert evaluation.report["model"]["backend"] == backend
    assert evaluation.counterexample == (wrong[0] if wrong else None)
    assert evaluation.exact_length == (len(wrong[0]) - 1 if wrong else 6)


@pytest.mark.skipif(not SCRATCHPAD.exists(), reason="the checkpoint is not here")
def test_the_published_scratchpad():
    evaluation = cs.evaluate(SCRATCHPAD, "zoo:parity", task=PARITY, vocab=VOCAB, lengths=[2])
    assert evaluation.ok and evaluation.exact_length == 16
    flawed = with_flaw(hf.AutoModelForCausalLM.from_pretrained(SCRATCHPAD), 20, 0)
    wrong = generated_wrong_words(flawed, 16)
    assert cs.evaluate(flawed, "zoo:parity", task=PARITY, vocab=VOCAB).counterexample == wrong[0]


def test_symbols_of_different_lengths_are_proved_by_their_number():
    """Parity of the ones, where "x" is 11 and so changes nothing, and "y" is 1."""
    model = cs.compile("zoo:parity", max_length=12)
    task = {"prompt": ["<bos>"], "symbols": {"x": ["1", "0", "1"], "y": ["1"]}}
    task["outputs"] = {"even": ["accept"], "odd": ["reject"]}
    truth = cs.Automaton("xy", [[0, 1], [1, 0]], ["even", "odd"])
    evaluation = cs.evaluate(model, truth, task=task, certify=True)
    assert evaluation.ok and evaluation.expect.certified_length == 4 and cs.check(model, evaluation.certificate).ok
    wrong = cs.Automaton("xy", [[0, 1], [1, 2], [2, 2]], ["even", "odd", "even"])
    evaluation = cs.evaluate(model, wrong, task=task, certify=True)
    assert (evaluation.counterexample, evaluation.expect.certified_length) == (("y", "y", "y"), 2)
    assert evaluation.expect.counterexample_text == "<bos> 1 1 1" and cs.check(model, evaluation.certificate).ok


@pytest.mark.parametrize("seed", range(40))
def test_an_image_labels_just_the_tokens_of_words(seed):
    rng = random.Random(seed)
    delta = [[rng.randrange(3) for _ in "ab"] for _ in range(3)]
    automaton = cs.Automaton("ab", delta, ["p", "q", rng.choice(["p", None])])
    spellings = {symbol: tuple(rng.choices("xy", k=rng.randint(1, 2))) for symbol in "ab"}
    substitution, expected = Substitution(spellings, {"p": "P", "q": "Q"}, feedback=seed % 2 == 1), {}
    for word in words_of({"symbols": "ab"}, range(substitution.feedback, 4)):
        written = [automaton.label(word[:end]) if substitution.feedback and end else "" for end in range(len(word))]
        for answers in itertools.product(*(["P", "Q"] if label is None else [label.upper()] for label in written)):
            tokens = "".join(answer + "".join(spellings[symbol]) for answer, symbol in zip(answers, word))
            expected.setdefault(tokens, set()).update(filter(None, [automaton.label(word)]))
    try:
        image = substitution.image(automaton, 3)
    except cs.Error:
        assert spellings["a"] == spellings["b"] or any(len(labels) > 1 for labels in expected.values())
        return
    for tokens in words_of({"symbols": image.alphabet}, range(min(substitution.token_counts(3)[-1], 6) + 1)):
        labels = expected.get("".join(tokens), set())
        assert {image.label(tokens)} - {None} == {label.upper() for label in labels}
        assert not labels or automaton.label(substitution.preimage(automaton, tokens)) in labels


def test_a_classifier_takes_text():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = hf.BertConfig(vocab_size=24, initializer_range=1.0, id2label={0: "no", 1: "yes"}, **sizes)
    module, tokenizer = hf.BertForSequenceClassification(config).eval(), merging_tokenizer()
    task = {"prompt": "c:", "symbols": TASK["symbols"], "outputs": {"N": "no", "Y": "yes"}}
    result = cs.extract(module, task=task, tokenizer=tokenizer, max_length=3, fit="exact")
    for word in words_of(task, range(4)):
        ids = tokenizer.encode("c:" + "".join(task["symbols"][symbol] for symbol in word))
        assert result.automaton.label(word) == "NY"[module(torch.tensor([ids])).logits.argmax()]


def test_the_command_line_prints_the_failing_text(run, folder):
    Path("task.toml").write_text(TOML)
    code, out, _ = run(
        "evaluate", folder, "--task", "task.toml", "--expect", "zoo:parity", "--max-length", 4, "--report", "r.json"
    )
    report = json.loads(Path("r.json").read_text())
    text = "ca:" + "".join({"0": "a", "1": "b cc"}[symbol] for symbol in report["expect"]["counterexample"]) + " s:"
    assert code == 1 and f"\n{text}\n" in out and "best constant" in out
    assert report["settings"]["task"]["suffix"] == " s:" and report["expect"]["counterexample_text"] == text
    assert run("extract", folder, "--task", "task.toml", "--max-length", 4, "--fit", "exact", "--out", "a.json")[0] == 0
    task = report["settings"]["task"] | {"question": ""}
    for word in words_of(task, range(5)):
        scores = plain_scores(tiny("olmo2"), merging_tokenizer(), task, word)
        assert cs.load_automaton("a.json").label(word) == ["accept", "reject"][scores.argmax()]


def test_the_failing_text_of_a_mixed_task_has_no_added_space(folder):
    task = TASK | {"prompt": ["<s>", "c"], "symbols": {"0": "a", "1": "b"}}
    verdict = cs.evaluate(folder, "zoo:parity", task=task, max_length=4).expect
    assert verdict.counterexample_text == "<s>c" + "".join(task["symbols"][s] for s in verdict.counterexample) + "? s:"


@pytest.mark.parametrize(
    ("suffix", "answers", "cause"),
    [
        (" s:a", "bc", "merges the answer 'b'"),
        (" s: ", "yq", "ends in a space"),
        (" s: ", [" y", " q"], "ends in a space"),
    ],
)
def test_an_answer_that_is_cut_off_its_token_gets_one_note(folder, suffix, answers, cause):
    task = TASK | {
        "suffix": suffix,
        "symbols": {"0": "a", "1": "b"},
        "outputs": dict(zip(["accept", "reject"], answers)),
    }
    with pytest.warns(cs.Notice) as notes:
        cs.evaluate(folder, "zoo:parity", task=task, max_length=1)
    assert sum(cause in str(note.message) for note in notes) == 1


def test_a_sweep_is_not_continued_with_an_edited_task(run, refused, folder):
    Path("task.toml").write_text(TOML)
    command = "sweep", folder, "--task", "task.toml", "--expect", "zoo:parity", "--max-length", 3, "--workers", 0
    assert run(*command, "--out", "t.csv")[0] != 2
    assert [row["status"] for row in csv.DictReader(Path("t.csv").read_text().splitlines())] == ["differs"]
    Path("task.toml").write_text(TOML.replace("ca:", "c:"))
    assert "t.csv" in refused(*command, "--out", "t.csv")


@pytest.mark.parametrize("content", [b"\xef\xbb\xbf" + TOML.encode(), TOML.replace("\n", "\r\n").encode()])
def test_a_file_as_windows_saves_it(folder, tmp_path, content):
    (tmp_path / "task.toml").write_bytes(content)
    settings = cs.evaluate(folder, "zoo:parity", task=tmp_path / "task.toml", max_length=1).report["settings"]
    assert settings["task"]["symbols"] == {"0": "a", "1": "b cc"} and settings["task"]["prompt"] == "ca:"


@pytest.mark.parametrize(
    ("old", "new", "flags", "cause"),
    [
        ('"no"', '" y"', [], "the answers accept and reject have the same tokens"),
        ('"ca:"', "“ca:”", [], "straight quotes"),
        ('"ca:"', '"c\xa0a:"', [], "no-break space"),
        ("prompt", "```toml\nprompt", [], "Markdown fence"),
        ("prompt", "promt", [], "write prompt"),
        ("prompt", 'chat = "true"\nprompt', [], "true or false"),
        ('reject = "no"', 'reject = "no"\nchat = true', [], "move it to the top"),
        ('reject = "no"', 'reject = "no"\nquestion = "?"', [], "move it to the top"),
        ('reject = "no"', "", [], "at least two answers"),
        ('"a"', '""', [], "is empty"),
        ('"a"', '["z"]', [], "'z'"),
        ('"a"', '"Z"', [], "no tokens for"),
        ('"a"', "3", [], "symbols.0 must be text"),
        ('"ca:"', '"' + "c" * 100 + '"', [], "96 positions"),
        ("", "", ["--max-length", 50], "past the model's positions"),
        ("", "", ["--lengths", 50], "positions hold"),
        ("", "", ["--alphabet", "a,b"], "leave out --alphabet"),
        ("", "", ["--certify"], "lists of token names"),
        ("", "", ["--report", "task.toml"], "also an input"),
    ],
)
def test_bad_tasks_are_refused_before_the_weights_are_read(refused, folder, tmp_path, old, new, flags, cause):
    hollow = tmp_path / "hollow"
    hollow.mkdir()
    for file in folder.glob("*.j*"):
        (hollow / file.name).write_bytes(file.read_bytes())
    Path("task.toml").write_text(TOML.replace(old, new, 1))
    assert cause in refused("evaluate", hollow, "--task", "task.toml", "--expect", "zoo:parity", *flags)


@pytest.mark.parametrize(
    ("tokenizer", "settings", "addition", "cause"),
    [
        (None, {}, "", "no tokenizer"),
        (merging_tokenizer(chat=None), {}, "chat = true\n", "no chat template"),
        (merging_tokenizer(chat="{{ raise_exception('no') }}"), {}, "chat = true\n", "chat template fails"),
        (merging_tokenizer(), {"hidden_size": 2**17, "intermediate_size": 2**22}, "", "GB of memory are free"),
        (merging_tokenizer(), {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "", "needs remote code"),
    ],
)
def test_unsuitable_models_are_refused_without_their_weights(refused, folder, tokenizer, settings, addition, cause):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    if tokenizer is not None:
        tokenizer.save_pretrained("model")
    Path("task.toml").write_text(addition + TOML)
    assert cause in refused("evaluate", "model", "--task", "task.toml", "--expect", "zoo:parity")


@pytest.mark.parametrize(
    ("old", "new", "cause"), [("1 =", "x =", "[symbols]"), ('accept = " y"\nreject', 'y = " y"\nn', "[outputs]")]
)
def test_the_tasks_names_must_be_the_specifications(refused, folder, old, new, cause):
    Path("task.toml").write_text(TOML.replace(old, new))
    assert cause in refused("evaluate", folder, "--task", "task.toml", "--expect", "zoo:parity")


@pytest.mark.parametrize("name", ["lamp", "cups", "quotes"])
def test_the_ready_tasks_fit_their_automata(name):
    """With a model of characters that has one token for each byte."""
    tokenizer, path = hf.ByT5Tokenizer(), ROOT / "examples" / "tasks" / name
    module = tiny("olmo2", vocab_size=len(tokenizer), max_position_embeddings=400)
    evaluation = cs.evaluate(
        module, path.with_suffix(".dot"), task=path.with_suffix(".toml"), tokenizer=tokenizer, max_length=2
    )
    assert [row.length for row in evaluation.accuracy if row.words][-2:] == [1, 2]


def test_a_function_that_returns_probabilities_is_read_as_such():
    task = {
        "symbols": {"0": ["a", "a"], "1": ["b"]},
        "prompt": ["a"],
        "outputs": {"reject": "reject", "accept": "accept"},
    }
    model = cs.load_model(lambda ids: torch.sigmoid(3.0 - 6 * ((ids == 1).sum(1) % 2)), vocab=["a", "b"])
    assert cs.evaluate(model, "zoo:parity", task=task, max_length=4).ok
    with pytest.raises(cs.Error, match="the model has no tokenizer"):
        cs.evaluate(model, "zoo:parity", task=task | {"prompt": "text"})


def test_a_support_of_long_answers_needs_a_threshold(folder):
    with pytest.raises(cs.Error, match="threshold"):
        cs.extract(folder, task={"prompt": "c", "symbols": {"0": "q?", "1": "ss"}}, labels="support")


def test_a_scripts_own_tokenizer_is_left_alone(run):
    Path("m.py").write_text("tokenizer = object()\nvocab = ['0', '1']\nmodel = lambda ids: 1.0 - 2 * ids\n")
    assert run("extract", "m.py", "--max-length", 4)[0] == 0


def test_accents_are_read_alike_however_they_were_stored(tmp_path):
    (path := tmp_path / "task.toml").write_text('[symbols]\na = "e\u0301"\nb = "e\\u0301"\n', encoding="utf-8")
    assert read_task(path).symbols == {"a": "\xe9", "b": "e\u0301"}
