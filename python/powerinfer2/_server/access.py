"""Who may use the server.

Any web page can make its visitor's browser send a POST to 127.0.0.1, and by DNS rebinding it can
read the reply too. The first names the page in `Origin`, and the second names its site in `Host`.
"""

import hmac
import ipaddress
import re
from dataclasses import dataclass

from starlette.datastructures import Headers

from .. import ArgumentError
from .errors import ApiError

_HOST = r"(?P<host>\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(?::\d{1,5})?"
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://(?P<authority>{_HOST})", re.ASCII)
# The origin of a desktop app whose pages are files. It is the only one that has no host.
_LOCAL_FILE = "file://"


def allowed_origin(given: str) -> str:
    """The value of `--allow-origin`, as a browser would send it."""
    if given.lower() == _LOCAL_FILE:
        return _LOCAL_FILE
    origin = given.lower().removesuffix("/")
    if origin not in ("*", "null") and not _ORIGIN.fullmatch(origin):
        raise ArgumentError(
            f"`--allow-origin` is {given!r}; give a scheme and a host with no path, "
            "such as https://chat.example, or *"
        )
    default_port = {"http": ":80", "https": ":443"}.get(origin.partition(":")[0], "")
    return origin.removesuffix(default_port)


def allowed_host(given: str) -> str:
    """The value of `--allow-host`, without any port."""
    if not (host := "*" if given == "*" else _host_name(given) or _host_name(f"[{given}]")):
        raise ArgumentError(
            f"`--allow-host` is {given!r}; give a name with no scheme, such as llm.example, or *"
        )
    return host


def _host_name(authority: str) -> str | None:
    match = re.fullmatch(_HOST, authority.lower(), re.ASCII)
    return match["host"].strip("[]").removesuffix(".") if match else None


def is_this_device(host: str | None) -> bool:
    """Whether a name or an address can only mean loopback."""
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return f".{host}".endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@dataclass(frozen=True)
class Access:
    api_key: str | None
    is_on_loopback: bool
    origins: frozenset[str]
    hosts: frozenset[str]

    def check_key(self, headers: Headers) -> None:
        """OpenAI's clients send a bearer token, and Anthropic's send `x-api-key`."""
        if not self.api_key:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        wanted = self.api_key.encode()
        if not any(hmac.compare_digest(key.strip().encode("latin-1"), wanted) for key in given):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    def check_site(self, headers: Headers) -> None:
        """Refuses what a foreign web page sends to a server that only loopback protects."""
        if self.api_key or not self.is_on_loopback:
            return
        host = headers.get("host", "")
        name = _host_name(host)
        # Connecting to the unspecified address reaches loopback too.
        if host and not (is_this_device(name) or {name, "*"} & {"0.0.0.0", "::", *self.hosts}):
            raise _forbidden(f"the host {host!r}", "--allow-host", "host_not_allowed")
        for origin in map(str.lower, headers.getlist("origin")):
            page = _ORIGIN.fullmatch(origin)
            is_same_site = page and page["authority"] == host.lower()
            is_local = page and is_this_device(_host_name(page["authority"]))
            if not (is_same_site or is_local or {origin, "*"} & self.origins):
                raise _forbidden(f"the origin {origin!r}", "--allow-origin", "origin_not_allowed")


def _forbidden(subject: str, flag: str, code: str) -> ApiError:
    message = f"{subject} is not allowed; start the server with {flag} or --api-key"
    return ApiError(message, status=403, code=code)
