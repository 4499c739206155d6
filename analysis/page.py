"""One self-contained HTML page that runs a model in the browser."""

import base64
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, FileSystemLoader, PackageLoader
from torch import Tensor

from cachestate.automata.formats.picture import MAX_ARROWS, svg
from cachestate.automata.moore import Moore
from cachestate.automata.processes.operators import Operators
from cachestate.base.errors import LimitError
from cachestate.transformer.block import Affine, Norm
from cachestate.transformer.network import Network

WEB = files("cachestate.analysis") / "web"
MAX_DRAWN_STATES = 40


def render(template: str, data: Mapping[str, Any], folder: Path | None = None, **context: Any) -> str:
    """A template of `web/`, or of that folder. Its script gets `data` as `DATA`, and all text is escaped."""
    loaders = [PackageLoader("cachestate.analysis", "web"), FileSystemLoader([folder] if folder else [])]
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


def diagram_of(machine: Moore | Operators) -> tuple[str | None, list[str]]:
    """As SVG, or a note that says why not."""
    if machine.states <= MAX_DRAWN_STATES:
        with suppress(LimitError):
            return "<svg" + svg(machine).decode().split("<svg", 1)[1], []
    return None, [f"The diagram is left out past {MAX_DRAWN_STATES} states or {MAX_ARROWS} arrows."]


def page(title: str, body: str, data: Mapping[str, Any], script: str) -> str:
    """`body` is HTML. `data` reaches `script` as `DATA`, beside the forward pass and the charts."""
    shared = "\n".join((WEB / name).read_text(encoding="utf-8") for name in ("forward.js", "charts.js"))
    packed = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,"><title>{escape(title)}</title>
<style>{(WEB / "page.css").read_text(encoding="utf-8")}</style></head>
<body><main><h1>{escape(title)}</h1>
{body}
</main><script type="application/json" id="data">{packed}</script>
<script>"use strict";
const DATA = JSON.parse(document.getElementById("data").textContent);
{shared}
{script}</script></body></html>
"""


def table(name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Cells are text. A cell that is a pair also has a share from 0 to 1, which shades it."""

    def cell(content: object) -> str:
        text, part = content if isinstance(content, tuple) else (content, None)
        shade = "" if part is None else f' style="background:rgba(11,98,164,{0.4 * min(max(part, 0), 1):.2f})"'
        value, bracket, interval = str(text).partition(" (") if part is not None else (str(text), "", "")
        return f"<td{shade}>{escape(value)}{f'<small>{escape(interval[:-1])}</small>' if bracket else ''}</td>"

    head = "".join(f'<th scope="col">{escape(text)}</th>' for text in header)
    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    region = f'class="scroll" tabindex="0" role="region" aria-label="{escape(name)}"'
    return f"<div {region}><table><tr>{head}</tr>{body}</table></div>"


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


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
