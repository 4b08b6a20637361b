"""Which web pages and host names may use the server."""

import json

import pytest
import serving
from starlette.datastructures import Headers

from powerinfer2 import ArgumentError
from powerinfer2._server import access
from powerinfer2._server.errors import ApiError

FOREIGN = {"Host": "foreign.example", "Origin": "https://foreign.example"}


@pytest.fixture(scope="module")
def server(tiny_file):
    flags = ["--allow-origin", "HTTPS://Chat.example:443/", "--allow-origin", "app://notes"]
    flags += ["--allow-origin", "file://"]
    with serving.serve(tiny_file, *flags, "--allow-host", "llm.example") as own:
        yield own


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Content-Type": "application/x-www-form-urlencoded"}, 200),
        *(({"Host": host}, 200) for host in ("LocalHost:1", "127.8.9.1", "[::1]:80", "0.0.0.0:1")),
        ({"Host": "a.localhost."}, 200),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Host": "llm.example:8000", "Origin": "http://llm.example:8000"}, 200),
        *(({"Origin": origin}, 200) for origin in ("app://notes", "file://")),
        ({"Origin": "https://foreign.example", "Content-Type": "text/plain"}, 403),
        (FOREIGN, 403),
        *(({"Origin": origin}, 403) for origin in ("null", "", "http://chat.example", "http://[")),
        ({"Origin": "http://localhost.foreign.example"}, 403),
        ({"Host": "llm.example", "Origin": "https://foreign.example"}, 403),
        *(({"Host": host}, 403) for host in ("127.0.0.1.foreign.example", "notlocalhost", "[")),
        ({"Host": "localhost:1@foreign.example"}, 403),
    ],
)
def test_only_this_device_and_allowed_sites_get_answers(server, headers, status):
    response = server.fetch(serving.completion(), headers)
    assert response.status == server.fetch(None, headers, "GET", "/v1/models").status == status
    if status == 403:
        assert "--allow-" in json.loads(response.text)["error"]["message"]
        assert response.getheader("access-control-allow-origin") is None


def test_an_allowed_page_passes_the_browsers_checks(server):
    page = {"Origin": "https://chat.example"}
    asked = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-stainless-os",
        "Access-Control-Request-Private-Network": "true",
    }
    preflight = server.fetch(None, page | asked, "OPTIONS")
    assert preflight.getheader("access-control-allow-headers") == "authorization,x-stainless-os"
    assert "POST" in preflight.getheader("access-control-allow-methods")
    bodies = (serving.completion(), serving.completion(stream=True), b"{")
    responses = [preflight, *(server.fetch(body, page) for body in bodies)]
    assert [own.status for own in responses] == [200, 200, 200, 400]
    assert {own.getheader("access-control-allow-origin") for own in responses} == {page["Origin"]}
    assert server.fetch(None, FOREIGN | asked, "OPTIONS").status == 403


def test_what_else_lets_a_foreign_site_in():
    def is_let_in(key=None, is_on_loopback=True, origins=(), hosts=()):
        rules = access.Access(key, is_on_loopback, frozenset(origins), frozenset(hosts))
        try:
            rules.check_site(Headers({"host": "a.example", "origin": "http://b.example"}))
        except ApiError:
            return False
        return True

    assert is_let_in(key="sesame")
    assert is_let_in(is_on_loopback=False)
    assert is_let_in(origins=["*"], hosts=["*"])
    assert not is_let_in(origins=["*"])
    assert not is_let_in(hosts=["*"])


def test_a_flag_that_could_match_nothing_is_refused():
    for origin in ("chat.example", "https://chat.example/app"):
        with pytest.raises(ArgumentError, match="--allow-origin"):
            access.allowed_origin(origin)
    with pytest.raises(ArgumentError, match="--allow-host"):
        access.allowed_host("http://llm.example")
