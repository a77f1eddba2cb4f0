"""The page at `/`. Its style and scripts are sent inside it, so it is one route and loads nothing."""

import base64
import hashlib
from importlib.resources import files
from string import Template

from fastapi import APIRouter
from fastapi.responses import HTMLResponse, Response

_SCRIPTS = ("common.js", "pipeline_view.js", "cluster_polling.js", "chat.js")


def web_ui_routes() -> APIRouter:
    """Serves the page, under a content security policy that allows only its own style and script."""
    style, script = _read("page.css"), "\n".join(map(_read, _SCRIPTS))
    html = Template(_read("page.html")).substitute(style=style, script=script)
    policy = (
        "default-src 'none'",
        f"style-src {_digest(style)}",
        f"script-src {_digest(script)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # The browser then parses no string as markup.
        "trusted-types 'none'",
    )
    headers = {
        "Content-Security-Policy": "; ".join(policy),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }
    routes = APIRouter()

    @routes.get("/", include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse(html, headers=headers)

    return routes


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
