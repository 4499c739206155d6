"""What a folder's tokenizer gives, as transformers loads it: the tokens' names, and those that it puts round a text."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cachestate.models.checkpoints.huggingface import token_ids_of
from cachestate.models.checkpoints.settings import Settings, read_json
from cachestate.models.config import Config
from cachestate.models.tokens import with_roles
from cachestate.util.errors import Error, first_line, warn
from cachestate.util.files import read_text

# With none of these files, AutoTokenizer would make up an empty tokenizer for the architecture.
FILES = "tokenizer.json", "tokenizer.model", "spiece.model", "vocab.txt", "merges.txt"
BERT_MARKERS = "[CLS]", "[SEP]", "[PAD]", "[UNK]", "[MASK]"


@dataclass(frozen=True)
class Tokenizer:
    names: dict[int, str]
    special: frozenset[int] = frozenset()
    before: tuple[int, ...] = ()  # the tokens that it puts in front of every text
    after: tuple[int, ...] = ()
    encode: Callable[[str], list[int]] | None = None

    @staticmethod
    def in_folder(folder: Path, tokens: int) -> Tokenizer | None:
        """For a model of so many tokens. None if the folder has no tokenizer, or that of a larger model."""
        try:
            if (folder / "tokenizer.json").is_file() and not (folder / "tokenizer_config.json").is_file():
                theirs = _from_file(folder / "tokenizer.json")
            elif any((folder / name).is_file() for name in FILES):
                from transformers import AutoTokenizer

                theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            else:
                return _from_table(folder, tokens)
            found = _described(theirs)
        except Exception as error:  # the library's parsers raise nearly anything
            raise Error(f"the tokenizer's files hold no vocabulary that can be read ({first_line(error)})") from error
        if any(token >= tokens for token in found.names.keys() - theirs.added_tokens_decoder.keys()):
            warn(f"the tokenizer has {len(found.names):,} tokens and the model {tokens:,}, so it is not used")
            return None
        for token in (token for token in found.before + found.after if token >= tokens):
            raise Error(f"the tokenizer adds {found.names[token]!r} to every text, and the model has no such token")
        return found

    def named(self, config: Config, tokens: int) -> Config:
        """The config with its names and special tokens."""
        vocab = tuple(str(self.names.get(token, f"<unused {token}>")) for token in range(tokens))
        special = {*(config.special or ()), *(token for token in self.special if token < tokens)}
        return replace(config, vocab=vocab, special=tuple(sorted(special)))

    def applied(self, config: Config, tokens: int, settings: Settings) -> Config:
        """Words also get the tokens that it puts round a text; but a language model is read before the closing ones.

        A language model also keeps a start token that has no other use, since its trainer will have added that.
        """
        config, is_classifier = self.named(config, tokens), config.outputs is not None
        named = with_roles(config, config.vocab or ())
        is_also_end = named.prompt == config.prompt and set(named.prompt or [-1]) <= set(token_ids_of(settings, "eos"))
        keeps_start = not self.before and not is_classifier and not is_also_end
        special = {*(named.special or ()), *self.special, *self.before, *self.after}
        return replace(
            named,
            prompt=named.prompt if keeps_start else self.before,
            suffix=self.after if self.after and is_classifier else None,
            special=tuple(sorted(token for token in special if token < tokens)),
        )


def _from_file(path: Path) -> Any:
    """As the file stands. Without a tokenizer_config.json, AutoTokenizer would guess another class."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_file=str(path))


def _described(theirs: Any) -> Tokenizer:
    """Those added before a text are told from those after it by encoding some token's own name."""
    names = {token: name for name, token in theirs.get_vocab().items()}
    added = theirs.added_tokens_decoder
    special = frozenset([*theirs.all_special_ids, *(token for token, own in added.items() if own.special)])
    before, after = tuple(theirs.encode("")), ()
    for token in sorted(names) if before else ():
        encoded = theirs(names[token], return_special_tokens_mask=True)
        if 0 in (is_added := encoded["special_tokens_mask"]):
            before, after = before[: is_added.index(0)], before[is_added.index(0) :]
            break
    return Tokenizer(names, special, before, after, theirs.encode)


def _from_table(folder: Path, tokens: int) -> Tokenizer | None:
    """A `vocab.json` alone only names the tokens. One that holds a list is for --vocab."""
    files = [path for name in ("vocab.json", "added_tokens.json") if (path := folder / name).is_file()]
    tables = [read_json(path) for path in files if not read_text(path).lstrip().startswith("[")]
    names = {int(token): name for table in tables for name, token in table.items()}
    return Tokenizer(names) if names and max(names) < tokens else None


def former_tokenizers(folder: Path, tokens: int) -> Iterator[Tokenizer]:
    """What releases f32ce2e and 74d855e may have made of the folder's files. Their certificates hash the result."""
    if (folder / "tokenizer.json").is_file():
        yield _described(_from_file(folder / "tokenizer.json"))
    elif (folder / "vocab.txt").is_file():
        lines = [line.rstrip(" \t") for line in read_text(folder / "vocab.txt").rstrip(" \t\n").split("\n")]
        start, end, *others = ((lines.index(name),) if name in lines else () for name in BERT_MARKERS)
        yield Tokenizer(dict(enumerate(lines)), frozenset(sum(others, start + end)), start, end)
    elif (table := _from_table(folder, tokens)) is not None:
        yield table
        if (current := Tokenizer.in_folder(folder, tokens)) is not None:
            yield replace(table, before=current.before)
