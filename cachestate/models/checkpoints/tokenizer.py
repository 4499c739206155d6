"""Reading a model folder's tokenizer with `transformers`: the token names, and the tokens added around a text.

They go into a `Config`, cachestate's record of a model, in which the *prompt* and the *suffix* are the fixed tokens
before and after every input, and only a classifier has names for its `outputs`. An integer `tokens` is the size of the
model's vocabulary.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

from cachestate.models.checkpoints.huggingface import token_ids_of
from cachestate.models.checkpoints.settings import Settings, read_json
from cachestate.models.config import Config
from cachestate.models.model import AnyModel, config_of, origin_of, with_config
from cachestate.models.tokens import with_roles
from cachestate.util.errors import Error, first_line, warn
from cachestate.util.files import read_text

# With none of these files, AutoTokenizer would make up an empty tokenizer for the architecture.
FILES = "tokenizer.json", "tokenizer.model", "spiece.model", "vocab.txt", "merges.txt"
BERT_MARKERS = "[CLS]", "[SEP]", "[PAD]", "[UNK]", "[MASK]"


@dataclass(frozen=True)
class Tokenizer:
    """What cachestate needs from a tokenizer.

    Attributes:
        names: The name of each token id.
        special: The ids of the special tokens.
        before: The tokens that it adds in front of every text.
        after: The tokens that it adds after every text.
        encode: The function from text to token ids, or None if the files give only names.
        library: The tokenizer object of `transformers`, if there is one.
    """

    names: dict[int, str]
    special: frozenset[int] = frozenset()
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    encode: Callable[[str], list[int]] | None = None
    library: Any = None

    @staticmethod
    def in_folder(folder: Path, tokens: int) -> Tokenizer | None:
        """Load the folder's tokenizer, for a model whose vocabulary size is `tokens`.

        Return None if the folder has no tokenizer, or has one for a larger vocabulary.
        """
        try:
            if (folder / "tokenizer.json").is_file() and not (folder / "tokenizer_config.json").is_file():
                loaded = _from_file(folder / "tokenizer.json")
            elif any((folder / name).is_file() for name in FILES):
                from transformers import AutoTokenizer

                loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            else:
                return _from_vocab_json(folder, tokens)
            tokenizer = describe_tokenizer(loaded)
        except Exception as error:  # the library's parsers raise nearly anything
            raise Error(f"the tokenizer's files hold no vocabulary that can be read ({first_line(error)})") from error
        if any(token >= tokens for token in tokenizer.names.keys() - loaded.added_tokens_decoder.keys()):
            warn(f"the tokenizer has {len(tokenizer.names):,} tokens and the model {tokens:,}, so it is not used")
            return None
        for token in (token for token in tokenizer.before + tokenizer.after if token >= tokens):
            raise Error(f"the tokenizer adds {tokenizer.names[token]!r} to every text, and the model has no such token")
        return tokenizer

    @property
    def unknown(self) -> int | None:
        """The token that stands for text without a token of its own, if there is one."""
        return getattr(self.library, "unk_token_id", None)

    @property
    def has_chat_template(self) -> bool:
        """Whether `chat_text` can be used."""
        return bool(getattr(self.library, "chat_template", None))

    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        """Return the ids of each text, without the tokens that are added before and after it."""
        if self.library is None:
            assert self.encode is not None
            return [self.encode(text) for text in texts]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.library(texts, **options)["input_ids"] if texts else []

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of some tokens, special ones included."""
        return self.library.decode(tokens) if self.library else "".join(self.names[token] for token in tokens)

    def chat_text(self, turns: list[str]) -> str:
        """Apply the chat template to turns of the user and the assistant in alternation, and open the assistant's."""
        messages = [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), turns)]
        try:
            return self.library.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template is a program, and may raise anything
            raise Error(f"the tokenizer's chat template fails ({first_line(error)}); set chat = false") from error

    def with_names(self, config: Config, tokens: int) -> Config:
        """Return the config with this tokenizer's token names and special tokens."""
        vocab = tuple(str(self.names.get(token, f"<unused {token}>")) for token in range(tokens))
        special = {*(config.special or ()), *(token for token in self.special if token < tokens)}
        return replace(config, vocab=vocab, special=tuple(sorted(special)))

    def apply_to(self, config: Config, tokens: int, settings: Settings) -> Config:
        """Return the config with token names, special tokens, and the prompt and suffix that this tokenizer adds.

        Only a classifier gets the suffix, since a language model predicts from the last token of the text.

        If the tokenizer adds nothing in front, a language model keeps the start token that `config` has as its prompt,
        since its training code will have added that token. The exception is a start token that is also the end token
        in `settings`, the content of the model's `config.json`.
        """
        config, is_classifier = self.with_names(config, tokens), config.outputs is not None
        # A checkpoint's special ids may be a library's unchanged defaults. `with_roles` corrects them by the names.
        corrected = with_roles(config, config.vocab or ())
        start = set(corrected.prompt or [-1])  # -1 is no token's id
        is_also_end = corrected.prompt == config.prompt and start <= set(token_ids_of(settings, "eos"))
        keeps_start = not self.before and not is_classifier and not is_also_end
        special = {*(corrected.special or ()), *self.special, *self.before, *self.after}
        return replace(
            corrected,
            prompt=corrected.prompt if keeps_start else self.before,
            suffix=self.after if self.after and is_classifier else None,
            special=tuple(sorted(token for token in special if token < tokens)),
        )


