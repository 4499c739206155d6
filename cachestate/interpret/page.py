"""Helpers for rendering a self-contained HTML page, which can run a model in the browser.

The Jinja templates and the scripts are in `web/`.
"""

import base64
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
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
MAX_CIRCLE_STATES = 8  # up to so many states go on a circle, if Graphviz's layout would be too wide for a phone
PHONE, HALF_PAGE = 460, 600  # the widest diagrams, in points, that fit there when shrunk as far as page.css allows


def render(template: str, data: Mapping[str, Any], folder: Path | None = None, **context: Any) -> str:
    """Render a template from `web/` or from `folder`, with all text escaped.

    The template's variables are `data` and each keyword argument in `context`. The page's script also gets `data`, as
    the constant `DATA`.
    """
    loaders = [PackageLoader("cachestate.interpret", "web"), FileSystemLoader([folder] if folder else [])]
    environment = Environment(
        loader=ChoiceLoader(loaders), autoescape=True, trim_blocks=True, keep_trailing_newline=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"decimals": decimals, "percent": percent}
    return environment.get_template(template).render(data=data, **context)


def decimals(value: float, digits: int = 2) -> str:
    """Format a number with a fixed number of decimals, and without a negative zero."""
    return f"{value:z.{digits}f}"


def percent(share: float) -> str:
    """Format a share as a percentage. It is rounded down, so that only a share of 1 gives "100%"."""
    return f"{math.floor(1000 * max(share, 0) + 1e-9) / 10:g}%"


@dataclass(frozen=True)
class Diagram:
    """A machine's states and transitions, drawn."""

    svg: str
    width: int  # in points

    @property
    def is_wide(self) -> bool:
        """Whether it needs the page's whole width."""
        return self.width > HALF_PAGE

    @staticmethod
    def of(machine: Moore | WeightedAutomaton, layout: str) -> "Diagram":
        """Draw the machine in the layout "auto", "circle" or "line". Raise `LimitError` past `MAX_ARROWS` arrows."""
        text = "<svg" + svg(machine, layout).decode().split("<svg", 1)[1]
        return Diagram(text, math.ceil(float(re.findall(r'width="([\d.]+)', text)[0])))


def diagram_of(machine: Moore | WeightedAutomaton) -> tuple[Diagram | None, list[str]]:
    """Return the machine's diagram and no notes, or None and a note that the machine is too large to draw."""
    if machine.states <= MAX_DRAWN_STATES:
        with suppress(LimitError):
            layouts = ("auto", "circle") if machine.states <= MAX_CIRCLE_STATES else ("auto",)
            return min((Diagram.of(machine, layout) for layout in layouts), key=lambda one: max(one.width, PHONE)), []
    return None, [f"The diagram is left out past {MAX_DRAWN_STATES} states or {MAX_ARROWS} arrows."]


def packed_network(network: Network, tokens: Tensor) -> dict[str, Any]:
    """Return the network's weights as the JSON that `web/forward.js` reads, in base64-encoded float32.

    `tokens` [row, d_model] replaces the token embedding, so a page need only hold the rows that it uses. Config entries
    that are tuples, such as the token names, are left out.
    """

    def to_base64(tensor: Tensor | None) -> str | None:
        return (
            None if tensor is None else base64.b64encode(tensor.cpu().float().numpy().astype("<f4").tobytes()).decode()
        )

    def pack_layer(layer: Affine | Norm | None) -> dict[str, Any] | None:
        if layer is None or (isinstance(layer, Norm) and layer.kind is None):  # a norm of no kind is the identity
            return None
        return {"weight": to_base64(layer.weight), "bias": to_base64(layer.bias)}

    # A block's layers: attention's norm and projections, and then the MLP's.
    names = ("norm1", "query", "key", "value", "out", "norm2", "up", "gate", "down")
    blocks = [
        {"heads": block.heads, "kvHeads": block.kv_heads, "window": block.window}  # a sliding attention window
        | {name: pack_layer(getattr(block, name)) for name in names}
        for block in network.blocks
    ]
    config = {key: value for key, value in vars(network.config).items() if not isinstance(value, tuple)}
    outer = {
        "tokens": to_base64(tokens),
        "positions": to_base64(network.positions),  # the position embeddings
        "embeddingNorm": pack_layer(network.embedding_norm),
        "norm": pack_layer(network.norm),  # the final norm
        "head": pack_layer(network.head),  # a hidden layer before the output, as in some classifiers
        "output": pack_layer(network.output),  # the unembedding
    }
    return {"config": config, "width": tokens.shape[1], "blocks": blocks, **outer}
