"""Who may ask, and what one client can learn of another."""

import json

import anthropic
import openai
import pytest

from lmkin.serving.access import Access
from tests.serving.support import HELLO, claude, send, serving, writing

ASK = {"model": "m", "messages": HELLO, "max_tokens": 1}
PAGE = "https://app.example"


def test_web_pages_are_turned_away(agent):
    model = writing(agent, "Hi")
    with serving({"m": model}) as client:
        own = client.server.url.removesuffix("/v1")
        for origin in (PAGE, "null", "http://localhost:1", f"{own}.example"):
            for method in ("POST", "OPTIONS"):
                asked = {"Origin": origin, "Content_Type": "text/plain", "Access_Control_Request_Method": "POST"}
                status, headers, body = send(client, "/v1/chat/completions", ASK, method=method, **asked)
                assert (status, headers["Access-Control-Allow-Origin"]) == (403, None) and b"--allow-origin" in body
        for host in ("app.example", "app.example:8000", "localhost.example", "127.0.0.1.example", "a@localhost", ""):
            assert send(client, "/v1/models", method="GET", Host=host)[0] == 403
            assert send(client, "/v1/messages", ASK, Host=host, Origin=f"http://{host}")[0] == 403
        assert not model.backend.steps
        for host in ("localhost", "LOCALHOST:80", "[::1]:8000", "0.0.0.0:8000", "host.docker.internal:8000"):
            assert send(client, "/v1/chat/completions", ASK, Host=host)[0] == 200
        assert send(client, "/v1/chat/completions", ASK, Origin=own)[0] == 200


def test_off_loopback_any_name_reaches_it_but_no_page():
    access = Access(keys=(), origins=(), host=None)
    access.check_page({"host": "llm.example"})
    with pytest.raises(Exception, match="Web pages"):
        access.check_page({"host": "llm.example", "origin": "http://llm.example"})


@pytest.mark.parametrize("allowed", [PAGE, "*"])
def test_a_chosen_page_gets_its_preflight_and_can_read_answers_and_errors(agent, allowed):
    with serving({"m": writing(agent, "Hi")}, origins=[allowed], keys=["secret"]) as client:
        asked = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "x-api-key, x-stainless-os"}
        asked |= {"Access_Control_Request_Private_Network": "true"}
        status, headers, _ = send(client, "/v1/messages", method="OPTIONS", Origin=PAGE, **asked)
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, allowed)
        assert "x-stainless-os" in headers["Access-Control-Allow-Headers"]
        for key, expected in (("secret", 200), ("wrong", 401)):
            status, headers, _ = send(client, "/v1/messages", ASK | {"stream": True}, Origin=PAGE, x_api_key=key)
            assert (status, headers["Access-Control-Allow-Origin"]) == (expected, allowed)
        other = send(client, "/v1/messages", ASK, Origin=f"{PAGE}.other", x_api_key="secret")
        assert other[0] == (200 if allowed == "*" else 403)
        assert send(client, "/health", method="GET", Host="app.example")[0] == (403 if allowed == "*" else 200)


def test_each_key_opens_every_route_in_either_header(agent):
    with serving({"m": writing(agent, "Hi")}, keys=["secret", "second"]) as client:
        assert client.with_options(api_key="second").models.list().data
        assert claude(client).models.list().data[0].id == "m"
        assert send(client, "/v1/messages", ASK, x_api_key="wrong", Authorization="Bearer second")[0] == 200
        for wrong in ("secre", "secrets", "none"):
            with pytest.raises(openai.AuthenticationError, check=lambda error: error.code == "invalid_api_key"):
                client.with_options(api_key=wrong).chat.completions.create(**ASK)
            with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
                claude(client, api_key=wrong).messages.create(**ASK)
        for path in ("completions", "responses", "responses/input_tokens", "messages/count_tokens"):
            assert send(client, f"/v1/{path}", ASK, x_api_key="é")[0] == 401
        assert [send(client, path, method="GET")[0] for path in ("/v1/models", "/v1/models/m", "/health")] == [
            401,
            401,
            200,
        ]


def test_different_keys_and_labels_share_no_cache(agent):
    def cached(path, body, key="first"):
        usage = json.loads(send(client, f"/v1/{path}", body, x_api_key=key)[2])["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    labels = [
        {name: value} for name in ("user", "safety_identifier", "prompt_cache_key", "cache_salt") for value in "ab"
    ]
    labels += [{}, {"user": "a", "cache_salt": "b"}, {"user": "ab"}]
    routes = {"chat/completions": ASK, "completions": {"prompt": "Hello there"}, "responses": {"input": "Hello"}}
    for path, body in (routes | {"messages": ASK}).items():
        own = [{"metadata": {"user_id": value}} for value in "ab" if path == "messages"]
        askers = [*((body | label, "first") for label in (*labels, *own)), (body, "second")]
        with serving({"m": writing(agent, "Hi")}, keys=["first", "second"]) as client:
            assert not any(cached(path, *asker) for asker in askers)
            assert all(cached(path, *asker) for asker in askers)