def with_tokenizer(model: AnyModel, tokenizer: Tokenizer | None, tokens: int, settings: Settings) -> AnyModel:
    """Return a copy of the model that has the tokenizer, if there is one. The arguments are as for `apply_to`."""
    if tokenizer is None:
        return model
    origin = replace(origin_of(model), tokenizer=tokenizer if tokenizer.encode else None)
    return with_config(model, tokenizer.apply_to(config_of(model), tokens, settings), origin)


def _from_file(path: Path) -> Any:
    """Load `tokenizer.json` as it is. Without a `tokenizer_config.json`, AutoTokenizer would guess another class."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_file=str(path))


def describe_tokenizer(loaded: Any) -> Tokenizer:
    """Describe a tokenizer of `transformers`.

    Encoding the empty text gives all the tokens that it adds. Encoding some token's name then shows which of them come
    before a text and which after.
    """
    names = {token: name for name, token in loaded.get_vocab().items()}
    added = loaded.added_tokens_decoder
    special = frozenset([*loaded.all_special_ids, *(token for token, entry in added.items() if entry.special)])
    before, after = tuple(loaded.encode("")), ()
    for token in sorted(names) if before else ():
        encoded = loaded(names[token], return_special_tokens_mask=True)
        if 0 in (is_added := encoded["special_tokens_mask"]):
            before, after = before[: is_added.index(0)], before[is_added.index(0) :]
            break
    return Tokenizer(names, special, before, after, loaded.encode, loaded)


def _from_vocab_json(folder: Path, tokens: int) -> Tokenizer | None:
    """Read token names from a lone `vocab.json`. Skip a file that holds a list, as a tokenizer's never does."""
    files = [path for name in ("vocab.json", "added_tokens.json") if (path := folder / name).is_file()]
    tables = [read_json(path) for path in files if not read_text(path).lstrip().startswith("[")]
    names = {int(token): name for table in tables for name, token in table.items()}
    return Tokenizer(names) if names and max(names) < tokens else None


def former_tokenizers(folder: Path, tokens: int) -> Iterator[Tokenizer]:
    """Yield the tokenizers that earlier releases of cachestate (commits f32ce2e, 74d855e) read from such a folder.

    A certificate (a saved proof) identifies its model by a hash that depends on the tokenizer, so these are needed to
    accept one that such a release wrote.
    """
    if (folder / "tokenizer.json").is_file():
        yield describe_tokenizer(_from_file(folder / "tokenizer.json"))
    elif (folder / "vocab.txt").is_file():
        lines = [line.rstrip(" \t") for line in read_text(folder / "vocab.txt").rstrip(" \t\n").split("\n")]
        start, end, *others = ((lines.index(name),) if name in lines else () for name in BERT_MARKERS)
        yield Tokenizer(dict(enumerate(lines)), frozenset(sum(others, start + end)), start, end)
    elif (table := _from_vocab_json(folder, tokens)) is not None:
        yield table
        if (current := Tokenizer.in_folder(folder, tokens)) is not None:
            yield replace(table, before=current.before)
