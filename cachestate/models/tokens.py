"""Look up token ids by name, and recognise special tokens such as <bos> or [SEP] by their names."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cachestate.models.config import BOS, Config
from cachestate.util.errors import Error

WHITESPACE_MARKS = str.maketrans("Ġ▁Ċ", "  \n")  # tokenizers write a space as Ġ or ▁, and a line break as Ċ
START_NAMES = BOS, "<s>", "<BOS>", "[BOS]", "BOS", "<sos>", "<cls>", "[CLS]", "<start>", "[start]"
MAX_PADDING = 64  # nanoGPT and others round the size of the vocabulary up to a multiple of 8 or of 64


def token_ids(vocab: Sequence[str], names: Iterable[object], where: str) -> list[int]:
    """Return the id of each name. `where` describes the names in the error for an unknown one.

    A space or a line break may be typed in place of the character that a tokenizer uses for it, such as Ġ. An exact
    match takes precedence, and among equal names the first.
    """
    backwards = list(enumerate(vocab))[::-1]
    ids = {name.translate(WHITESPACE_MARKS): token for token, name in backwards} | {
        name: token for token, name in backwards
    }
    try:
        return [ids[str(name)] for name in names]
    except KeyError as error:
        some = ", ".join(map(repr, vocab[:12])) + (", ..." if len(vocab) > 12 else "")
        raise Error(f"{where} holds {error}, which is not among {some}") from error


def is_marker(name: str) -> bool:
    """Return whether a name looks like a special token, such as <eos>, [SEP] or PAD, rather than an input symbol."""
    return re.fullmatch(r"<.*>|\[[A-Za-z]\w{2,}\]|[BSE]OS|PAD|CLS|SEP|UNK", name, re.DOTALL) is not None


def start_token(names: Sequence[str]) -> int | None:
    """Return the id of the token that has a usual name for a start token, or None."""
    return next((names.index(name) for name in START_NAMES if name in names), None)


def is_padded(rows: int, names: int) -> bool:
    """Return whether an embedding matrix of `rows` rows could be a vocabulary of `names` tokens, plus padding."""
    return rows % 8 == 0 and max(rows - MAX_PADDING, 0) < names < rows


def with_roles(config: Config, names: Sequence[str]) -> Config:
    """Return a model's config with its prompt, suffix and special tokens corrected by `names`.

    `names` has a name for each token id. The prompt and the suffix are the fixed tokens before and after every input,
    and special tokens are those that are not input symbols by default.

    The ids that a checkpoint gives for its prompt and special tokens may be a library's unchanged defaults. Then they
    are dropped, and the start token is found by name. That is done in any of three cases:

    - One of the ids is outside the vocabulary.
    - Some of the ids have ordinary names (not `is_marker`), and another token is named like a start token.
    - Some of the ids have ordinary names, and each such name is a single digit, lower-case letter or parenthesis.

    A classifier that is read at its first token and has no prompt gets [CLS] as its prompt and [SEP] as its suffix, if
    those are among the names.
    """
    given_ids = [*(config.prompt or ()), *(config.special or ())]
    plain = [names[token] for token in given_ids if token < len(names) and not is_marker(names[token])]
    start = start_token(names)
    starts_elsewhere = BOS in names or (start is not None and config.prompt != (start,))
    are_symbols = bool(plain) and (starts_elsewhere or all(re.fullmatch(r"[0-9a-z()]", name) for name in plain))
    if are_symbols or max(given_ids, default=0) >= len(names):
        # <bos> is the default prompt, so it need not be stated.
        config = replace(config, prompt=None if start is None or BOS in names else (start,), special=None)
    if config.read_at == "first" and config.prompt is None and "[CLS]" in names:
        markers = [token for token, name in enumerate(names) if is_marker(name)]
        suffix = (names.index("[SEP]"),) if "[SEP]" in names else None
        config = replace(config, prompt=(names.index("[CLS]"),), suffix=suffix, special=tuple(markers))
    return config
