"""What a Hugging Face tokenizer's files say: the tokens' names, and which it puts round every text."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachestate.automata.interop import optional
from cachestate.base.errors import Error
from cachestate.base.files import read_text
from cachestate.transformer.checkpoints.settings import read_json

Around = tuple[list[int], list[int]]  # the tokens before a text, and those after it


@dataclass(frozen=True)
class Tokenizer:
    folder: Path
    names: dict[int, str]
    special: set[int]
    around: Around

    @staticmethod
    def in_folder(folder: Path) -> Tokenizer | None:
        try:
            return _fast(folder) if (folder / "tokenizer.json").is_file() else _slow(folder)
        except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
            raise Error("the tokenizer's files hold no vocabulary that can be read") from error

    def encode(self, text: str) -> list[int]:
        if not (self.folder / "tokenizer.json").is_file():
            automatic = optional("transformers", "transformers").AutoTokenizer
            return automatic.from_pretrained(self.folder, trust_remote_code=False).encode(text)
        tokenizer = optional("tokenizers", "transformers").Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        tokenizer.no_padding()  # the file keeps whatever the last batch was encoded with
        tokenizer.no_truncation()
        return tokenizer.encode(text).ids


def _fast(folder: Path) -> Tokenizer:
    content = read_json(folder / "tokenizer.json")
    listed, added = content["model"]["vocab"], content.get("added_tokens") or []
    ids = listed if isinstance(listed, dict) else {name: token for token, (name, _) in enumerate(listed)}
    names = {token: name for name, token in ids.items()} | {token["id"]: token["content"] for token in added}
    special = {token["id"] for token in added if token.get("special")}
    return Tokenizer(folder, names, special, _around(content.get("post_processor") or {}))


def _around(processor: dict[str, Any]) -> Around:
    if "cls" in processor:  # BERT's and RoBERTa's
        return [processor["cls"][1]], [processor["sep"][1]]
    before: list[int] = []
    after: list[int] = []
    for inner in processor.get("processors", []):
        first, last = _around(inner)
        before, after = first + before, after + last
    side = before
    for piece in processor.get("single", []):
        if "Sequence" in piece:
            side = after
        else:
            side += processor["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    return before, after


def _slow(folder: Path) -> Tokenizer | None:
    """GPT-2's `vocab.json`, or BERT's `vocab.txt`."""
    if (folder / "vocab.txt").is_file():
        text = read_text(folder / "vocab.txt").rstrip(" \t\n")
        lines = [line.rstrip(" \t") for line in text.split("\n")]  # other blanks, such as U+2028, can be tokens
        start, end = ([lines.index(name)] if name in lines else [] for name in ("[CLS]", "[SEP]"))
        special = {token for token, name in enumerate(lines) if name in ("[PAD]", "[UNK]", "[MASK]")}
        return Tokenizer(folder, dict(enumerate(lines)), {*special, *start, *end}, (start, end))
    files = [folder / name for name in ("vocab.json", "added_tokens.json") if (folder / name).is_file()]
    # A file that holds a list is for --vocab, and no tokenizer's.
    tables = [read_json(path) for path in files if not read_text(path).lstrip().startswith("[")]
    ids = {name: int(token) for table in tables for name, token in table.items()}
    if not ids:
        return None
    options = read_json(folder / "tokenizer_config.json") if (folder / "tokenizer_config.json").is_file() else {}
    start_name = options.get("bos_token", "<|endoftext|>")
    start_name = start_name["content"] if isinstance(start_name, dict) else start_name
    start = [ids[start_name]] if options.get("add_bos_token") else []
    return Tokenizer(folder, {token: name for name, token in ids.items()}, set(), (start, []))
