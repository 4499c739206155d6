"""One self-contained HTML page that runs a model in the browser."""

import base64
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, FileSystemLoader, PackageLoader
from torch import Tensor

from cachestate.automata.formats.picture import MAX_ARROWS, svg
from cachestate.automata.moore import Moore
from cachestate.automata.processes.weighted import WeightedAutomaton
from cachestate.models.block import Affine, Norm
from cachestate.models.network import Network
from cachestate.util.errors import LimitError

MAX_DRAWN_STATES = 40


def render(template: str, data: Mapping[str, Any], folder: Path | None = None, **context: Any) -> str:
    """A template of `web/`, or of that folder. Its script gets `data` as `DATA`, and all text is escaped."""
    loaders = [PackageLoader("cachestate.interpret", "web"), FileSystemLoader([folder] if folder else [])]
    environment = Environment(
        loader=ChoiceLoader(loaders), autoescape=True, trim_blocks=True, keep_trailing_newline=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"decimals": decimals, "percent": percent}
    return environment.get_template(template).render(data=data, **context)


def decimals(value: float, places: int = 2) -> str:
    return f"{value:z.{places}f}"


def percent(share: float) -> str:
    """Rounded down, so that it is never 100% unless it is."""
    return f"{math.floor(1000 * max(share, 0) + 1e-9) / 10:g}%"


def diagram_of(machine: Moore | WeightedAutomaton) -> tuple[str | None, list[str]]:
    """As SVG, or a note that says why not."""
    if machine.states <= MAX_DRAWN_STATES:
        with suppress(LimitError):
            return "<svg" + svg(machine).decode().split("<svg", 1)[1], []
    return None, [f"The diagram is left out past {MAX_DRAWN_STATES} states or {MAX_ARROWS} arrows."]


def packed_network(network: Network, tokens: Tensor) -> dict[str, Any]:
    """The weights as `forward.js` takes them, with `tokens` [row, d_model] as the embedding."""

    def floats(tensor: Tensor | None) -> str | None:
        return (
            None if tensor is None else base64.b64encode(tensor.cpu().float().numpy().astype("<f4").tobytes()).decode()
        )

    def part(piece: Affine | Norm | None) -> dict[str, Any] | None:
        if piece is None or (isinstance(piece, Norm) and piece.kind is None):
            return None
        return {"weight": floats(piece.weight), "bias": floats(piece.bias)}

    names = ("norm1", "query", "key", "value", "out", "norm2", "up", "gate", "down")
    blocks = [
        {"heads": b.heads, "kvHeads": b.kv_heads, "window": b.window} | {name: part(getattr(b, name)) for name in names}
        for b in network.blocks
    ]
    config = {key: value for key, value in vars(network.config).items() if not isinstance(value, tuple)}
    outer = {
        "tokens": floats(tokens),
        "positions": floats(network.positions),
        "embeddingNorm": part(network.embedding_norm),
        "norm": part(network.norm),
        "head": part(network.head),
        "output": part(network.output),
    }
    return {"config": config, "width": tokens.shape[1], "blocks": blocks, **outer}
