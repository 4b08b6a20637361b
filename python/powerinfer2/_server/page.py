"""The chat page, with a Content Security Policy that lets it reach this server alone."""

import base64
import functools
import hashlib
import re
from importlib import resources

from starlette.responses import HTMLResponse, Response


@functools.cache
def _html() -> str:
    # Reading as text turns CRLF into LF, as a browser does before it hashes a script.
    return resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")


def _inline_hashes(tag: str) -> str:
    """The policy's sources that allow the page's own `tag` elements, and no others."""
    sources = re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", _html(), re.DOTALL)
    digests = (hashlib.sha256(source.encode()).digest() for source in sources)
    return " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)


def page_response() -> Response:
    policy = [
        "default-src 'none'",
        f"script-src {_inline_hashes('script')}",
        f"style-src {_inline_hashes('style')}",
        "connect-src 'self'",
        "img-src data:",  # The tab's icon.
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # Assigning to `innerHTML` throws.
    ]
    headers = {
        "content-security-policy": "; ".join(policy),
        "x-content-type-options": "nosniff",
        "cache-control": "no-cache",
    }
    return HTMLResponse(_html(), headers=headers)
