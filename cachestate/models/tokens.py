"""Token names: finding their ids, and what a name says of its token's role."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cachestate.models.config import BOS, Config
from cachestate.util.errors import Error

STAND_INS = str.maketrans("Ġ▁Ċ", "  \n")
START_NAMES = BOS, "<s>", "<BOS>", "[BOS]", "BOS", "<sos>", "<cls>", "[CLS]", "<start>", "[start]"
MAX_PADDING = 64  # nanoGPT and others round the vocabulary up to a multiple of 8, or of this


def token_ids(vocab: Sequence[str], names: Iterable[object], where: str) -> list[int]:
    """A tokenizer's stand-ins for a space and a line break may be typed as what they stand for."""
    backwards = list(enumerate(vocab))[::-1]
    ids = {name.translate(STAND_INS): token for token, name in backwards} | {name: token for token, name in backwards}
    try:
        return [ids[str(name)] for name in names]
    except KeyError as error:
        some = ", ".join(map(repr, vocab[:12])) + (", ..." if len(vocab) > 12 else "")
        raise Error(f"{where} holds {error}, which is not among {some}") from error


def is_marker(name: str) -> bool:
    """Such as <eos>, [SEP] or PAD, which are no symbols unless the user says so."""
    return re.fullmatch(r"<.*>|\[[A-Za-z]\w{2,}\]|[BSE]OS|PAD|CLS|SEP|UNK", name, re.DOTALL) is not None


def start_token(names: Sequence[str]) -> int | None:
    return next((names.index(name) for name in START_NAMES if name in names), None)


def is_padded(rows: int, names: int) -> bool:
    """Whether a table of that many rows is one for that many names, rounded up."""
    return rows % 8 == 0 and max(rows - MAX_PADDING, 0) < names < rows


def with_roles(config: Config, names: Sequence[str]) -> Config:
    """For tokens that get their first names, which may show that the config's ids are a library's unchanged defaults.

    Such ids fall on plain symbols, or outside the vocabulary. The names then give the roles instead.
    """
    marked = [*(config.prompt or ()), *(config.special or ())]
    plain = [names[token] for token in marked if token < len(names) and not is_marker(names[token])]
    start = start_token(names)
    starts_elsewhere = BOS in names or (start is not None and config.prompt != (start,))
    are_symbols = bool(plain) and (starts_elsewhere or all(re.fullmatch(r"[0-9a-z()]", name) for name in plain))
    if are_symbols or max(marked, default=0) >= len(names):
        config = replace(config, prompt=None if start is None or BOS in names else (start,), special=None)
    if config.read_at == "first" and config.prompt is None and "[CLS]" in names:
        markers = [token for token, name in enumerate(names) if is_marker(name)]
        suffix = (names.index("[SEP]"),) if "[SEP]" in names else None
        config = replace(config, prompt=(names.index("[CLS]"),), suffix=suffix, special=tuple(markers))
    return config
