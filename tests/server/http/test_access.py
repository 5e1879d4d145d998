import pytest

from support.serving import HELLO, serve_scripted

BODY = {"messages": HELLO, "max_tokens": 5}
KEY = {"Authorization": "Bearer sesame"}
FRIEND = "https://friend.example"


@pytest.fixture(scope="module")
def guarded():
    with serve_scripted(api_key="sesame", origins=(FRIEND,), hosts=("proxy.example",)) as clients:
        yield clients


def status(server, headers):
    return server.http.post("/v1/chat/completions", json=BODY, headers=headers).status_code


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (KEY, 200),
        ({"Authorization": "bearer sesame"}, 200),
        ({"X-Api-Key": "sesame"}, 200),
        ({"Authorization": "Bearer other", "X-Api-Key": "sesame"}, 200),
        ({}, 401),
        ({"Authorization": "Bearer sesam"}, 401),
        ({"Authorization": "sesame"}, 401),
        ({"X-Api-Key": "sésame".encode()}, 401),
    ],
)
def test_key_comes_by_either_header(guarded, headers, expected):
    assert status(guarded, headers) == expected


def test_only_health_and_the_page_need_no_key(guarded):
    public, private = ["/health", "/", "/chat.js"], ["/metrics", "/v1/models", "/tokenize", "/absent"]
    assert [guarded.http.get(path).status_code for path in public + private] == [200] * 3 + [401] * 4


def test_refusal_has_each_protocols_shape(guarded):
    assert guarded.http.post("/v1/completions").json()["error"]["code"] == "invalid_api_key"
    assert guarded.http.post("/v1/messages").json()["type"] == "error"


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://127.0.0.1:1", f"{FRIEND}.other.example"])
def test_foreign_origin_is_refused(scripted, guarded, origin):
    assert status(scripted, {"Origin": origin}) == status(guarded, {"Origin": origin, **KEY}) == 403
    assert scripted.model.requests == []


def test_own_and_allowed_origins_may_call(scripted, guarded):
    assert status(scripted, {"Origin": scripted.url}) == 200
    asking = {"Origin": FRIEND, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    preflight = guarded.http.options("/v1/messages", headers=asking)
    call = guarded.http.post("/v1/messages", json=BODY, headers={"Origin": FRIEND, **KEY})
    for response in (preflight, call):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, FRIEND)
    assert scripted.http.options("/v1/messages", headers=asking).status_code == 403


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("Proxy.example", 200),
        ("other.example", 403),
        ("localhost.other.example", 403),
        ("[", 403),
    ],
)
def test_foreign_host_is_refused_on_loopback(guarded, host, expected):
    assert status(guarded, {"Host": host, **KEY}) == expected


def test_any_host_is_served_beyond_loopback():
    with serve_scripted(hosts=None) as server:
        assert status(server, {"Host": "other.example"}) == 200
