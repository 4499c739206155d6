"""Language models that transformers runs, against its own plain passes over each word's whole text."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from language_models import FAMILIES, LETTERS, TASK, merging_tokenizer, plain_scores, tiny, words_of
from tokenizers import processors

import cachestate as cs
from cachestate.evaluation import run_of
from cachestate.verification.schedule import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
TOKENIZER = merging_tokenizer()
QUICK = Schedule(seconds=1, expect_seconds=1, samples=20)
ONES = cs.Automaton.from_function(
    alphabet="012", start=0, step=lambda state, symbol: (state + (symbol == "1")) % 2, label=lambda state: state == 0
)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def evaluated(model, task=TASK, max_length=4, **options):
    options = ({} if isinstance(model, Path) else {"tokenizer": TOKENIZER}) | options
    return cs.evaluate(model, ONES, task=task, max_length=max_length, schedule=QUICK, **options)


def largest_gap(evaluation, module, task, lengths):
    """Between the scores on which the run rests and those of plain passes."""
    backend, gaps = run_of(evaluation).backend.exact, []
    for length in lengths:
        words = words_of(task, [length])
        scores = backend.word_logits(np.array([[*map(int, word)] for word in words], np.int32).reshape(len(words), -1))
        gaps += [
            float((row - plain_scores(module, TOKENIZER, task, word)).abs().max()) for word, row in zip(words, scores)
        ]
    return max(gaps)


def wrong_words(module, task, lengths):
    labels = [*task["outputs"]]
    said = {word: labels[plain_scores(module, TOKENIZER, task, word).argmax()] for word in words_of(task, lengths)}
    return [word for word, label in said.items() if label != ONES.label(word)]


def saved(module, folder, tokenizer=TOKENIZER):
    module.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return folder


def test_the_tokenizer_merges_across_symbols():
    assert [len(TOKENIZER.tokenize(text)) for text in ("a", "b", "ab", "aba", "b cc", "b cc s")] == [1, 1, 1, 1, 4, 5]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_words_logits_are_those_of_a_plain_pass(family, device, tmp_path):
    module = tiny(family)
    evaluation = evaluated(saved(module, tmp_path), device=device, lengths="0-4")
    assert evaluation.report["model"]["backend"] == "transformers"
    assert run_of(evaluation).backend.merges_prefixes == (family != "rwkv")  # whose state is not a cache of the library
    assert largest_gap(evaluation, module, TASK, range(5)) < 2e-4
    wrong = wrong_words(module, TASK, range(5))
    assert [row.wrong for row in evaluation.accuracy] == [sum(len(word) == n for word in wrong) for n in range(5)]
    assert evaluation.counterexample in wrong and len(evaluation.counterexample) == len(wrong[0])


@pytest.mark.parametrize("family", ["qwen3, YaRN", "gemma2, soft caps", "mamba"])
@pytest.mark.parametrize(
    "changes",
    [
        {"chat": True},
        {"feedback": True},
        {"chat": True, "feedback": True},
        {"outputs": {"accept": " yes", "reject": "no?"}},
        {"outputs": {"accept": " yes", "reject": "no"}, "feedback": True},
    ],
    ids=str,
)
def test_chat_feedback_and_long_answers(family, changes):
    module, task = tiny(family, 1), TASK | changes
    evaluation = evaluated(module, task, max_length=3)
    assert largest_gap(evaluation, module, task, range(int("feedback" in task), 4)) < 2e-4
    text = evaluation.expect.counterexample_text
    ids = torch.tensor([TOKENIZER.encode(text, add_special_tokens="chat" not in task)])
    if "outputs" not in changes:  # then the pasted text gives the wrong answer in one pass
        logits = module(ids).logits[0, -1, TOKENIZER.convert_tokens_to_ids([" y", "no"])]
        assert [*task["outputs"]][logits.argmax()] == evaluation.expect.model_label


@pytest.mark.parametrize("family", ["olmo2", "mamba"])
def test_little_memory_changes_no_logit(family):
    module = tiny(family)
    assert largest_gap(evaluated(module, memory=5e-4), module, TASK, [4]) < 2e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["gpt2", "olmo2", "mixtral, experts", "mamba"])
def test_a_verdict_in_half_precision_is_that_of_the_models_own_pass(family, dtype, device):
    module = tiny(family).to(device, dtype)
    said = {word: plain_scores(module, TOKENIZER, TASK, word) for word in words_of(TASK, range(4))}
    label = {word: [*TASK["outputs"]][scores.argmax()] for word, scores in said.items()}
    truth = cs.Automaton.from_function(alphabet="012", start=(), step=lambda w, s: (*w, s)[:4], label=label.get)
    evaluation = cs.evaluate(module, truth, task=TASK, tokenizer=TOKENIZER, max_length=3)
    assert evaluation.counterexample is None and str(dtype).removeprefix("torch.") in evaluation.statement
    assert evaluation.ok or "tie" in evaluation.expect.reason


def test_a_live_model_is_neither_copied_nor_changed():
    module = tiny("phi", resid_pdrop=0.5).train()
    evaluation = evaluated(module)
    assert run_of(evaluation).backend.exact.methods[0].forward.model.module is module
    assert all(part.training for part in module.modules()) and type(module.lm_head) is torch.nn.Linear
    assert largest_gap(evaluation, module.eval(), TASK, [3]) < 2e-4


def test_a_model_that_was_loaded_by_name_brings_its_tokenizer(tmp_path):
    module = hf.AutoModelForCausalLM.from_pretrained(saved(tiny("olmo2"), tmp_path))
    assert cs.evaluate(module, ONES, task=TASK, max_length=3).counterexample == wrong_words(module, TASK, range(4))[0]


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["q_proj", "lm_head"]])
def test_adapters(tmp_path, targets):
    base = hf.AutoModelForCausalLM.from_pretrained(saved(tiny("olmo2"), tmp_path / "base"))
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(base, settings).eval()
    for model in adapted, saved(adapted, tmp_path / "adapter"):
        evaluation = evaluated(model)
        assert run_of(evaluation).backend.merges_prefixes and largest_gap(evaluation, adapted, TASK, [3]) < 2e-4


def test_a_learned_prompt_is_run_in_plain_passes():
    adapted = peft.get_peft_model(tiny("olmo2"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    evaluation = evaluated(adapted.eval())
    assert not run_of(evaluation).backend.merges_prefixes and largest_gap(evaluation, adapted, TASK, [3]) < 2e-4


def test_a_hook_sees_whole_texts():
    module = tiny("olmo2")
    module.model.layers[0].register_forward_hook(lambda _, __, output: output * (1 + (output.shape[1] == 12)))
    assert largest_gap(evaluated(module), module, TASK, range(5)) < 2e-4


def test_a_cache_that_differs_from_the_plain_pass_is_not_used():
    module = tiny("olmo2", is_causal=False)
    evaluation = evaluated(module)
    assert not evaluation.report["model"]["causal"] and largest_gap(evaluation, module, TASK, range(4)) < 2e-4


def test_single_tokens_without_a_task(tmp_path):
    module = tiny("mamba")
    result = cs.extract(saved(module, tmp_path), alphabet=["a", "b"], max_length=6, fit="exact")
    assert (result.report["model"]["backend"], result.exact_length) == ("transformers", 6)
    for word in words_of({"symbols": "ab"}, range(7)):
        logits = module(torch.tensor([[0, *map(LETTERS.index, word)]])).logits[0, -1, 2:4]
        assert result.automaton.label(word) == "ab"[logits.argmax()]


def test_probabilities_of_symbols_of_several_tokens():
    module, symbols = tiny("olmo2"), {"0": "q?", "1": "ss"}
    task = {"prompt": "c:", "symbols": symbols}
    fair = cs.Automaton(["0", "1"], [[0, 0]], ["coin"], emissions={"coin": [0.5, 0.5]})
    distance = cs.evaluate(module, fair, task=task, tokenizer=TOKENIZER, max_length=3).expect.distance
    scores = plain_scores(module, TOKENIZER, task | {"outputs": symbols}, distance.worst_word)
    assert distance.max_tv == pytest.approx(abs(float(scores.softmax(0)[0]) - 0.5), abs=1e-4)
    for fit in "probabilistic", "hidden":
        result = cs.extract(module, task=task, tokenizer=TOKENIZER, max_length=5, fit=fit, schedule=Schedule(seconds=3))
        assert result.report["model"]["backend"] == "transformers" and result.statement


def test_workers_load_the_weights_themselves(tmp_path):
    from distributed import LocalCluster

    folder = saved(tiny("olmo2", hidden_size=256, intermediate_size=1024), tmp_path)
    alone = evaluated(folder, lengths="0-4")
    assert len(pickle.dumps(run_of(alone).backend)) < (folder / "model.safetensors").stat().st_size / 20
    cluster = LocalCluster(n_workers=1, threads_per_worker=2, processes=False, dashboard_address=None)
    with cluster, warnings.catch_warnings(action="error", category=cs.Notice):  # a failed worker would give a warning
        shared = evaluated(folder, lengths="0-4", scheduler=cluster.scheduler_address)
    assert shared.accuracy == alone.accuracy and shared.counterexample == alone.counterexample


def test_a_live_model_gets_the_prompt_of_its_folder(tmp_path):
    tokenizer = merging_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single="$A")
    tokenizer.eos_token = "<s>"  # as in GPT-2, whose start token is also its end token, and is not added
    folder = saved(tiny("olmo2", eos_token_id=0), tmp_path, tokenizer)
    for model in folder, hf.AutoModelForCausalLM.from_pretrained(folder):
        assert cs.extract(model, alphabet=["a", "b"], max_length=2).report["settings"]["prompt"] == []
