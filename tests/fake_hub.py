"""A hub on loopback that serves one folder under any name, and misbehaves on request.

Like the real one, it redirects a file of weights to another host, with a link that expires.
"""

import contextlib
import hashlib
import json
import re
import shutil
import threading
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

WEIGHTS = (".safetensors", ".gguf", ".bin")


@dataclass
class Transfer:
    name: str
    start: int
    bytes: int


@dataclass
class Cut:
    """The response ends after `bytes`. With `stalls`, it stays open until `Hub.resume` is set."""

    bytes: int
    stalls: bool = False


@dataclass
class Outage:
    """The byte at `offset` never comes. With `stalls`, a response waits there for `Hub.resume`."""

    offset: int
    stalls: bool = False


class Hub(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.commit = folder, "a" * 40
        self.faults = {}
        """For a file's name: what happens to its next transfers, each a `Cut` or a status."""
        self.outages = {}
        """For a file's name: an `Outage` that lasts until it is taken out."""
        self.listings = {"info", "tree"}
        """The ways in which the hub lists a repository's files."""
        self.on_transfer = lambda: None
        self.ignores_ranges = self.corrupts = self.is_gated = False
        self.corrupt_offset = -9
        """Which byte of a file of weights comes wrong with `corrupts`."""
        self.flips = []
        """Whether that byte comes wrong in each of the next transfers that have it."""
        self.page_entries = 1000
        self.transfers, self.tokens = [], {"hub": set(), "storage": set()}
        self.stalled, self.resume = threading.Event(), threading.Event()
        self._links = set()
        self.url, self._storage = self._listen("hub"), self._listen("storage")
        self.callback(self.resume.set)

    def served(self, name):
        return sum(transfer.bytes for transfer in self.transfers if transfer.name == name)

    def starts(self, name):
        return [transfer.start for transfer in self.transfers if transfer.name == name]

    def names(self):
        return [transfer.name for transfer in self.transfers]

    def environment(self, home):
        places = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
        return places | {"HF_ENDPOINT": self.url, "no_proxy": "127.0.0.1", "HF_TOKEN": "hf_test"}

    def _listen(self, role):
        answer, tokens = getattr(self, f"_answer_as_{role}"), self.tokens[role]

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                tokens.add(self.headers["Authorization"])
                with contextlib.suppress(ConnectionError):
                    answer(self)

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        server = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        self.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    def _list(self, request, way):
        if way not in self.listings:
            return _reply(request, 404, {})
        paths = (path for path in sorted(self.folder.rglob("*")) if path.is_file())
        names = [path.relative_to(self.folder).as_posix() for path in paths]
        listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
        first, headers = int(request.path.partition("&cursor=")[2] or 0), {}
        listing = listing[first : (after := first + self.page_entries)]
        if way == "tree" and after < len(names):
            address = self.url + request.path.partition("&cursor=")[0]
            headers["Link"] = f'<{address}&cursor={after}>; rel="next"'
        if self.faults.get(way) and self.faults[way].pop(0).stalls:
            return self.resume.wait()
        if way == "info":
            listing = {"id": "owner/name", "siblings": [{"rfilename": name} for name in names]}
        body = json.dumps(listing).encode()
        self.transfers.append(Transfer(way, 0, len(body)))
        _reply(request, 200, headers | {"Content-Length": len(body)})
        return request.wfile.write(body)

    def _answer_as_hub(self, request):
        if api := re.fullmatch(
            r"/api/models/[^/]+/[^/]+(/tree)?(/.*)?", urlsplit(request.path).path
        ):
            return self._list(request, "tree" if api[1] else "info")
        if not (route := re.fullmatch(r"/[^/]+/[^/]+/resolve/[^/]+/(.*)", request.path)):
            return _reply(request, 404, {})
        name = unquote(route[1])
        if self.is_gated:
            return _reply(request, 403, {"X-Error-Code": "GatedRepo"})
        if not (self.folder / name).is_file():
            return _reply(request, 404, {"X-Error-Code": "EntryNotFound"})
        data, headers = (self.folder / name).read_bytes(), {"X-Repo-Commit": self.commit}
        if not name.endswith(WEIGHTS):
            git_hash = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
            return self._send(request, name, headers | {"ETag": f'"{git_hash}"'})
        self._links.add(link := f"/{id(request)}-{len(self.transfers)}/{name}")
        headers |= {"X-Linked-Etag": f'"{hashlib.sha256(data).hexdigest()}"'}
        headers |= {"X-Linked-Size": len(data), "Location": self._storage + link}
        return _reply(request, 302, headers)

    def _answer_as_storage(self, request):
        if request.path not in self._links:
            return _reply(request, 403, {})
        self._links.remove(request.path)
        return self._send(request, request.path.split("/", 2)[2], {})

    def _send(self, request, name, headers):
        data = (self.folder / name).read_bytes()
        if request.command == "HEAD":
            return _reply(request, 200, headers | {"Content-Length": len(data)})
        fault = self.faults[name].pop(0) if self.faults.get(name) else Cut(len(data))
        if isinstance(fault, int):
            return _reply(request, fault, {})
        status, start, end = 200, 0, len(data)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"] or "")
        if asked and not self.ignores_ranges:
            status, start, end = 206, int(asked[1]), int(asked[2] or end - 1) + 1
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        if (outage := self.outages.get(name)) and start <= outage.offset < end:
            if start == outage.offset and not outage.stalls:
                return _reply(request, 503, {})
            fault = Cut(outage.offset - start, outage.stalls)
        has_byte = name.endswith(WEIGHTS) and start <= self.corrupt_offset % len(data) < end
        if has_byte and (self.flips.pop(0) if self.flips else self.corrupts):
            data = bytearray(data)
            data[self.corrupt_offset] ^= 1
        self.on_transfer()
        body = data[start:end][: fault.bytes]
        self.transfers.append(Transfer(name, start, len(body)))
        _reply(request, status, headers | {"Content-Length": end - start})
        request.wfile.write(body)
        if fault.stalls:
            self.stalled.set()
            self.resume.wait()
        return None


def _reply(request, status, headers):
    request.send_response(status)
    for header, value in ({"Content-Length": 0} | headers).items():
        request.send_header(header, value)
    request.end_headers()


def standing_in(folder, home, monkeypatch, cache):
    """A fixture's body: a hub for this process and its children, and new caches under `home`."""
    from huggingface_hub import constants, hf_hub_url

    from powerinfer2._hub import remote, snapshot

    monkeypatch.setenv("POWERINFER2_CACHE", str(home / "cache"))
    shutil.copytree(cache / "devices", home / "cache" / "devices")
    with Hub(folder) as hub:
        for name, value in hub.environment(home).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
        # The client in this process read HF_ENDPOINT when it was imported.
        monkeypatch.setattr(snapshot, "hf_hub_url", partial(hf_hub_url, endpoint=hub.url))
        assert snapshot.hf_hub_url("owner/name", "file").startswith(hub.url)
        monkeypatch.setattr(remote, "_PAUSES", (0, 0))
        yield hub
