"""Pretrained language models on the ready tasks, and the prefix tree beside plain batches. It downloads 0.8 GB."""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import torch
import transformers as hf
from harness import ROOT, header, isolated, row, timed

import cachestate as cs
from cachestate.automata.words import all_words
from cachestate.evaluation import run_of

TASKS = ROOT / "examples" / "tasks"
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
LAMP = tomllib.loads((TASKS / "lamp.toml").read_text())
DEPTHS = 8, 10  # the second shows that memory stays flat
PLAIN_ROWS = 32  # larger batches are no faster on two cores
BILLION = {"hidden_size": 2048, "num_hidden_layers": 16, "intermediate_size": 8192, "num_attention_heads": 32}


def model_and_tokenizer(device: str) -> tuple:
    """SmolLM2 in float32, or on a GPU a random Llama of a billion weights in bfloat16."""
    if device == "cpu":
        module = hf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    else:
        config = hf.LlamaConfig(vocab_size=49152, num_key_value_heads=8, **BILLION)
        module = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()
    return module, hf.AutoTokenizer.from_pretrained(SMOL)


def by_tree(depth: int, device: str) -> tuple[list[torch.Tensor], float]:
    """Time a whole `evaluate`, with its check against plain passes and its verdict, and return the logits by length."""
    module, tokenizer = model_and_tokenizer(device)
    options = {"task": LAMP, "tokenizer": tokenizer, "max_length": depth, "lengths": range(depth + 1)}
    cs.evaluate(module, TASKS / "lamp.dot", **options | {"max_length": 1, "lengths": [1]})  # imports and first calls
    evaluation, seconds = timed(lambda: cs.evaluate(module, TASKS / "lamp.dot", **options))
    assert [row.words for row in evaluation.accuracy] == [2**length for length in range(depth + 1)]
    backend = run_of(evaluation).backend.exact
    return [backend.word_logits(all_words(2, length)) for length in range(depth + 1)], seconds


@torch.no_grad()
def by_plain_batches(depth: int, device: str) -> tuple[list[torch.Tensor], float]:
    """The usual script: each word's whole text, in batches of one number of tokens, and the last position's logits."""
    module, tokenizer = model_and_tokenizer(device)
    answers = [tokenizer.encode(text)[0] for text in LAMP["outputs"].values()]
    module(torch.tensor([answers], device=device))  # the first call is not timed on either side
    started, found = time.perf_counter(), {}
    words = [[*itertools.product(LAMP["symbols"].values(), repeat=length)] for length in range(depth + 1)]
    ids = {word: tokenizer.encode(LAMP["prompt"] + "".join(word) + LAMP["suffix"]) for word in itertools.chain(*words)}
    for _, group in itertools.groupby(sorted(ids, key=lambda word: len(ids[word])), lambda word: len(ids[word])):
        while batch := [*itertools.islice(group, PLAIN_ROWS if device == "cpu" else None)]:
            tokens = torch.tensor([ids[word] for word in batch], device=device)
            found |= zip(batch, module(tokens, logits_to_keep=1, use_cache=False).logits[:, -1, answers].cpu())
    return [torch.stack([found[word] for word in level]) for level in words], time.perf_counter() - started


def command(*arguments: object) -> tuple[float, float, str]:
    """Run the command line, and return its seconds, its peak memory in MB, and its output."""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "cachestate", *map(str, arguments)], stdout=subprocess.PIPE, text=True
    ) as child:
        output, usage = child.stdout.read(), os.wait4(child.pid, 0)[2]
    return time.perf_counter() - started, usage.ru_maxrss / 1000, output


def main() -> None:
    header("Device", "Depth", "Words", "Tree s", "Peak MB", "Plain batches s", "Peak MB", "Ratio", "Largest gap")
    for device in ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]:
        for depth in DEPTHS:
            (ours, seconds), peak = isolated(by_tree, depth, device)
            cells: tuple = ("-",) * 4
            if depth == DEPTHS[0]:
                (theirs, plain_seconds), plain_peak = isolated(by_plain_batches, depth, device)
                gap = max(float((one - other).abs().max()) for one, other in zip(ours, theirs))
                cells = plain_seconds, plain_peak, plain_seconds / seconds, gap
            row(device, depth, 2 ** (depth + 1) - 1, seconds, peak, *cells)

    print()
    header("Model", "Task", "Seconds", "Peak MB", "Shortest wrong word", "Accuracy (best constant) by length")
    with tempfile.TemporaryDirectory() as folder:
        for (model, chat), name in itertools.product(
            [(GPT2, False), (SMOL, False), (SMOL, True)], ["lamp", "cups", "quotes"]
        ):
            task, report = Path(folder, "task.toml"), Path(folder, "report.json")
            task.write_text(
                f"chat = {str(chat).lower()}\n" + re.sub("(?m)^chat.*", "", (TASKS / f"{name}.toml").read_text())
            )
            seconds, peak, _ = command(
                "evaluate", model, "--task", task, "--expect", TASKS / f"{name}.dot", "--report", report
            )
            verdict = json.loads(report.read_text())["expect"]
            rates = [
                f"{rate['length']}: {rate['share']:.0%} ({rate['constant']:.0%})"
                + f" of {rate['samples']} drawn" * bool(rate["samples"])
                for rate in verdict["agreement"]
                if rate["length"] in (1, 2, 4, 8, 16)
            ]
            wrong = (
                "none" if verdict["counterexample"] is None else " ".join(verdict["counterexample"]) or "the empty word"
            )
            row(model.split("/")[1] + ", chat" * chat, name, seconds, peak, wrong, ", ".join(rates))
