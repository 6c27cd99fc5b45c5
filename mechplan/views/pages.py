"""Blocks as one self-contained page, a notebook frame, or text for a terminal."""

import base64
import gzip
import html
import json
import re
import textwrap
from collections.abc import Sequence
from functools import cache
from importlib import resources, util
from pathlib import Path

from mechplan.core.store.files import plain
from mechplan.views.blocks import Block

# Located without importing: circuitsvis imports torch, and drawing a report needs no model.
_BUNDLES = {"figure": ("plotly", "package_data/plotly.min.js"), "circuitsvis": ("circuitsvis", "dist/cdn/iife.js")}
_NO_NETWORK = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; script-src-attr 'none'; "
    "style-src 'unsafe-inline'; img-src data: blob:"
)


def page(title: str, blocks: Sequence[Block], packed: bool = False) -> str:
    """The blocks as HTML that holds each library once. `packed` compresses the libraries."""
    data = json.dumps(plain(blocks), allow_nan=False).replace("<", "\\u003c")
    kinds = [kind for kind in _BUNDLES if any(block["kind"] == kind for block in blocks)]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_NO_NETWORK}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{html.escape(title)}</title><style>{_asset('page.css')}</style></head>\n<body><main>"
        + (f"<h1>{html.escape(title)}</h1>" if title else "")
        + "\n".join(_html(block, number) for number, block in enumerate(blocks))
        + f'</main>\n<script type="application/json" id="blocks">{data}</script>\n'
        + "\n".join(_bundle(kind, packed) for kind in kinds)
        + f"\n<script>{_asset('page.js')}</script></body></html>\n"
    )


def frame(blocks: Sequence[Block]) -> str:
    """The page in a frame, which keeps its scripts and styles apart from a notebook's."""
    inner = html.escape(page("", blocks, packed=True))
    height = min(900, 40 + sum(_height(block) for block in blocks))
    return f'<div><iframe srcdoc="{inner}" style="width:100%;height:{height}px;border:0"></iframe></div>'


def console(finding: str, blocks: Sequence[Block]) -> str:
    """The finding and the short tables."""
    return "\n\n".join([textwrap.fill(finding, 100), *(table_text(block) for block in blocks if block.get("console"))])


def table_text(block: Block) -> str:
    rows = [block["header"], *block["rows"]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _height(block: Block) -> int:
    if block["kind"] == "figure":
        return 60 + int(block["figure"]["layout"].get("height", 450))
    return 450 if block["kind"] == "circuitsvis" else 70 + 30 * len(block.get("rows", ()))


def _html(block: Block, number: int) -> str:
    kind = block["kind"]
    if kind in _BUNDLES:
        return f'<div class="{kind}" id="block-{number}"></div>'
    if kind == "table":
        return _table(block)
    words = html.escape(block["text"])
    if kind == "lead":
        first, *rest = re.split(r"(?<=\.) ", words, maxsplit=1)
        return f'<p class="lead"><strong>{first}</strong> {"".join(rest)}</p>'
    return f"<h2>{words}</h2>" if kind == "heading" else f"<p>{words}</p>"


def _table(block: Block) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = row(block["header"], "th") + "".join(row(cells, "td") for cells in block["rows"])
    shown = f'<div class="wide"><table>{body}</table></div>'
    return f"<details><summary>{html.escape(block['fold'])}</summary>{shown}</details>" if block["fold"] else shown


def _asset(name: str) -> str:
    return resources.files("mechplan.views").joinpath(name).read_text(encoding="utf-8")


@cache
def _bundle(kind: str, packed: bool) -> str:
    package, file = _BUNDLES[kind]
    spec = util.find_spec(package)
    assert spec is not None and spec.origin is not None
    code = (Path(spec.origin).parent / file).read_text(encoding="utf-8").split("//# sourceMappingURL=")[0]
    if packed:
        return f'<script type="text/gzip">{base64.b64encode(gzip.compress(code.encode(), mtime=0)).decode()}</script>'
    return "<script>" + code.replace("</script", "<\\/script").replace("<!--", "\\x3c!--") + "</script>"
