"""The dashboard and the API reference.

Each is sent as one file, so that it needs no outside asset and no knowledge of the path that a proxy puts it under.
"""

import base64
import functools
import hashlib
from importlib.resources import files

from starlette.responses import HTMLResponse

_SCRIPTS = {
    "dashboard": ("common", "commands", "rows", "actions", "advice", "tables", "plot", "dashboard"),
    "docs": ("common", "commands", "docs"),
}


def page(name: str) -> HTMLResponse:
    html, policy = _assemble(name)
    headers = {"content-security-policy": policy, "cache-control": "no-cache", "x-content-type-options": "nosniff"}
    return HTMLResponse(html, headers=headers)


@functools.cache
def _assemble(name: str) -> tuple[str, str]:
    style, script = _read("style.css"), "\n".join(_read(f"{each}.js") for each in _SCRIPTS[name])
    html = _read(f"{name}.html").replace("<style></style>", f"<style>{style}</style>")
    html = html.replace('<script type="module"></script>', f'<script type="module">{script}</script>')
    policy = (
        f"default-src 'none'; script-src {_allow(script)}; style-src {_allow(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return html, policy


def _read(name: str) -> str:
    return (files("lighthouse.api") / "static" / name).read_text(encoding="utf-8")


def _allow(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
