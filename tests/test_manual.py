"""The tutorials work as they are written, and the manual's links lead somewhere."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import transformers as hf
from language_models import tiny
from tokenizers.pre_tokenizers import ByteLevel

ROOT = Path(__file__).parent.parent
TUTORIALS = sorted((ROOT / "docs" / "tutorials").glob("*.md"))
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md"), *(ROOT / "examples").rglob("*.md")]

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")


def test_the_readme_lists_a_tutorial_for_each_job():
    assert len(TUTORIALS) == 6 and all(
        f"docs/tutorials/{page.name}" in (ROOT / "README.md").read_text() for page in TUTORIALS
    )


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_a_tutorial(page, run, tmp_path, monkeypatch):
    """Files are saved, commands give the stated exit codes, and the first line of each quoted output is printed."""
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    if "gpt2" in page.read_text():  # a folder of that name takes the place of the download
        tiny("gpt2", vocab_size=256, n_positions=256).save_pretrained("openai-community/gpt2")
        vocab = {name: token for token, name in enumerate(sorted(ByteLevel.alphabet()))}
        hf.GPT2Tokenizer(vocab=vocab, merges=[], unk_token="!", bos_token="!", eos_token="!").save_pretrained(
            "openai-community/gpt2"
        )
    printed, commands = [], 0
    for before, language, code in re.findall(r"([^\n]*)\n\n```(\w+)\n(.*?)(?=```)", page.read_text(), re.DOTALL):
        if saved := re.search(r"Save (?:this|it) as `(.*)`:$", before):
            Path(saved[1]).write_text(code)
        elif language == "python":
            exec(code, {})
        elif language == "text":
            assert code.splitlines()[0] in printed
        for line in code.splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line, comments=True)
            if program == "python":
                runpy.run_path(*arguments, run_name="__main__")
                continue
            status, out, err = run(*arguments)
            assert program == "cachestate" and status == int(line.partition("# exits with ")[2] or 0), out + err
            printed, commands = printed + out.splitlines(), commands + 1
    assert commands >= 2


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
